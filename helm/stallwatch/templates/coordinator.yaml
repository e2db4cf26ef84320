{{- include "stallwatch.readValues" . }}
{{- $coordinator := .Values.coordinator }}
{{- $persistence := $coordinator.persistence }}
{{- $name := include "stallwatch.name" . }}
{{- $all := ternary "[::]" "0.0.0.0" .Values.ipv6 }}
{{- $settings := include "stallwatch.coordinatorSettings" . }}
{{- if $coordinator.settings.webhook_url }}
{{- fail "a webhook's URL is a secret, and settings go into a ConfigMap: use coordinator.webhookSecret" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stallwatch.metadata" (list . "coordinator" "coordinator") | nindent 2 }}
data:
  settings.yaml: |
    {{- $settings | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stallwatch.metadata" (list . "coordinator" "coordinator") | nindent 2 }}
spec:
  selector:
    {{- include "stallwatch.selector" (list . "coordinator") | nindent 4 }}
  ports:
    - {name: tls-agents, port: 9474, targetPort: agents}
    - {name: http, port: 9475, targetPort: http}
{{- if and $persistence.enabled (not $persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "stallwatch.metadata" (list . "coordinator" "incidents") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $persistence.size }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "stallwatch.metadata" (list . "coordinator" "coordinator") | nindent 2 }}
spec:
  # Never two at once: each would see only part of a job.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "stallwatch.selector" (list . "coordinator") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "stallwatch.labels" (list . "coordinator") | nindent 8 }}
      annotations:
        {{- merge (dict "checksum/settings" (sha256sum $settings)) $coordinator.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "stallwatch.pod" (list . $coordinator) | nindent 6 }}
      serviceAccountName: {{ $name }}-coordinator
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          {{- include "stallwatch.container" . | nindent 10 }}
          args: [coordinator, "--listen={{ $all }}:9474", "--http={{ $all }}:9475"]
          env:
            - {name: STALLWATCH_CONFIG, value: /etc/stallwatch/settings.yaml}
            {{- with $coordinator.webhookSecret }}
            - {name: STALLWATCH_WEBHOOK_URL, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}}
            {{- end }}
            {{- with $coordinator.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: agents, containerPort: 9474}
            - {name: http, containerPort: 9475}
          resources:
            {{- toYaml $coordinator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/stallwatch, readOnly: true}
            - {name: state, mountPath: /var/lib/stallwatch}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          projected:
            defaultMode: 288  # 0440
            sources:
              - configMap: {name: {{ $name }}-coordinator}
              - secret:
                  name: {{ include "stallwatch.tlsSecret" . | quote }}
                  items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
              - secret:
                  name: {{ include "stallwatch.tokenSecret" . | quote }}
                  items: [{key: agent-token, path: agent-token}, {key: http-token, path: http-token}]
        - name: state
          {{- if $persistence.enabled }}
          persistentVolumeClaim: {claimName: {{ $persistence.existingClaim | default (printf "%s-incidents" $name) | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: tmp, emptyDir: {}}
