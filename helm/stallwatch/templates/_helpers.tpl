{{/* Short enough for the longest suffix. */}}
{{- define "stallwatch.name" -}}
{{- ternary .Release.Name (printf "%s-stallwatch" .Release.Name) (contains "stallwatch" .Release.Name) | trunc 44 | trimSuffix "-" -}}
{{- end -}}

{{/* For objects that belong to no namespace. */}}
{{- define "stallwatch.clusterName" -}}
{{ .Release.Namespace }}.{{ include "stallwatch.name" . }}
{{- end -}}

{{- define "stallwatch.host" -}}
{{ include "stallwatch.name" . }}-coordinator.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "stallwatch.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "stallwatch.name" .)) }}
{{- end -}}

{{- define "stallwatch.tokenSecret" -}}
{{ .Values.tokens.existingSecret | default (printf "%s-tokens" (include "stallwatch.name" .)) }}
{{- end -}}

{{/* These two take the root and a component. */}}
{{- define "stallwatch.selector" -}}
app.kubernetes.io/name: stallwatch
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "stallwatch.labels" -}}
{{ include "stallwatch.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* Takes the root, a component, the end of the name and, if wanted, further labels. */}}
{{- define "stallwatch.metadata" -}}
name: {{ include "stallwatch.name" (first .) }}-{{ index . 2 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- $further := ternary (last .) dict (eq (len .) 4) | default dict }}
  {{- merge (include "stallwatch.labels" (slice . 0 2) | fromYaml) $further | toYaml | nindent 2 }}
{{- end -}}

{{/* What the two pods have in common. Takes the root and the component's values. */}}
{{- define "stallwatch.pod" -}}
# The variables of a Service named stallwatch would pass for settings.
enableServiceLinks: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "affinity" "tolerations" "priorityClassName" "runtimeClassName" }}
{{- if eq $key "nodeSelector" }}{{ range $label, $wanted := $value }}{{ if kindIs "invalid" $wanted }}{{ $_ := unset $value $label }}{{ end }}{{ end }}{{ end }}
{{- if $value }}
{{ dict $key $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "stallwatch.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* With ?liveness, a hung disk does not fail a probe. Probes allow a long time, since training may take every core. */}}
{{- define "stallwatch.container" -}}
{{ include "stallwatch.image" . }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: "/healthz?liveness", port: http}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 90
readinessProbe:
  httpGet: {path: "/healthz?liveness", port: http}
  timeoutSeconds: 10
livenessProbe:
  httpGet: {path: "/healthz?liveness", port: http}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
{{- end -}}

{{- define "stallwatch.agentSettings" -}}
{{- $agent := .Values.agent }}
{{- $kernelLog := $agent.gpu.kernelLog }}
{{- if and $kernelLog (not (hasPrefix "/dev/" $kernelLog)) }}{{ $kernelLog = printf "/host-log/%s" (base $kernelLog) }}{{ end }}
{{- $token := ternary dict (dict "http_token_file" "/etc/stallwatch/http-token") (not $agent.settings.metrics_need_token) }}
{{- mergeOverwrite $token (dict
  "coordinator" (printf "%s:9474" (include "stallwatch.host" .))
  "socket" "/run/stallwatch/agent.sock"
  "state_dir" "/var/lib/stallwatch"
  "max_state_mb" 512
  "tls_ca" "/etc/stallwatch/ca.crt"
  "agent_token_file" "/etc/stallwatch/agent-token"
  "gpu" (dict "enabled" $agent.gpu.enabled "faults_dir" "/run/stallwatch-faults" "kernel_log" $kernelLog "exit_for_late_driver" true)
  "share_hook" .Values.injection.enabled
  "kubernetes" (dict "enabled" true "node_condition" $agent.nodeCondition)
) $agent.settings | toYaml }}
{{- end -}}

{{/* Our own, with the user's merged into it. Kubernetes refuses `privileged` together with a ban on escalation. */}}
{{- define "stallwatch.agentSecurity" -}}
{{- $agent := first . }}
{{- $own := deepCopy ($agent.securityContext | default dict) }}
{{- /* SYS_PTRACE reads a rank's memory and /proc files. Those belong to its user, hence DAC_OVERRIDE. KILL ends it. */}}
{{- $added := concat (ternary (list "SYS_PTRACE" "DAC_OVERRIDE") list $agent.inspect) (ternary (list "KILL") list (last .)) }}
{{- $context := dict "readOnlyRootFilesystem" true }}
{{- if not $own.privileged }}{{ $_ := set $context "allowPrivilegeEscalation" false }}{{ end }}
{{- range $key, $value := $own }}{{ $_ := set $context $key $value }}{{ end }}
{{- $capabilities := merge ($own.capabilities | default dict) (dict "drop" (list "ALL")) }}
{{- with concat $added ($capabilities.add | default list) | uniq }}{{ $_ := set $capabilities "add" . }}{{ end }}
{{- set $context "capabilities" $capabilities | toYaml }}
{{- end -}}

{{- define "stallwatch.coordinatorSettings" -}}
{{- $links := ternary (dict "external_url" (printf "https://%s" .Values.ingress.host)) dict .Values.ingress.enabled }}
{{- mergeOverwrite $links (dict
  "state_dir" "/var/lib/stallwatch"
  "tls_cert" "/etc/stallwatch/tls.crt"
  "tls_key" "/etc/stallwatch/tls.key"
  "agent_token_file" "/etc/stallwatch/agent-token"
  "http_token_file" "/etc/stallwatch/http-token"
  "kubernetes" (dict "enabled" true "pod_conditions" .Values.recovery.podConditions "taint" .Values.recovery.taint)
) .Values.coordinator.settings | toYaml }}
{{- end -}}

{{/* Takes the root and the name of a file of alerts. */}}
{{- define "stallwatch.alerts" -}}
{{ (first .).Files.Get (last .) | replace "runbook_url: docs/alerts.md" (printf "runbook_url: %s" (first .).Values.runbookUrl) | trim }}
{{- end -}}
