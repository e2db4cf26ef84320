"""The coordinator's Prometheus metrics. They are built at each scrape, so that a finished job's series go away."""

import asyncio
import heapq
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.jobs.attempt import JobAttempt, RankProcess
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.coordinator.monitor.machine import SHOW_SUSPECT_AFTER_S
from stallwatch.coordinator.monitor.policy import WARN_AT_SHARE
from stallwatch.coordinator.web.speed_metrics import speed_metrics
from stallwatch.coordinator.web.totals import IncidentTotals
from stallwatch.coordinator.web.views import sequence_lags
from stallwatch.incidents.record import IncidentRecord, Status
from stallwatch.incidents.rows import without_slurm_id
from stallwatch.model.folding import LARGE_JOB
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.recovery import ActionKind, Outcome
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Cause, WarningKind

MAX_RANK_SERIES = 64  # for one job; a larger job shows the ranks with the highest values
MAX_RECENT_INCIDENTS = 256
MAX_NAMED = 3  # nodes, pods or lines in one label
RECENT_S = 120.0  # long enough for a scrape and an alert rule to see an incident whose job ended at once
JOB_LABELS = ["job_name", "job_id", "job_namespace", "workload"]
_WHERE = ("culprit_node", "culprit_pod")
_INCIDENT_LABELS = ("incident", "cause", "reason", "proven", "undecided", "culprits", *_WHERE, "place")
_JOB_GAUGES = {
    "world_size": "How many ranks the job has.",
    "watched_ranks": "The job's live ranks whose agent is reachable.",
    "stall_seconds": "Time since any rank of the job called or finished a collective.",
    "collectives": "Collectives called so far, by the rank that has called the most.",
    "timeout_used_ratio": "How much of its timeout the job's most urgent wait has used, from 0 to 1.",
}


class _Lags(NamedTuple):
    """The ranks of one job that are furthest behind. Finding them takes a visit to each rank."""

    worst: Sequence[tuple[int, float]] = ()
    stopped_at_progress: int | None = None  # set if they hold for as long as a large job's progress is this


