# Prometheus alert rules, and the source of Grafana's and the chart's: run scripts/generate-monitoring after an edit.
# The scrape jobs must be named stallwatch-agent and stallwatch-coordinator.
# Every alert keeps `cluster`. Its `namespace` is the job's if it is about a job, and otherwise stallwatch's own.
# Templates say .Labels, since some Grafana versions take a dollar sign for an environment variable.
groups:
  - name: stallwatch
    interval: 10s
    rules:
      - alert: StallwatchJobCannotContinue
        expr: |-
          label_replace(
            max by (cluster, namespace, job_name, job_id, job_namespace, workload, incident, cause, reason, undecided, culprits, culprit_node, culprit_pod, place) (
              stallwatch_incident_open{proven="true"} or stallwatch_incident_recent{proven="true"}
            ),
            "namespace", "$1", "job_namespace", "(.+)"
          )
        labels: {severity: critical}
        annotations:
          summary: >-
            Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} cannot continue
            ({{ .Labels.cause }}{{ if .Labels.undecided }}, undecided{{ end }}):
            {{ with .Labels.culprits }}rank {{ . }}{{ else }}no rank is singled out{{ end }}
            {{- with .Labels.culprit_pod }} in pod {{ . }}{{ end }}{{ with .Labels.culprit_node }} on {{ . }}{{ end }}
            {{- with .Labels.place }} at {{ . }}{{ end }}
          description: This is proven, so waiting will not help. The evidence is in incident {{ .Labels.incident }}.
          runbook_url: docs/alerts.md#stallwatchjobcannotcontinue

      - alert: StallwatchJobStalled
        expr: |-
          label_replace(
            max by (cluster, namespace, job_name, job_id, job_namespace, workload, incident, cause, reason, undecided, culprits, culprit_node, culprit_pod, place) (
              stallwatch_incident_open{proven="false"} or stallwatch_incident_recent{proven="false"}
            ),
            "namespace", "$1", "job_namespace", "(.+)"
          )
        labels: {severity: critical}
        annotations:
          summary: >-
            Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} has stopped
            ({{ .Labels.cause }}{{ if .Labels.undecided }}, undecided{{ end }}):
            {{ with .Labels.culprits }}rank {{ . }}{{ else }}no rank is singled out{{ end }}
            {{- with .Labels.culprit_pod }} in pod {{ . }}{{ end }}{{ with .Labels.culprit_node }} on {{ . }}{{ end }}
            {{- with .Labels.place }} at {{ . }}{{ end }}
          description: It may yet move again. The evidence is in incident {{ .Labels.incident }}.
          runbook_url: docs/alerts.md#stallwatchjobstalled

      - alert: StallwatchJobNearTimeout
        expr: |-
          label_replace(
            max by (cluster, namespace, job_name, job_id, job_namespace, workload, culprits, culprit_node, culprit_pod) (stallwatch_job_near_timeout),
            "namespace", "$1", "job_namespace", "(.+)"
          )
        for: 20s
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} has used half of its timeout
            {{- with .Labels.culprits }} waiting for rank {{ . }}{{ end }}
            {{- with .Labels.culprit_pod }} in pod {{ . }}{{ end }}{{ with .Labels.culprit_node }} on {{ . }}{{ end }}
          description: PyTorch ends the job when the timeout is up.
          runbook_url: docs/alerts.md#stallwatchjobneartimeout

      - alert: StallwatchStraggler
        expr: |-
          label_replace(
            max by (cluster, namespace, job_name, job_id, job_namespace, workload, rank, culprit_node, culprit_pod) (stallwatch_rank_straggler_cost_ratio) > 0,
            "namespace", "$1", "job_namespace", "(.+)"
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} keeps waiting for rank {{ .Labels.rank }}
            {{- with .Labels.culprit_pod }} in pod {{ . }}{{ end }}{{ with .Labels.culprit_node }} on {{ . }}{{ end }}
          description: The job moves, at the pace of this rank.
          runbook_url: docs/alerts.md#stallwatchstraggler

      - alert: StallwatchJobSlow
        expr: |-
          label_replace(
            max by (cluster, namespace, job_name, job_id, job_namespace, workload, time_goes_to) (stallwatch_job_slow_cost_ratio) > 0,
            "namespace", "$1", "job_namespace", "(.+)"
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} is slow ({{ .Labels.time_goes_to }})
          description: The job has lost speed against its own past, or one avoidable cause takes much of its time.
          runbook_url: docs/alerts.md#stallwatchjobslow

      - alert: StallwatchReplicasDiverged
        expr: |-
          label_replace(
            max by (cluster, namespace, job_name, job_id, job_namespace, workload, sign, culprits) (stallwatch_job_diverged) > 0,
            "namespace", "$1", "job_namespace", "(.+)"
          )
        labels: {severity: warning}
        annotations:
          summary: >-
            The replicas of job {{ .Labels.job_name }}{{ with .Labels.job_namespace }} in {{ . }}{{ end }} have diverged
            ({{ .Labels.sign }}){{ with .Labels.culprits }}: rank {{ . }}{{ end }}
          description: The job runs, but its ranks no longer train the same model, or they mix up their values.
          runbook_url: docs/alerts.md#stallwatchreplicasdiverged

      - alert: StallwatchHealthCheckFailing
        # One alert for each rank whose probe failed of late; where there is none, one for the job on that node.
        expr: |-
          label_replace(
            (
              (
                sum by (cluster, namespace, job_name, job_id, instance, rank, probe) (increase(stallwatch_probe_runs_total{result!~"passed|unjudged"}[15m])) > 0
                and on (cluster, job_id, instance) stallwatch_checks_healthy == 0
              )
              or on (cluster, job_id, instance) max by (cluster, namespace, job_name, job_id, instance) (stallwatch_checks_healthy) == 0
            )
            * on (cluster, job_id, instance) group_left (job_namespace) (
              group by (cluster, job_id, instance, job_namespace) (stallwatch_rank_info)
              or on (cluster, job_id, instance) group by (cluster, job_id, instance) (stallwatch_checks_healthy)
            ),
            "namespace", "$1", "job_namespace", "(.+)"
          )
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            Job {{ .Labels.job_name }} fails a health check on {{ .Labels.instance }}
            {{- with .Labels.probe }}: probe {{ . }}{{ end }}{{ with .Labels.rank }} on rank {{ . }}{{ end }}
          description: The job runs, but a probe, its numbers or its data are wrong.
          runbook_url: docs/alerts.md#stallwatchhealthcheckfailing

      - alert: StallwatchGpuFault
        expr: |-
          (
            max by (cluster, namespace, instance, UUID, gpu, job_name, job_id, rank) (stallwatch_gpu_rank_info)
            and on (cluster, instance, UUID, gpu) stallwatch_gpu_fault == 1
          )
          or on (cluster, instance, UUID, gpu) max by (cluster, namespace, instance, UUID, gpu) (stallwatch_gpu_fault) == 1
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ with .Labels.gpu }}GPU {{ . }}{{ else }}A GPU{{ end }} of {{ .Labels.instance }} has a fault
            {{- if .Labels.job_name }}, under rank {{ .Labels.rank }} of job {{ .Labels.job_name }}{{ end }}
          description: The GPU needs a reset, a reboot or a repair.
          runbook_url: docs/alerts.md#stallwatchgpufault

      - alert: StallwatchGpusUnseen
        expr: |-
          max by (cluster, namespace, instance) (stallwatch_gpu_unseen_ranks) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Ranks on {{ .Labels.instance }} use GPUs that the stallwatch agent cannot see
          description: Hangs are still diagnosed, but a fault of those GPUs goes unnoticed.
          runbook_url: docs/alerts.md#stallwatchgpusunseen

      - alert: StallwatchGpuDriverHung
        expr: |-
          max by (cluster, namespace, instance) (stallwatch_gpu_driver_hung) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The NVIDIA driver on {{ .Labels.instance }} does not answer
          description: Jobs on that node may hang, and new ones may not start.
          runbook_url: docs/alerts.md#stallwatchgpudriverhung

      - alert: StallwatchAgentMissing
        # Needs kube-state-metrics. The last line gives the alert the namespace of the other agents.
        expr: |-
          (
            label_replace(group by (cluster, node) (kube_node_status_allocatable{resource="nvidia_com_gpu"} > 0), "instance", "$1", "node", "(.+)")
            unless on (cluster, instance) up{job="stallwatch-agent"}
          )
          * on (cluster) group_left (namespace) topk by (cluster) (1, group by (cluster, namespace) (up{job="stallwatch-agent"}))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The GPU node {{ .Labels.instance }} has no stallwatch agent
          description: The ranks on that node are unwatched. Their jobs are not affected.
          runbook_url: docs/alerts.md#stallwatchagentmissing

      - alert: StallwatchWebhookFailing
        expr: |-
          min by (cluster, namespace, instance) (stallwatch_webhook_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The webhook of stallwatch on {{ .Labels.instance }} does not accept its posts
          description: Incidents reach nobody that way. The log of that process has the receiver's reason.
          runbook_url: docs/alerts.md#stallwatchwebhookfailing

      - alert: StallwatchAgentDown
        expr: |-
          max by (cluster, namespace, instance) (up{job="stallwatch-agent"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The stallwatch agent on {{ .Labels.instance }} is down
          description: The ranks on that node are unwatched. Their jobs are not affected.
          runbook_url: docs/alerts.md#stallwatchagentdown

      - alert: StallwatchAgentCutOff
        # While the coordinator itself is down, its own alert says enough.
        expr: |-
          max by (cluster, namespace, instance) (
            stallwatch_agent_pod_lookup_success == 0
            or (stallwatch_agent_connected == 0 and on (cluster) up{job="stallwatch-coordinator"} == 1)
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The stallwatch agent on {{ .Labels.instance }} cannot reach the coordinator or the API server
          description: Ranks on that node are unwatched. Their jobs are not affected.
          runbook_url: docs/alerts.md#stallwatchagentcutoff

      - alert: StallwatchTaskDown
        expr: |-
          min by (cluster, namespace, instance, task) (stallwatch_task_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The part {{ .Labels.task }} of stallwatch on {{ .Labels.instance }} does not work
          description: A task keeps failing, or the disk hangs. /healthz says which. Jobs are not affected.
          runbook_url: docs/alerts.md#stallwatchtaskdown

      - alert: StallwatchCoordinatorDown
        # A coordinator that is not even scheduled is no target, but its agents miss it.
        expr: |-
          max by (cluster, namespace) (up{job="stallwatch-coordinator"}) == 0
          or (count by (cluster, namespace) (stallwatch_agent_connected == 0) unless on (cluster) up{job="stallwatch-coordinator"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The stallwatch coordinator is down
          description: No hang is reported until it is back. Jobs are not affected.
          runbook_url: docs/alerts.md#stallwatchcoordinatordown
