{{/*
The API version of MutatingAdmissionPolicy, or nothing if the cluster does not serve it. `helm template` knows no kinds
at all, so there the version of Kubernetes decides.
*/}}
{{- define "stallwatch.injectionApi" -}}
{{- $apis := .Capabilities.APIVersions }}
{{- if $apis.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1
{{- else if $apis.Has "admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy" -}}
admissionregistration.k8s.io/v1beta1
{{- else if $apis.Has "v1/Pod" }}
{{- else if semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version -}}
admissionregistration.k8s.io/v1
{{- else if semverCompare ">=1.34.0-0" .Capabilities.KubeVersion.Version -}}
admissionregistration.k8s.io/v1beta1
{{- end }}
{{- end -}}

{{/*
The namespaces that get a claim, as a mapping from name to UID: those in the values, and those that have our label and
forbid host folders. The UID is empty where Helm cannot ask the cluster.
*/}}
{{- define "stallwatch.claimNamespaces" -}}
{{- $found := dict }}
{{- if .Values.injection.enabled }}
  {{- range .Values.injection.namespaces }}{{ $_ := set $found . "" }}{{ end }}
  {{- range (lookup "v1" "Namespace" "" "").items }}
    {{- $labels := .metadata.labels | default dict }}
    {{- $isWatched := has (get $labels "stallwatch.io/watch" | lower) (list "true" "yes" "on" "1") }}
    {{- $level := get $labels "pod-security.kubernetes.io/enforce" | default $.Values.injection.defaultPodSecurity }}
    {{- if .metadata.deletionTimestamp }}
      {{- $_ := unset $found .metadata.name }}
    {{- else if or (hasKey $found .metadata.name) (and $isWatched (ne $level "privileged")) }}
      {{- $_ := set $found .metadata.name .metadata.uid }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toJson $found }}
{{- end -}}

{{/*
Where the agent's folder is mounted, so that Python finds the hook in it. Python always searches lib/python3X.zip of its
installation, also from a virtual environment. That file hardly ever exists, and a folder of that name works too.
*/}}
{{- define "stallwatch.hookMounts" -}}
{{- $paths := list }}
{{- range $folder := .Values.injection.pythonLibFolders }}
  {{- range $.Values.injection.pythonVersions }}
    {{- $paths = append $paths (printf "%s/python%s.zip" (clean $folder) (replace "." "" .)) }}
  {{- end }}
{{- end }}
{{- uniq $paths | toJson }}
{{- end -}}
