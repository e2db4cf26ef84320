# The source of the dashboards: run scripts/generate-monitoring after an edit. A row's panels share its width.
fleet:
  range: 24h
  rows:
    - - type: stat
        title: Jobs
        help: Jobs with a live rank.
        expr: sum(stallwatch_coordinator_jobs)
      - type: stat
        title: Ranks watched
        help: Live ranks on all nodes.
        expr: sum(stallwatch_agent_ranks)
      - type: stat
        title: Open incidents
        help: Of jobs that are still there.
        expr: count(stallwatch_incident_open) or 0 * sum(stallwatch_coordinator_jobs)
        bad_from: 1
      - type: stat
        title: GPU-hours lost
        help: Time that jobs stood still in incidents, times their ranks, in this range. Assumes one GPU to a rank.
        expr: sum(increase(stallwatch_lost_rank_seconds_total[$__range])) / 3600
      - type: stat
        title: GPUs with a fault
        help: Faults that can stop a job.
        expr: sum(stallwatch_gpu_fault)
        bad_from: 1
      - type: stat
        title: Agents down
        help: Agents that Prometheus cannot scrape.
        expr: sum(1 - up{job="stallwatch-agent"})
        bad_from: 1
    - - type: table
        title: Incidents
        help: Every incident of this range. `stallwatch incidents` shows the evidence.
        expr: >-
          max by (incident, job_name, job_id, job_namespace, cause, reason, undecided, culprits, culprit_pod, culprit_node, place)
          (max_over_time(stallwatch_incident_open[$__range]) or max_over_time(stallwatch_incident_recent[$__range]))
    - - type: table
        title: Jobs, by time since they last moved
        help: Click a job's id for its dashboard.
        expr: sort_desc(max by (job_name, job_id, job_namespace, workload) (stallwatch_job_stall_seconds))
        value: still for
        unit: s
      - type: timeseries
        title: GPUs standing still
        help: Ranks of jobs in an incident, by cause. The time before detection is added at detection.
        expr: sum by (cause) (rate(stallwatch_lost_rank_seconds_total[$__rate_interval]))
        legend: "{{cause}}"
    - - type: table
        title: Worst nodes
        help: >-
          Incidents with a culprit on the node. Where `hardware` is false the job's own code is the likelier cause,
          and the node only happened to run it.
        expr: >-
          sort_desc(topk(20, round(sum by (culprit_node, hardware) (increase(stallwatch_node_incidents_total[$__range]))) > 0))
        value: incidents
      - type: timeseries
        title: Incidents by cause
        help: In the hour before.
        expr: round(sum by (cause) (increase(stallwatch_incidents_total[1h])))
        legend: "{{cause}}"
      - type: timeseries
        title: Warnings by kind
        help: In the hour before.
        expr: round(sum by (kind) (increase(stallwatch_warnings_total[1h])))
        legend: "{{kind}}"

