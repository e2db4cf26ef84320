# Every value of the chart, changed from its default where that adds to what is rendered.
image: {repository: registry.test/stallwatch, tag: "1.0", pullPolicy: Always, pullSecrets: [registry]}
ipv6: true
agent:
  enabled: true
  settings: {sample_legacy_nccl: true, metrics_need_token: true, gpu: {interval: 5}}
  socketDir: /var/run/watch
  inspect: true
  allowAbort: true
  nodeCondition: true
  gpu: {enabled: true, kernelLog: /var/log/kern.log, waitFor: /run/driver/ready}
  runtimeClassName: nvidia
  nodeSelector: {nvidia.com/gpu.present: "true"}
  affinity: &affinity
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions: [{key: kubernetes.io/os, operator: In, values: [linux]}]
  tolerations: [{operator: Exists}]
  priorityClassName: system-node-critical
  podAnnotations: {team: platform}
  resources: {limits: {memory: 1Gi}}
  securityContext: {privileged: true}
  extraEnv: [{name: LD_LIBRARY_PATH, value: /driver/lib64}]
  extraVolumes: [{name: driver, hostPath: {path: /opt/driver}}]
  extraVolumeMounts: [{name: driver, mountPath: /driver}]
coordinator:
  settings: {stall_after: 120, on_incident: abort, webhook_format: slack, max_state_mb: 4000000}
  webhookSecret: chat
  persistence: {enabled: true, existingClaim: "", storageClass: fast, size: 5Ti}
  nodeSelector: {pool: system}
  affinity: *affinity
  tolerations: [{key: system, operator: Exists}]
  priorityClassName: system-cluster-critical
  podAnnotations: {team: platform}
  resources: {limits: {memory: 4Gi}}
  extraEnv: [{name: TZ, value: UTC}]
recovery: {podConditions: true, taint: true}
injection:
  enabled: true
  namespaces: [dry]
  defaultPodSecurity: Baseline
  pythonLibFolders: [/opt/python/lib/]
  pythonVersions: ["3.12"]
  setPythonPath: true
ingress: {enabled: true, host: stallwatch.test, className: nginx, tlsSecret: pages, annotations: {team: platform}}
tls: {existingSecret: own-tls}
tokens: {existingSecret: own-tokens}
podMonitor: {enabled: true, labels: {release: monitoring}, interval: 15s}
prometheusRule: {enabled: true, labels: {release: monitoring}}
runbookUrl: https://wiki.test/alerts
grafana:
  dashboards: {enabled: true, labels: {folder: ml}}
  alerts: {enabled: true, labels: {folder: ml}, datasourceUid: "123"}
networkPolicy:
  enabled: true
  httpFrom: [{ipBlock: {cidr: 10.0.0.0/8}}]
  agentsFrom: [{namespaceSelector: {matchLabels: {training: "true"}}}]
