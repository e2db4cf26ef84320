{{/*
Rewrites the values, in place, from how people type them to the one form that the templates expect: `Yes` becomes true,
and `1.5m` becomes `90s`. It refuses a value that it cannot read. Every template includes it first, because Helm promises
no order among them. It prints nothing.
*/}}
{{- define "stallwatch.readValues" -}}
{{- $v := .Values }}
{{- /* `helm upgrade --reuse-values` from an earlier chart lacks these. */}}
{{- range list "recovery" "injection" "ingress" }}{{ $_ := set $v . (get $v . | default dict) }}{{ end }}
{{- range $key, $default := dict
  "defaultPodSecurity" "privileged"
  "pythonLibFolders" (list "/usr/lib" "/usr/local/lib" "/opt/conda/lib" "/home/ray/anaconda3/lib")
  "pythonVersions" (list "3.10" "3.11" "3.12" "3.13" "3.14")
}}
  {{- if not (hasKey $v.injection $key) }}{{ $_ := set $v.injection $key $default }}{{ end }}
{{- end }}
{{- $levels := list "privileged" "baseline" "restricted" }}
{{- $_ := set $v.injection "defaultPodSecurity" (include "stallwatch.word" (list "injection.defaultPodSecurity" $v.injection.defaultPodSecurity $levels)) }}
{{- range $path := list
  "ipv6" "agent.enabled" "agent.inspect" "agent.allowAbort" "agent.nodeCondition" "agent.gpu.enabled"
  "coordinator.persistence.enabled" "podMonitor.enabled" "prometheusRule.enabled" "grafana.dashboards.enabled"
  "grafana.alerts.enabled" "networkPolicy.enabled" "recovery.podConditions" "recovery.taint"
  "injection.enabled" "injection.setPythonPath" "ingress.enabled"
}}
  {{- $names := splitList "." $path }}
  {{- $section := $v }}
  {{- range initial $names }}{{ $section = ternary (get $section .) dict (kindIs "map" (get $section .)) }}{{ end }}
  {{- $typed := ternary (get $section (last $names)) false (hasKey $section (last $names)) }}
  {{- $_ := set $section (last $names) (eq (include "stallwatch.switch" (list $path $typed)) "true") }}
{{- end }}

{{- with $v.image.pullPolicy }}
  {{- $_ := set $v.image "pullPolicy" (include "stallwatch.word" (list "image.pullPolicy" . (list "Always" "IfNotPresent" "Never"))) }}
{{- end }}

{{- if and (hasKey $v.podMonitor "interval") (not (regexMatch "^[0-9]+[sm]$" (toString $v.podMonitor.interval))) }}
  {{- $ms := round (mulf 1000 (include "stallwatch.seconds" (list "podMonitor.interval" $v.podMonitor.interval))) 0 | int64 }}
  {{- $_ := set $v.podMonitor "interval" (ternary (printf "%ds" (div $ms 1000)) (printf "%dms" $ms) (eq (mod $ms 1000) 0)) }}
{{- end }}

{{- /* A mistake in these would otherwise show only once the pod fails to start. The pod checks the other settings. */}}
{{- range $component := list "agent" "coordinator" }}
  {{- $settings := get (get $v $component) "settings" | default dict }}
  {{- include "stallwatch.plainKeys" $settings }}
  {{- range $name, $value := $settings }}
    {{- $path := printf "%s.settings.%s" $component $name }}
    {{- if kindIs "invalid" $value }}
    {{- else if has $name (list "gpu" "checks" "kubernetes" "recovery" "slurm") }}
      {{- if kindIs "map" $value }}{{ include "stallwatch.plainKeys" $value }}{{ end }}
    {{- else if has $name (list "stall_after" "hard_limit" "sample_every" "max_state_days") }}
      {{- $_ := include "stallwatch.seconds" (list $path $value) }}
    {{- else if eq $name "metrics_need_token" }}
      {{- $_ := set $settings $name (eq (include "stallwatch.switch" (list $path $value)) "true") }}
    {{- else if eq $name "on_incident" }}
      {{- $_ := set $settings $name (include "stallwatch.word" (list $path $value (list "report" "abort" "recover"))) }}
      {{- if eq (get $settings $name) "recover" }}{{ $_ := set $v.recovery "podConditions" true }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes a value's path, the value and the allowed words. Prints the word that it is, in any letter case. */}}
{{- define "stallwatch.word" -}}
{{- $typed := index . 1 | toString | trim }}
{{- $found := "" }}
{{- range last . }}{{ if eq (lower .) (lower $typed) }}{{ $found = . }}{{ end }}{{ end }}
{{- $found | required (printf "%s: expected one of %s, not %q" (first .) (join ", " (last .)) $typed) }}
{{- end -}}

{{/* Takes a value's path and the value. Prints true or false. */}}
{{- define "stallwatch.switch" -}}
{{- $on := list "true" "yes" "on" "1" }}
{{- has (include "stallwatch.word" (append . (concat $on (list "false" "no" "off" "0")))) $on }}
{{- end -}}

{{/* Takes a value's path and the value. Prints its seconds. It reads what stallwatch's own parse_duration reads. */}}
{{- define "stallwatch.seconds" -}}
{{- $typed := last . | toString | trim | lower }}
{{- $number := `(\d+\.?\d*|\.\d+)` }}
{{- $part := printf `\s*%s\s*(ms|msec|milliseconds?|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)` $number }}
{{- if regexMatch (printf `^%s(e[+-]?\d+)?$` $number) $typed }}
  {{- $typed }}
{{- else if regexMatch (printf "^(%s)+$" $part) $typed }}
  {{- $seconds := 0.0 }}
  {{- range regexFindAll `[\d.]+\s*[a-z]+` $typed -1 }}
    {{- $unit := ternary 0.001 (get (dict "s" 1 "m" 60 "h" 3600 "d" 86400) (regexFind "[a-z]" .)) (regexMatch "ms|milli" .) }}
    {{- $seconds = addf $seconds (mulf (regexFind `[\d.]+` .) $unit) }}
  {{- end }}
  {{- $seconds }}
{{- else }}
  {{- fail (printf "%s: expected a duration, such as 90, 90s, 25m, 1.5h or 7d, not %q" (first .) $typed) }}
{{- end }}
{{- end -}}

{{/* Takes a mapping of settings, and renames `On-Incident` to `on_incident`, as stallwatch itself would. */}}
{{- define "stallwatch.plainKeys" -}}
{{- range $key := keys . }}
  {{- $plain := lower $key | replace "-" "_" }}
  {{- if ne $key $plain }}
    {{- if hasKey $ $plain }}{{ fail (printf "the setting %s is also set as %s" $plain $key) }}{{ end }}
    {{- $_ := unset (set $ $plain (get $ $key)) $key }}
  {{- end }}
{{- end }}
{{- end -}}