job:
  range: 1h
  variables:
    - {name: name, label: Name, query: "label_values(stallwatch_job_world_size, job_name)", includeAll: true, allValue: ".*"}
    - {name: job, label: Job id, query: 'label_values(stallwatch_job_world_size{job_name=~"$name"}, job_id)'}
  rows:
    - - type: stat
        title: Ranks
        help: The job's world size.
        expr: max(stallwatch_job_world_size{job_id="$job"})
      - type: stat
        title: Ranks not watched
        help: Ranks that have ended, or have no agent in reach.
        expr: max(stallwatch_job_world_size{job_id="$job"} - stallwatch_job_watched_ranks{job_id="$job"})
        bad_from: 1
      - type: stat
        title: Still for
        help: Time since any counter of the job moved.
        expr: max(stallwatch_job_stall_seconds{job_id="$job"})
        unit: s
        bad_from: 60
      - type: stat
        title: Timeout used
        help: By the most urgent wait.
        expr: max(stallwatch_job_timeout_used_ratio{job_id="$job"})
        unit: percentunit
        bad_from: 0.5
    - - type: table
        title: Incidents
        help: Every incident of this job in this range.
        expr: >-
          max by (incident, cause, reason, undecided, culprits, culprit_pod, culprit_node, place)
          (max_over_time(stallwatch_incident_open{job_id="$job"}[$__range])
          or max_over_time(stallwatch_incident_recent{job_id="$job"}[$__range]))
      - type: table
        title: Where the ranks run
        help: Live ranks.
        expr: max by (rank, rank_pod, rank_node, job_namespace, workload) (stallwatch_rank_info{job_id="$job"})
    - - type: timeseries
        title: Progress by rank
        help: Collectives a second, for the 32 slowest ranks.
        expr: bottomk(32, max by (rank) (rate(stallwatch_rank_collectives{job_id="$job"}[$__rate_interval])))
        legend: rank {{rank}}
        unit: ops
      - type: timeseries
        title: Lag by rank
        help: Collectives by which a rank that stands still is behind its group.
        expr: max by (rank) (stallwatch_rank_sequence_lag{job_id="$job"})
        legend: rank {{rank}}
      - type: timeseries
        title: Stragglers
        help: The share of the job's time that a straggler costs. Empty while there is none.
        expr: max by (rank, culprit_node) (stallwatch_rank_straggler_cost_ratio{job_id="$job"})
        legend: rank {{rank}} on {{culprit_node}}
        unit: percentunit
    - - type: timeseries
        title: Step time
        help: Over about 15 seconds. Steps are the optimizer's, or else the repeating pattern of collectives.
        expr: max(stallwatch_job_step_seconds{job_id="$job"})
        legend: step
        unit: s
      - type: timeseries
        title: Time lost
        help: The share of the job's time that is lost, by where it goes. Empty while the job is not slow.
        expr: max by (time_goes_to) (stallwatch_job_slow_cost_ratio{job_id="$job"})
        legend: "{{time_goes_to}}"
        unit: percentunit
      - type: table
        title: Diverged replicas
        help: How the replicas were seen to part in this range, and the odd ranks. Empty while they agree.
        expr: max by (sign, culprits) (max_over_time(stallwatch_job_diverged{job_id="$job"}[$__range]))
    - - type: timeseries
        title: GPU utilisation
        help: The 32 lowest. A kernel that waits for its peers counts as use, so in a hang look for the idle one.
        expr: >-
          bottomk(32, stallwatch_gpu_rank_info{job_id="$job"} * on (instance, UUID) group_left stallwatch_gpu_utilization_ratio)
        legend: rank {{rank}}
        unit: percentunit
      - type: timeseries
        title: GPU memory
        help: The 32 fullest.
        expr: >-
          topk(32, stallwatch_gpu_rank_info{job_id="$job"} * on (instance, UUID) group_left stallwatch_gpu_memory_used_bytes)
        legend: rank {{rank}}
        unit: bytes
      - type: timeseries
        title: GPU temperature
        help: The 32 hottest.
        expr: >-
          topk(32, stallwatch_gpu_rank_info{job_id="$job"} * on (instance, UUID) group_left stallwatch_gpu_temperature_celsius)
        legend: rank {{rank}}
        unit: celsius
      - type: timeseries
        title: GPU faults
        help: The job's GPUs with a fault that can stop it, by node.
        expr: >-
          sum by (instance) (stallwatch_gpu_rank_info{job_id="$job"} * on (instance, UUID) group_left stallwatch_gpu_fault)
        legend: "{{instance}}"
    - - type: timeseries
        title: Health checks
        help: 1 while all of the job's checks pass on every node.
        expr: min(stallwatch_checks_healthy{job_id="$job"})
        legend: healthy
      - type: timeseries
        title: Probe pass rate
        help: Over the latest 100 runs, on the rank where it is lowest.
        expr: min by (probe) (stallwatch_probe_pass_ratio{job_id="$job"})
        legend: "{{probe}}"
        unit: percentunit
      - type: timeseries
        title: Probe duration
        help: The 95th percentile.
        expr: >-
          histogram_quantile(0.95, sum by (probe, le) (rate(stallwatch_probe_duration_seconds_bucket{job_id="$job"}[$__rate_interval])))
        legend: "{{probe}}"
        unit: s
