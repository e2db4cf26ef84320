{{- include "stallwatch.readValues" . }}
{{- with .Values.ingress }}
{{- if .enabled }}
{{- $host := required "ingress.host: name the host of the pages, such as stallwatch.example.com" .host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "stallwatch.metadata" (list $ "coordinator" "coordinator") | nindent 2 }}
  {{- with .annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  # Always, because every request carries the token.
  tls:
    - hosts: [{{ quote $host }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ include "stallwatch.name" $ }}-coordinator, port: {name: http}}
          # The metrics need no token and name every job. This Service has no pods, so they stay in the cluster.
          - path: /metrics
            pathType: Prefix
            backend:
              service: {name: {{ include "stallwatch.name" $ }}-nowhere, port: {name: http}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "stallwatch.metadata" (list $ "coordinator" "nowhere") | nindent 2 }}
spec:
  ports:
    - {name: http, port: 9475}
{{- end }}
{{- end }}
