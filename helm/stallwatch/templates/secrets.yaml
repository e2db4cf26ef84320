{{- include "stallwatch.readValues" . }}
{{- if not .Values.tls.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "stallwatch.tlsSecret" .)).data }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "stallwatch.metadata" (list . "coordinator" "tls") | nindent 2 }}
data:
  {{- if $kept }}
  {{- toYaml $kept | nindent 2 }}
  {{- else }}
  {{- $host := include "stallwatch.host" . }}
  {{- /* The authority's key is not kept, so it vouches for this one certificate. */}}
  {{- $authority := genCA "stallwatch authority" 3650 }}
  {{- $certificate := genSignedCert "stallwatch coordinator" nil (list $host (printf "%s.cluster.local" $host)) 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
{{- if not .Values.tokens.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "stallwatch.tokenSecret" .)).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "stallwatch.metadata" (list . "coordinator" "tokens") | nindent 2 }}
data:
  {{- range list "agent-token" "http-token" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
