{{- include "stallwatch.readValues" . }}
{{- /* Pod Security forbids hostPath in a pod, but allows a claim on a volume that an administrator has made. */}}
{{- $namespaces := include "stallwatch.claimNamespaces" . | fromJson }}
{{- $claim := printf "%s-socket" (include "stallwatch.name" .) }}
{{- if and $namespaces (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $policy := printf "%s-read-only-socket" (include "stallwatch.clusterName" .) }}
# All tenants of a node share the folder. Kubernetes does not enforce a claim's access mode, and the kubelet creates a
# missing subPath, so this refuses a pod that asks for either. Injected pods never do.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $policy }}
  labels:
    {{- include "stallwatch.labels" (list . "injection") | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ keys $namespaces | sortAlpha | toJson }}}
  validations:
    - message: "the claim {{ $claim }} needs `readOnly: true` in its volume, and allows no subPath"
      expression: >-
        object.spec.?volumes.orValue([])
          .filter(v, has(v.persistentVolumeClaim) && v.persistentVolumeClaim.claimName == {{ quote $claim }})
          .all(v, v.persistentVolumeClaim.?readOnly.orValue(false)
            && (object.spec.containers + object.spec.?initContainers.orValue([])).all(c,
              !c.?volumeMounts.orValue([]).exists(m, m.name == v.name && (has(m.subPath) || has(m.subPathExpr)))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}
  labels:
    {{- include "stallwatch.labels" (list . "injection") | nindent 4 }}
spec:
  policyName: {{ $policy }}
  validationActions: [Deny]
{{- range $namespace, $uid := $namespaces }}
{{- /* A volume is bound only once, so a namespace that is made again needs a new one. */}}
{{- $volume := printf "%s.%s.%s" (include "stallwatch.clusterName" $) $namespace (sha256sum $uid | trunc 8) }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ $volume }}
  labels:
    {{- include "stallwatch.labels" (list $ "injection") | nindent 4 }}
spec:
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Mi}
  persistentVolumeReclaimPolicy: Retain
  claimRef: {namespace: {{ quote $namespace }}, name: {{ $claim }}}
  hostPath: {path: {{ quote $.Values.agent.socketDir }}, type: DirectoryOrCreate}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $claim }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "stallwatch.labels" (list $ "injection") | nindent 4 }}
spec:
  accessModes: [ReadOnlyMany]
  storageClassName: ""
  volumeName: {{ $volume }}
  resources:
    requests: {storage: 1Mi}
{{- end }}
{{- end }}
