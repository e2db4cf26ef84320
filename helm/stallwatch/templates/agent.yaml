{{- include "stallwatch.readValues" . }}
{{- if .Values.agent.enabled }}
{{- $agent := .Values.agent }}
{{- $name := include "stallwatch.name" . }}
{{- $all := ternary "[::]" "0.0.0.0" .Values.ipv6 }}
{{- $settings := include "stallwatch.agentSettings" . }}
{{- $aborts := or .Values.recovery.podConditions (has "abort" (list $agent.settings.on_incident .Values.coordinator.settings.on_incident)) }}
{{- $mayKill := or $agent.allowAbort $aborts }}
{{- /* AppArmor's default profile forbids ptrace and signals towards other profiles, such as a privileged pod's. */}}
{{- $isUnconfined := and (or $agent.inspect $mayKill) (not ($agent.securityContext).appArmorProfile) }}
{{- $appArmorKey := "container.apparmor.security.beta.kubernetes.io/agent" }}
{{- $annotations := merge (dict "checksum/settings" (sha256sum $settings)) $agent.podAnnotations }}
{{- if hasKey $annotations $appArmorKey }}
  {{- $isUnconfined = false }}
{{- else if and $isUnconfined (semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version) }}
  {{- $_ := set $annotations $appArmorKey "unconfined" }}
  {{- $isUnconfined = false }}
{{- end }}
{{- $kernelLog := $agent.gpu.kernelLog }}
{{- if hasPrefix "/dev/" ($kernelLog | default "") }}
  {{- if not ($agent.securityContext).privileged }}
    {{- fail "agent.gpu.kernelLog: only a privileged container may open a device; set agent.securityContext.privileged" }}
  {{- end }}
  {{- $kernelLog = "" }}
{{- end }}
{{- /* Only the agent can tell that its node is fit again. */}}
{{- $tolerated := ternary (list (dict "key" "stallwatch.io/unfit" "operator" "Exists")) list .Values.recovery.taint }}
{{- $placement := set (deepCopy $agent) "tolerations" (concat ($agent.tolerations | default list) $tolerated) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stallwatch.metadata" (list . "agent" "agent") | nindent 2 }}
data:
  settings.yaml: |
    {{- $settings | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "stallwatch.metadata" (list . "agent" "agent") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "stallwatch.selector" (list . "agent") | nindent 6 }}
  updateStrategy:
    # No surge: two agents cannot share a socket.
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}
  template:
    metadata:
      labels:
        {{- include "stallwatch.labels" (list . "agent") | nindent 8 }}
      annotations:
        {{- toYaml $annotations | nindent 8 }}
    spec:
      {{- include "stallwatch.pod" (list . $placement) | nindent 6 }}
      serviceAccountName: {{ $name }}-agent
      # The kernel names the process at the other end of a socket only within the agent's own pid namespace.
      hostPID: true
      # The agent stays until the ranks that have just ended are judged.
      terminationGracePeriodSeconds: 45
      securityContext:
        # The kubelet makes the socket's folder for root, and Kubernetes gives capabilities to no other user.
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
        {{- if $isUnconfined }}
        appArmorProfile: {type: Unconfined}
        {{- end }}
      {{- with $agent.gpu.waitFor }}
      # A container gets the driver's library and devices only if they exist when it is made.
      initContainers:
        - name: wait-for-driver
          {{- include "stallwatch.image" $ | nindent 10 }}
          command: [sh, -c, 'echo "waiting for $1"; trap "exit 1" TERM; until [ -e "$0" ]; do sleep 1; done']
          args: [{{ printf "/host/%s" (base .) | quote }}, {{ quote . }}]
          resources:
            {{- toYaml $agent.resources | nindent 12 }}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: driver-ready, mountPath: /host, readOnly: true}
      {{- end }}
      containers:
        - name: agent
          {{- include "stallwatch.container" . | nindent 10 }}
          args: [agent, "--node=$(NODE_NAME)", "--http={{ $all }}:9473"]
          env:
            - {name: STALLWATCH_CONFIG, value: /etc/stallwatch/settings.yaml}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- if $agent.gpu.enabled }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- with $agent.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 9473}
          resources:
            {{- toYaml $agent.resources | nindent 12 }}
          securityContext:
            {{- include "stallwatch.agentSecurity" (list $agent $mayKill) | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /run/stallwatch}
            - {name: settings, mountPath: /etc/stallwatch, readOnly: true}
            - {name: state, mountPath: /var/lib/stallwatch}
            - {name: faults, mountPath: /run/stallwatch-faults}
            - {name: tmp, mountPath: /tmp}
            {{- if $kernelLog }}
            - {name: kernel-log, mountPath: /host-log, readOnly: true}
            {{- end }}
            {{- with $agent.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        # The folder rather than the socket, so that running pods find a restarted agent.
        - name: socket
          hostPath: {path: {{ quote $agent.socketDir }}, type: DirectoryOrCreate}
        - name: settings
          projected:
            defaultMode: 288  # 0440
            sources:
              - configMap: {name: {{ $name }}-agent}
              - secret:
                  name: {{ include "stallwatch.tlsSecret" . | quote }}
                  items: [{key: ca.crt, path: ca.crt}]
              - secret:
                  name: {{ include "stallwatch.tokenSecret" . | quote }}
                  items:
                    - {key: agent-token, path: agent-token}
                    {{- if $agent.settings.metrics_need_token }}
                    - {key: http-token, path: http-token}
                    {{- end }}
        - {name: state, emptyDir: {}}
        # What makes the node unfit must outlast this pod. It is beside the socket's folder, which training pods mount.
        - name: faults
          hostPath: {path: {{ printf "%s-faults" (trimSuffix "/" $agent.socketDir) | quote }}, type: DirectoryOrCreate}
        - {name: tmp, emptyDir: {}}
        {{- with $agent.gpu.waitFor }}
        - name: driver-ready
          hostPath: {path: {{ dir . | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- with $kernelLog }}
        # The folder rather than the file, which is replaced when logs rotate.
        - name: kernel-log
          hostPath: {path: {{ dir . | quote }}, type: Directory}
        {{- end }}
        {{- with $agent.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
