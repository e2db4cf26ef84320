{{- include "stallwatch.readValues" . }}
{{- /* RBAC can only grant the whole status of every pod, and the whole of every node. From 1.30, this narrows both. */}}
{{- if and (or .Values.recovery.podConditions .Values.recovery.taint) (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $policy := printf "%s-recovery" (include "stallwatch.clusterName" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}
  labels:
    {{- include "stallwatch.labels" (list . "coordinator") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/status, nodes]}
  matchConditions:
    - name: is-the-coordinator
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "stallwatch.name" . }}-coordinator"
  validations:
    - message: the stallwatch coordinator may change no metadata
      expression: >-
        ["labels", "annotations", "ownerReferences", "finalizers"].all(key,
          dyn(object.metadata)[?key] == dyn(oldObject.metadata)[?key])
    - message: the stallwatch coordinator may change only the conditions StallwatchStop and StallwatchRetry
      expression: >-
        request.resource.resource != "pods" || (
          object.status.?conditions.orValue([]).filter(c, !(c.type in ["StallwatchStop", "StallwatchRetry"]))
            == oldObject.status.?conditions.orValue([]).filter(c, !(c.type in ["StallwatchStop", "StallwatchRetry"]))
          && [object.status, oldObject.status].all(status, dyn(status).all(key,
            key == "conditions" || dyn(object.status)[?key] == dyn(oldObject.status)[?key])))
    - message: the stallwatch coordinator may change only the taint stallwatch.io/unfit, with the effect NoSchedule
      expression: >-
        request.resource.resource != "nodes" || (
          object.spec.?taints.orValue([]).filter(t, t.key != "stallwatch.io/unfit" || t.effect != "NoSchedule")
            == oldObject.spec.?taints.orValue([]).filter(t, t.key != "stallwatch.io/unfit" || t.effect != "NoSchedule")
          && [object.spec, oldObject.spec].all(spec, dyn(spec).all(key,
            key == "taints" || dyn(object.spec)[?key] == dyn(oldObject.spec)[?key])))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}
  labels:
    {{- include "stallwatch.labels" (list . "coordinator") | nindent 4 }}
spec:
  policyName: {{ $policy }}
  validationActions: [Deny]
{{- end }}
