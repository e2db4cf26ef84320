{{- include "stallwatch.readValues" . }}
{{- /* RBAC can only grant the whole status of every node. From 1.30 a token names its node, so this narrows it. */}}
{{- if and .Values.agent.enabled .Values.agent.nodeCondition (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $policy := printf "%s-own-condition" (include "stallwatch.clusterName" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}
  labels:
    {{- include "stallwatch.labels" (list . "agent") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes/status]}
  matchConditions:
    - name: is-the-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "stallwatch.name" . }}-agent"
  validations:
    - message: a stallwatch agent may change only its own node
      expression: object.metadata.name in request.userInfo.extra[?"authentication.kubernetes.io/node-name"].orValue([])
    - message: a stallwatch agent may change only the condition StallwatchGpuFault
      expression: >-
        object.status.?conditions.orValue([]).filter(c, c.type != "StallwatchGpuFault")
          == oldObject.status.?conditions.orValue([]).filter(c, c.type != "StallwatchGpuFault")
        && [object.status, oldObject.status].all(status, dyn(status).all(key,
          key == "conditions" || dyn(object.status)[?key] == dyn(oldObject.status)[?key]))
        && ["labels", "annotations", "ownerReferences", "finalizers"].all(key,
          dyn(object.metadata)[?key] == dyn(oldObject.metadata)[?key])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}
  labels:
    {{- include "stallwatch.labels" (list . "agent") | nindent 4 }}
spec:
  policyName: {{ $policy }}
  validationActions: [Deny]
{{- end }}