class CoordinatorMetrics:
    """Builds the metrics of jobs and incidents. Await `prepare` before each `collect`."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._repository = coordinator, coordinator.incidents.repository
        self._totals = IncidentTotals(since=time.time())
        self._repository.observers.append(self._totals.on_change)
        self._lags: dict[str, _Lags] = {}

    async def prepare(self) -> None:
        """Visits every rank, on a thread, as that would stop the event loop for too long in a large cluster."""
        lags = {}
        for job in [monitor.job for monitor in self._monitors()]:
            summary, known = job.recent_summary(self._coordinator.now()), self._lags.get(job.id, _Lags())
            # Only a rank that has stopped can lag, and reading all ranks of a large job takes seconds.
            is_large, has_stopped = job.world_size > LARGE_JOB, summary.longest_still_s >= SHOW_SUSPECT_AFTER_S
            progress = summary.progress if is_large and has_stopped else None
            if progress is None or progress != known.stopped_at_progress:
                ranks = dict(islice(job.ranks.items(), None if has_stopped else LARGE_JOB))
                known = _Lags(await asyncio.to_thread(_worst_lags, ranks), progress)
            lags[job.id] = known
        self._lags = lags

    def collect(self) -> Iterator[Metric]:
        monitors, unix_now = self._monitors(), time.time()
        yield from self._jobs(monitors)
        yield from speed_metrics([(_job_labels(each.job), each.detectors) for each in monitors], _gauge)
        yield from self._incidents(monitors, unix_now)
        yield from self._costs(unix_now)
        yield from self._counts()

    def _monitors(self) -> list[JobMonitor]:
        """One for each job id, since two attempts would have the same labels. The latest attempt wins."""
        monitors = [*self._coordinator.monitors.values(), *self._coordinator.current()]
        return list({monitor.job.id: monitor for monitor in monitors}.values())

    def _jobs(self, monitors: Sequence[JobMonitor]) -> Iterator[Metric]:
        gauges = [_gauge(f"job_{name}", text) for name, text in _JOB_GAUGES.items()]
        timeout_left = _gauge(
            "job_timeout_left_seconds", "Time until the job's most urgent wait times out. Absent while no rank waits."
        )
        lag = _gauge("rank_sequence_lag", "How many collectives a rank that has stopped is behind its group.", "rank")
        straggler = _gauge(
            "rank_straggler_cost_ratio", "The share of the job's time that is lost to this slow rank.", "rank", *_WHERE
        )
        for monitor in monitors:
            job, most_collectives = monitor.job, monitor.job.collectives_range()[1]
            labels, summary = _job_labels(job), job.recent_summary(self._coordinator.now())
            values = job.world_size, summary.reachable, summary.still_s, most_collectives, summary.timeout_share
            for family, value in zip(gauges, values, strict=True):
                family.add_metric(labels, value)
            if summary.timeout_left_s is not None:
                timeout_left.add_metric(labels, summary.timeout_left_s)
            for rank, value in self._lags.get(job.id, _Lags()).worst:
                lag.add_metric([*labels, str(rank)], value)
            for rank, value in _worst(monitor.detectors.straggler_costs):
                straggler.add_metric([*labels, str(rank), *_where(job, rank)], value)
        yield from (*gauges, timeout_left, lag, straggler)

    def _incidents(self, monitors: Sequence[JobMonitor], unix_now: float) -> Iterator[Metric]:
        near_timeout = _gauge(
            "job_near_timeout",
            "1 once a wait has used half of its timeout. The labels name the ranks that it waits for.",
            "culprits",
            *_WHERE,
        )
        opened = _gauge("incident_open", "1 for each open incident of a live job.", *_INCIDENT_LABELS)
        recent = _gauge(
            "incident_recent",
            "1 for each unresolved incident of the last 2 minutes, even if its job has ended.",
            *_INCIDENT_LABELS,
        )
        for monitor in monitors:
            for record in monitor.open_incidents:
                opened.add_metric(_incident_labels(record), 1)
            summary = monitor.job.recent_summary(self._coordinator.now())
            if summary.timeout_share >= WARN_AT_SHARE and not (summary.told_to_end or summary.suspended):
                ranks = self._awaited_ranks(monitor, unix_now - summary.waited_s)
                near_timeout.add_metric(
                    [*_job_labels(monitor.job), rank_ranges(ranks), *_where(monitor.job, *ranks)], 1
                )
        for record in islice(reversed(self._repository.records.values()), MAX_RECENT_INCIDENTS):
            verdict_at = record.verdict_at
            if record.status is Status.OPEN and verdict_at and unix_now - verdict_at.timestamp() < RECENT_S:
                recent.add_metric(_incident_labels(record), 1)
        yield from (near_timeout, opened, recent)

    def _awaited_ranks(self, monitor: JobMonitor, waiting_since: float) -> Sequence[int]:
        """The culprits of the incident, or else the rank named by the warning about this wait."""
        if monitor.incident:
            return monitor.incident.culprit_ranks
        for warning in reversed(self._coordinator.warnings.recent):
            if (warning.kind, warning.job_id) == (WarningKind.NEAR_TIMEOUT, monitor.job.id):
                return [warning.rank] if warning.time.timestamp() > waiting_since and warning.rank is not None else []
        return []

    def _costs(self, unix_now: float) -> Iterator[Metric]:
        totals, connected = self._totals, {agent.name for agent in self._coordinator.agents}
        live: dict[tuple[str, str, str], float] = {}  # a job that has lost nothing has a series only while it runs
        for monitor in self._coordinator.monitors.values():
            if monitor.incident and not monitor.incident.over_at:
                totals.count_lost_time(monitor.incident, unix_now)
                totals.count_gpu_time(monitor.incident, unix_now)
            job = monitor.job
            live[without_slurm_id(job.name, job.owner.slurm_job), job.namespace, job.owner.team] = 0.0
        by_job = CounterMetricFamily(
            "stallwatch_lost_gpu_seconds",
            "Time from each fault until its job trained again or ended, times the job's ranks.",
            labels=["job_name", "job_namespace", "team"],
        )
        for labels, gpu_s in (live | totals.lost_gpu_s).items():
            by_job.add_metric(labels, gpu_s)
        yield by_job
        lost = {cause.value: seconds for cause, seconds in totals.lost_rank_s.items()}
        yield _counter("lost_rank_seconds", "Time that jobs have hung in incidents, times their ranks.", "cause", lost)
        by_node = CounterMetricFamily(
            "stallwatch_node_incidents", "Incidents with a culprit on this node.", labels=["culprit_node", "hardware"]
        )
        totals.forget_departed(connected)
        # Zeros too, because increase() does not see a series that starts at 1.
        for node in sorted(connected | totals.by_node.keys()):
            for is_hardware in (False, True):
                by_node.add_metric([node, str(is_hardware).lower()], totals.by_node.get(node, Counter())[is_hardware])
        yield by_node

    def _counts(self) -> Iterator[Metric]:
        coordinator = self._coordinator
        by_cause = {cause.value: coordinator.incidents.counts[cause] for cause in Cause}
        yield _counter("incidents", "Incidents since the coordinator started, by their first cause.", "cause", by_cause)
        by_kind = {kind.value: coordinator.warnings.counts[kind] for kind in WarningKind}
        yield _counter("warnings", "Warnings since the coordinator started.", "kind", by_kind)
        actions = CounterMetricFamily(
            "stallwatch_actions",
            "Actions, such as `abort` or `slurm_requeue`. Each counts as `started`, and again for each later outcome.",
            labels=["action", "outcome"],
        )
        for kind, outcome in product(ActionKind, Outcome):
            actions.add_metric([kind.value, outcome.value], coordinator.incidents.action_counts[kind, outcome])
        yield actions
        failures = "Files that could not be written to the state folder."
        yield CounterMetricFamily("stallwatch_write_failures", failures, self._repository.write_failures)
        refused = "Times that the coordinator refused a rank, for example at its limit of jobs. Its log says why."
        yield CounterMetricFamily("stallwatch_coordinator_refused_ranks", refused, coordinator.registry.refusals)
        yield GaugeMetricFamily("stallwatch_coordinator_nodes", "Agents that are connected.", len(coordinator.agents))
        yield GaugeMetricFamily("stallwatch_coordinator_jobs", "Live jobs.", len(coordinator.monitors))


def _worst_lags(ranks: Mapping[int, RankProcess]) -> list[tuple[int, float]]:
    return _worst(sequence_lags(ranks))


def _worst(values: Mapping[int, float]) -> list[tuple[int, float]]:
    return heapq.nsmallest(MAX_RANK_SERIES, values.items(), key=lambda item: (-item[1], item[0]))


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"stallwatch_{name}", text, labels=[*JOB_LABELS, *labels])


def _counter(name: str, text: str, label: str, values: Mapping[str, float]) -> CounterMetricFamily:
    counter = CounterMetricFamily(f"stallwatch_{name}", text, labels=[label])
    for word, value in values.items():
        counter.add_metric([word], value)
    return counter


def _job_labels(job: JobAttempt) -> list[str]:
    return [job.name, job.id, job.namespace, job.workload.owner if job.workload else ""]


def _incident_labels(record: IncidentRecord) -> list[str]:
    names = record.job, record.job_id, record.namespace, record.workload, record.id, record.cause, record.reason
    places = ((x.file.rpartition("/")[2], x.line, x.approximate) for x in record.culprits if x.file)
    lines = (printable(f"{file}:{line}{' (a guess)' if is_guess else ''}", 100) for file, line, is_guess in places)
    return [
        *(str(name or "") for name in names),
        str(record.proven).lower(),
        "true" if record.undecided else "",
        rank_ranges(record.culprit_ranks),
        _a_few(culprit.host for culprit in record.culprits),
        _a_few(culprit.pod for culprit in record.culprits),
        _a_few(lines),
    ]


def _where(job: JobAttempt, *ranks: int) -> tuple[str, str]:
    processes = [job.ranks[rank] for rank in ranks if rank in job.ranks]
    pods = (process.identity.workload.pod for process in processes if process.identity.workload)
    return _a_few(process.agent.name for process in processes), _a_few(pods)


def _a_few(names: Iterable[str | None]) -> str:
    """Several names in one label. Giving only the first would put all the blame on it."""
    distinct = list(dict.fromkeys(filter(None, names)))
    return ", ".join(distinct[:MAX_NAMED]) + (", ..." if len(distinct) > MAX_NAMED else "")
