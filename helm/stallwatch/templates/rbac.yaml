{{- include "stallwatch.readValues" . }}
{{- range $component := ternary (list "agent" "coordinator") (list "coordinator") .Values.agent.enabled }}
{{- $role := printf "%s-%s" (include "stallwatch.clusterName" $) $component }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "stallwatch.metadata" (list $ $component $component) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels:
    {{- include "stallwatch.labels" (list $ $component) | nindent 4 }}
rules:
  {{- if eq $component "agent" }}
  # A cgroup gives only a pod's UID, and pods cannot be fetched by that. RBAC cannot narrow this to one node.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- if $.Values.agent.nodeCondition }}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
  {{- else }}
  # An Event lives in the namespace of its pod.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- if $.Values.recovery.podConditions }}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- end }}
  {{- if $.Values.recovery.taint }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels:
    {{- include "stallwatch.labels" (list $ $component) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "stallwatch.name" $ }}-{{ $component }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
