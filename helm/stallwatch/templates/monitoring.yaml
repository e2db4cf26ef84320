{{- include "stallwatch.readValues" . }}
{{- if .Values.podMonitor.enabled }}
{{- range $component := ternary (list "agent" "coordinator") (list "coordinator") .Values.agent.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "stallwatch.metadata" (list $ $component $component $.Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "stallwatch.selector" (list $ $component) | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $.Values.podMonitor.interval }}
      {{- if (get $.Values $component).settings.metrics_need_token }}
      authorization:
        credentials: {name: {{ include "stallwatch.tokenSecret" $ | quote }}, key: http-token}
      {{- end }}
      # The alerts select by job and name nodes by instance. Without the pod's name, a restart starts no new series.
      relabelings:
        - {action: replace, targetLabel: job, replacement: stallwatch-{{ $component }}}
        {{- if eq $component "agent" }}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        {{- else }}
        - {action: replace, targetLabel: instance, replacement: {{ include "stallwatch.host" $ }}}
        {{- end }}
        - {action: labeldrop, regex: pod}
{{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "stallwatch.metadata" (list . "monitoring" "alerts" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- include "stallwatch.alerts" (list . "files/prometheus-alerts.yaml") | nindent 2 }}
{{- end }}
{{- if .Values.grafana.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stallwatch.metadata" (list . "monitoring" "dashboards" .Values.grafana.dashboards.labels) | nindent 2 }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  stallwatch-{{ base $path }}: |
    {{- $.Files.Get $path | trim | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.grafana.alerts.enabled }}
{{- $uid := printf "datasourceUid: %q" .Values.grafana.alerts.datasourceUid }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stallwatch.metadata" (list . "monitoring" "grafana-alerts" .Values.grafana.alerts.labels) | nindent 2 }}
data:
  stallwatch-alerts.yaml: |
    {{- include "stallwatch.alerts" (list . "files/grafana-alerts.yaml") | replace "datasourceUid: prometheus" $uid | nindent 4 }}
{{- end }}
