{{- include "stallwatch.readValues" . }}
{{- if and .Values.injection.enabled (not .Values.agent.enabled) }}
{{- fail "injection.enabled needs agent.enabled: the agent supplies the hook and the socket" }}
{{- end }}
{{- $api := include "stallwatch.injectionApi" . }}
{{- if and .Values.injection.enabled $api }}
{{- $policy := printf "%s-injection" (include "stallwatch.clusterName" .) }}
{{- $claim := printf "%s-socket" (include "stallwatch.name" .) }}
{{- $claimNamespaces := include "stallwatch.claimNamespaces" . | fromJson }}
# Gives a labelled pod one read-only volume, which holds the agent's socket and the hook. It adds no container and no
# image, so no quota, registry or absent agent can keep the pod from starting.
#
# `failurePolicy` covers only errors in this policy. If its result were invalid, the pod would be refused, so it leaves
# alone whatever it could collide with.
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $policy }}
  labels:
    {{- include "stallwatch.labels" (list . "injection") | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
  paramKind: {apiVersion: v1, kind: PersistentVolumeClaim}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: is-not-ours
      expression: object.metadata.?labels[?"app.kubernetes.io/name"].orValue("") != "stallwatch"
    - name: is-not-a-mirror-pod
      expression: '!("kubernetes.io/config.mirror" in object.metadata.?annotations.orValue({}))'
    - name: is-not-for-windows
      expression: >-
        object.spec.?os.?name.orValue("") != "windows"
        && object.spec.?nodeSelector[?"kubernetes.io/os"].orValue("") != "windows"
    - name: is-not-set-up-yet
      expression: >-
        !object.spec.?volumes.orValue([]).exists(v, v.name == "stallwatch")
        && !object.spec.containers.exists(c, c.?volumeMounts.orValue([]).exists(m,
          (m.mountPath + "/").startsWith("/run/stallwatch/")))
  variables:
    # The pod's label comes first, so that one pod can opt out.
    - name: isWanted
      expression: >-
        object.metadata.?labels[?"stallwatch.io/watch"]
          .orValue(namespaceObject.metadata.?labels[?"stallwatch.io/watch"].orValue(""))
          .lowerAscii() in ["true", "yes", "on", "1"]
    - name: hasClaim
      expression: params != null && !has(params.metadata.deletionTimestamp)
    - name: mayUseHostFolder
      expression: >-
        !(request.namespace in {{ keys $claimNamespaces | sortAlpha | toJson }})
        && namespaceObject.metadata.?labels[?"pod-security.kubernetes.io/enforce"]
          .orValue({{ quote .Values.injection.defaultPodSecurity }}) == "privileged"
    - name: injects
      expression: variables.isWanted && (variables.hasClaim || variables.mayUseHostFolder)
    # The indexes of the containers to change. The runtime cannot mount anything inside a read-only volume.
    - name: targets
      expression: >-
        !variables.injects ? [] : object.spec.containers.transformList(i, c,
          !c.?volumeMounts.orValue([]).exists(m, m.mountPath in ["/run", "/run/", "/var/run", "/var/run/"]
            && m.?readOnly.orValue(false)), i)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.targets.map(i, JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/volumeMounts", value:
            dyn(object.spec.containers[i].?volumeMounts.orValue([]))
            + (["/run/stallwatch"] + {{ include "stallwatch.hookMounts" . }}.filter(path,
                !object.spec.containers[i].?volumeMounts.orValue([]).exists(m,
                  (path + "/").startsWith(m.mountPath.endsWith("/") ? m.mountPath : m.mountPath + "/"))))
              .map(path, {"name": dyn("stallwatch"), "mountPath": dyn(path), "readOnly": dyn(true)})})
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          variables.targets.map(i, JSONPatch{op: "add", path: "/spec/containers/" + string(i) + "/env", value:
            object.spec.containers[i].?env.orValue([]).map(e, e.name != "PYTHONPATH" || has(e.valueFrom) ? dyn(e) :
              dyn({"name": "PYTHONPATH", "value": (e.?value.orValue("") == "" ? "" : string(e.value) + ":") + "/run/stallwatch"}))
            {{- if .Values.injection.setPythonPath }}
            + (has(object.spec.containers[i].envFrom)
              || object.spec.containers[i].?env.orValue([]).exists(e, e.name == "PYTHONPATH")
              ? [] : [dyn({"name": "PYTHONPATH", "value": "/run/stallwatch"})])
            {{- end }}
            + (object.spec.containers[i].?env.orValue([]).exists(e, e.name == "STALLWATCH")
              ? [] : [dyn({"name": "STALLWATCH", "value": "1"})])})
    # The two bindings run in any order. So one may have to take back the note that the other has left.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.isWanted ? [] : !variables.injects ?
            (has(object.metadata.annotations) ? [] : [JSONPatch{op: "add", path: "/metadata/annotations", value: {}}])
            + [JSONPatch{op: "add", path: "/metadata/annotations/stallwatch.io~1not-watched",
              value: "This namespace needs the claim {{ $claim }}. Add it to injection.namespaces, and run helm upgrade."}]
          : ("stallwatch.io/not-watched" in object.metadata.?annotations.orValue({}) ?
              [JSONPatch{op: "remove", path: "/metadata/annotations/stallwatch.io~1not-watched"}] : [])
            + (has(object.spec.volumes) ? [] : [JSONPatch{op: "add", path: "/spec/volumes", value: []}])
            + [JSONPatch{op: "add", path: "/spec/volumes/-", value: variables.hasClaim
              ? Object.spec.volumes{name: "stallwatch", persistentVolumeClaim:
                Object.spec.volumes.persistentVolumeClaim{claimName: {{ quote $claim }}, readOnly: true}}
              : Object.spec.volumes{name: "stallwatch", hostPath:
                Object.spec.volumes.hostPath{path: {{ quote .Values.agent.socketDir }}, type: "DirectoryOrCreate"}}}]
{{- range $way := list "host-folder" "claim" }}
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $policy }}-{{ $way }}
  labels:
    {{- include "stallwatch.labels" (list $ "injection") | nindent 4 }}
spec:
  policyName: {{ $policy }}
  {{- if eq $way "claim" }}
  # Looked up in the pod's namespace. A pod that named a missing claim would never start.
  paramRef: {name: {{ $claim }}, parameterNotFoundAction: Allow}
  {{- end }}
{{- end }}
{{- end }}
