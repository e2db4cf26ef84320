# A switch may also be yes, no, on, off, 1 or 0, in any letter case. A duration may be 90, 90s, 25m, 1.5h or 7d.

image:
  # No image is published: build deploy/Dockerfile, push it, and name it here.
  repository: localhost/stallwatch
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# For clusters whose pods have IPv6 as their first address.
ipv6: false

agent:
  # Turn off where agents run as sidecars.
  enabled: true
  # Any of stallwatch's settings, as in its settings file.
  settings: {}
  # The host folder for the socket, which training pods mount at /run/stallwatch.
  socketDir: /run/stallwatch
  # Lets the agent read stacks, I/O counts and dumps from outside a rank, which a frozen interpreter cannot report.
  # It takes SYS_PTRACE, which with the host's pid namespace amounts to root on the node.
  inspect: true
  # Lets the agent end the ranks of any user, for jobs that ask for `abort`. `on_incident: abort` implies it.
  allowAbort: false
  # Shows a GPU that needs service as the Node condition StallwatchGpuFault.
  nodeCondition: false
  gpu:
    # Has the NVIDIA runtime supply NVML for all GPUs, without claiming one.
    enabled: true
    # A text file on the host with the kernel's messages, such as /var/log/kern.log. NVML reports Xids without it.
    kernelLog: ""
  # Often `nvidia`, where that is not the nodes' default runtime. Then also select the GPU nodes.
  runtimeClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  priorityClassName: ""
  podAnnotations: {}
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  # Replaces the container's security context, where the driver or SELinux needs more.
  securityContext: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

coordinator:
  # Any of stallwatch's settings, such as stall_after, on_incident, webhook_format and external_url.
  settings: {}
  # A Secret whose key `url` is where incidents are posted.
  webhookSecret: ""
  persistence:
    # If off, incidents go with the pod.
    enabled: true
    existingClaim: ""
    # The cluster's default if empty.
    storageClass: ""
    # More than the setting max_state_mb, which is 2048 unless changed.
    size: 5Gi
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: ""
  podAnnotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  extraEnv: []

# Rights for `recover`, which the coordinator gets only if you ask.
recovery:
  # Sets a condition on a job's pods, for its podFailurePolicy. `on_incident: recover` implies it, and it implies
  # agent.allowAbort.
  podConditions: false
  # Puts the taint stallwatch.io/unfit on a node that a job must leave out, until the node is fit again.
  taint: false

# The chart makes these Secrets and keeps them across upgrades. Tools that only render it, such as Argo CD, would make
# new ones at each sync, so give them your own.
tls:
  # With tls.crt, tls.key and ca.crt, for the name <service>.<namespace>.svc.
  existingSecret: ""
tokens:
  # With agent-token and http-token.
  existingSecret: ""

podMonitor:
  enabled: false
  # Whatever your Prometheus selects by, such as `release: kube-prometheus-stack`.
  labels: {}
  interval: 10s

prometheusRule:
  enabled: false
  labels: {}

# Where your people can read docs/alerts.md. Each alert links to its section.
runbookUrl: docs/alerts.md

# ConfigMaps for the sidecars of Grafana's chart.
grafana:
  dashboards:
    enabled: false
    labels: {grafana_dashboard: "1"}
  # The same alerts as prometheusRule: choose one.
  alerts:
    enabled: false
    labels: {grafana_alert: "1"}
    datasourceUid: prometheus

# Limits who can connect. Both lists hold NetworkPolicy peers.
networkPolicy:
  enabled: false
  # May reach /metrics, the pages and the API.
  httpFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # May join the coordinator, besides the chart's own agents: pods with a sidecar.
  agentsFrom: []
