{{- include "stallwatch.readValues" . }}
{{- if .Values.networkPolicy.enabled }}
{{- range $component := ternary (list "agent" "coordinator") (list "coordinator") .Values.agent.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stallwatch.metadata" (list $ $component $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stallwatch.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with $.Values.networkPolicy.httpFrom }}
    - ports: [{port: http}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if eq $component "coordinator" }}
    - ports: [{port: agents}]
      from:
        - podSelector:
            matchLabels:
              {{- include "stallwatch.selector" (list $ "agent") | nindent 14 }}
        {{- with $.Values.networkPolicy.agentsFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- end }}
{{- end }}
{{- end }}
