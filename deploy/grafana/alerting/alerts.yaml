# Written by scripts/generate-monitoring.
apiVersion: 1
groups:
- name: stallwatch
  interval: 10s
  rules:
  - uid: stallwatchjobcannotcontinue
    title: StallwatchJobCannotContinue
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: "max by (job_name, job_id, job_namespace, workload, incident, cause, reason, undecided, culprits, culprit_node, culprit_pod, place) (\n  stallwatch_incident_open{proven=\"true\"} or stallwatch_incident_recent{proven=\"true\"}\n)"
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 0s
    noDataState: OK
    execErrState: Error
    labels:
      severity: critical
    annotations:
      summary: 'Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} cannot continue ({{ .Labels.cause }}{{ if .Labels.undecided }}, undecided{{ end }}): {{ with .Labels.culprits }}rank {{ . }}{{ else }}no rank is singled out{{ end }} {{- with .Labels.culprit_pod }} in pod {{ . }}{{ end }}{{ with .Labels.culprit_node }} on {{ . }}{{ end }} {{- with .Labels.place }} at {{ . }}{{ end }}'
      description: This is proven, so waiting will not help. The evidence is in incident {{ .Labels.incident }}.
      runbook_url: docs/alerts.md#stallwatchjobcannotcontinue
  - uid: stallwatchjobstalled
    title: StallwatchJobStalled
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: "max by (job_name, job_id, job_namespace, workload, incident, cause, reason, undecided, culprits, culprit_node, culprit_pod, place) (\n  stallwatch_incident_open{proven=\"false\"} or stallwatch_incident_recent{proven=\"false\"}\n)"
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 0s
    noDataState: OK
    execErrState: Error
    labels:
      severity: critical
    annotations:
      summary: 'Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} has stopped ({{ .Labels.cause }}{{ if .Labels.undecided }}, undecided{{ end }}): {{ with .Labels.culprits }}rank {{ . }}{{ else }}no rank is singled out{{ end }} {{- with .Labels.culprit_pod }} in pod {{ . }}{{ end }}{{ with .Labels.culprit_node }} on {{ . }}{{ end }} {{- with .Labels.place }} at {{ . }}{{ end }}'
      description: It may yet move again. The evidence is in incident {{ .Labels.incident }}.
      runbook_url: docs/alerts.md#stallwatchjobstalled
  - uid: stallwatchjobneartimeout
    title: StallwatchJobNearTimeout
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: max by (job_name, job_id, job_namespace, workload, culprits, culprit_node, culprit_pod) (stallwatch_job_near_timeout)
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 20s
    noDataState: OK
    execErrState: Error
    labels:
      severity: warning
    annotations:
      summary: Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} has used half of its timeout {{- with .Labels.culprits }} waiting for rank {{ . }}{{ end }} {{- with .Labels.culprit_pod }} in pod {{ . }}{{ end }}{{ with .Labels.culprit_node }} on {{ . }}{{ end }}
      description: PyTorch ends the job when the timeout is up.
      runbook_url: docs/alerts.md#stallwatchjobneartimeout
  - uid: stallwatchstraggler
    title: StallwatchStraggler
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: max by (job_name, job_id, job_namespace, workload, rank, culprit_node, culprit_pod) (stallwatch_rank_straggler_cost_ratio) > 0
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 5m
    noDataState: OK
    execErrState: Error
    labels:
      severity: warning
    annotations:
      summary: Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} keeps waiting for rank {{ .Labels.rank }} {{- with .Labels.culprit_pod }} in pod {{ . }}{{ end }}{{ with .Labels.culprit_node }} on {{ . }}{{ end }}
      description: The job moves, at the pace of this rank.
      runbook_url: docs/alerts.md#stallwatchstraggler
  - uid: stallwatchjobslow
    title: StallwatchJobSlow
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: max by (job_name, job_id, job_namespace, workload, time_goes_to) (stallwatch_job_slow_cost_ratio) > 0
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 5m
    noDataState: OK
    execErrState: Error
    labels:
      severity: warning
    annotations:
      summary: Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} is slow ({{ .Labels.time_goes_to }})
      description: The job has lost speed against its own past, or one avoidable cause takes much of its time.
      runbook_url: docs/alerts.md#stallwatchjobslow
  - uid: stallwatchreplicasdiverged
    title: StallwatchReplicasDiverged
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: max by (job_name, job_id, job_namespace, workload, sign, culprits) (stallwatch_job_diverged) > 0
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 0s
    noDataState: OK
    execErrState: Error
    labels:
      severity: warning
    annotations:
      summary: 'The replicas of job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} have diverged ({{ .Labels.sign }}){{ with .Labels.culprits }}: rank {{ . }}{{ end }}'
      description: The job runs, but its ranks no longer train the same model, or they mix up their values.
      runbook_url: docs/alerts.md#stallwatchreplicasdiverged
  - uid: stallwatchhealthcheckfailing
    title: StallwatchHealthCheckFailing
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: "(\n  sum by (job_name, job_id, instance, rank, probe) (increase(stallwatch_probe_runs_total{result!~\"passed|unjudged\"}[15m])) > 0\n  and on (job_id, instance) stallwatch_checks_healthy == 0\n)\nor on (job_id, instance) max by (job_name, job_id, instance) (stallwatch_checks_healthy) == 0"
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 1m
    noDataState: OK
    execErrState: Error
    labels:
      severity: warning
    annotations:
      summary: 'Job {{ .Labels.job_name }} fails a health check on {{ .Labels.instance }} {{- with .Labels.probe }}: probe {{ . }}{{ end }}{{ with .Labels.rank }} on rank {{ . }}{{ end }}'
      description: The job runs, but a probe, its numbers or its data are wrong.
      runbook_url: docs/alerts.md#stallwatchhealthcheckfailing
  - uid: stallwatchgpufault
    title: StallwatchGpuFault
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: "(\n  max by (instance, UUID, gpu, job_name, job_id, rank) (stallwatch_gpu_rank_info)\n  and on (instance, UUID, gpu) stallwatch_gpu_fault == 1\n)\nor on (instance, UUID, gpu) max by (instance, UUID, gpu) (stallwatch_gpu_fault) == 1"
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 0s
    noDataState: OK
    execErrState: Error
    labels:
      severity: critical
    annotations:
      summary: '{{ with .Labels.gpu }}GPU {{ . }}{{ else }}A GPU{{ end }} of {{ .Labels.instance }} has a fault {{- if .Labels.job_name }}, under rank {{ .Labels.rank }} of job {{ .Labels.job_name }}{{ end }}'
      description: The GPU needs a reset, a reboot or a repair.
      runbook_url: docs/alerts.md#stallwatchgpufault
  - uid: stallwatchagentdown
    title: StallwatchAgentDown
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: max by (instance) (up{job="stallwatch-agent"}) == 0
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 5m
    noDataState: OK
    execErrState: Error
    labels:
      severity: warning
    annotations:
      summary: The stallwatch agent on {{ .Labels.instance }} is down
      description: The ranks on that node are unwatched. Their jobs are not affected.
      runbook_url: docs/alerts.md#stallwatchagentdown
  - uid: stallwatchagentcutoff
    title: StallwatchAgentCutOff
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: "max by (instance) (\n  stallwatch_agent_pod_lookup_success == 0\n  or (stallwatch_agent_connected == 0 and on () up{job=\"stallwatch-coordinator\"} == 1)\n)"
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 5m
    noDataState: OK
    execErrState: Error
    labels:
      severity: warning
    annotations:
      summary: The stallwatch agent on {{ .Labels.instance }} cannot reach the coordinator or the API server
      description: Ranks on that node are unwatched. Their jobs are not affected.
      runbook_url: docs/alerts.md#stallwatchagentcutoff
  - uid: stallwatchtaskdown
    title: StallwatchTaskDown
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: min by (instance, task) (stallwatch_task_up) == 0
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 5m
    noDataState: OK
    execErrState: Error
    labels:
      severity: warning
    annotations:
      summary: The part {{ .Labels.task }} of stallwatch on {{ .Labels.instance }} does not work
      description: A task keeps failing, or the disk hangs. /healthz says which. Jobs are not affected.
      runbook_url: docs/alerts.md#stallwatchtaskdown
  - uid: stallwatchcoordinatordown
    title: StallwatchCoordinatorDown
    condition: B
    data:
    - refId: A
      datasourceUid: prometheus
      relativeTimeRange:
        from: 600
        to: 0
      model:
        refId: A
        expr: 'max(up{job="stallwatch-coordinator"}) == 0

          or (count(stallwatch_agent_connected == 0) unless count(up{job="stallwatch-coordinator"}))'
        instant: true
        range: false
    - refId: B
      datasourceUid: __expr__
      relativeTimeRange:
        from: 0
        to: 0
      model:
        refId: B
        type: math
        expression: is_number($A)
    for: 2m
    noDataState: OK
    execErrState: Error
    labels:
      severity: critical
    annotations:
      summary: The stallwatch coordinator is down
      description: No hang is reported until it is back. Jobs are not affected.
      runbook_url: docs/alerts.md#stallwatchcoordinatordown
  orgId: 1
  folder: stallwatch
