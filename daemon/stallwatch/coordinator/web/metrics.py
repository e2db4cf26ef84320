"""The jobs' metrics, built at scrape time so that a finished job's series go away."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.jobs.registry import JobAttempt
from stallwatch.coordinator.monitor.driver import JobMonitor
from stallwatch.coordinator.monitor.timing import WARN_AT_SHARE
from stallwatch.coordinator.web.views import sequence_lags
from stallwatch.model.incident import OPEN, Document, parse_timestamp
from stallwatch.model.ranks import rank_ranges
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Cause, Reason, WarningKind

MAX_RANK_SERIES = 64  # for one job; beyond that, the ranks that are worst off
MAX_RECENT_INCIDENTS = 256
MAX_DEPARTED_NODES = 256
MAX_NAMED = 3  # nodes, pods or places in one label
RECENT_S = 120.0  # long enough for a scrape and a rule to see an incident whose job ended at once
JOB_LABELS = ["job_name", "job_id", "job_namespace", "workload"]
_WHERE = ("culprit_node", "culprit_pod")
_INCIDENT_LABELS = ("incident", "cause", "reason", "proven", "undecided", "culprits", *_WHERE, "place")
_JOB_GAUGES = {
    "world_size": "Ranks that the job has.",
    "watched_ranks": "Live ranks whose agent is reachable.",
    "stall_seconds": "Time since any counter of the job moved.",
    "collectives": "The highest sum of sequence numbers among the job's ranks.",
    "timeout_used_ratio": "The share of its timeout that the most urgent wait has used.",
}
_STARTED_AT = time.time()


class Ledger:
    """What incidents have cost since `since`. Its totals never fall, though old incidents are pruned."""

    def __init__(self, since: float) -> None:
        self.lost_rank_s = dict.fromkeys((cause.value for cause in Cause), 0.0)
        self.blamed: dict[str, Counter[bool]] = {}  # node -> by whether it looks like hardware; latest last
        self._since = since
        self._counted_until: dict[str, float] = {}
        self._settled: set[str] = set()

    def update(self, documents: dict[str, Document], hanging: set[str], now: float) -> None:
        self._settled &= documents.keys()
        self._counted_until = {name: at for name, at in self._counted_until.items() if name in documents}
        for name, document in documents.items():
            if name in self._settled or document.get("cause") not in self.lost_rank_s:
                continue
            detected_at = _unix(document.get("detected_at")) or 0.0
            if name not in self._counted_until:
                self._counted_until[name] = max(self._since, _unix(document.get("began_at")) or detected_at)
                if detected_at >= self._since:
                    self._blame(document)
            over_at = _unix(document.get("resolved_at") or document.get("moved_on_at") or document.get("ended_at"))
            if over_at is not None:
                self._settled.add(name)
            # An incident that a predecessor left open may be of a job that is long gone.
            until = over_at or (now if name in hanging else 0.0)
            if until > self._counted_until[name]:
                self.lost_rank_s[document["cause"]] += (until - self._counted_until[name]) * document["world_size"]
                self._counted_until[name] = until

    def _blame(self, document: Document) -> None:
        if document.get("undecided"):
            return
        is_hardware = document["cause"] == Cause.LOST or document["reason"] in (Reason.GPU_FAULT, Reason.NETWORK)
        for node in {culprit["host"] for culprit in document["culprits"] if culprit.get("host")}:
            self.blamed[node] = self.blamed.pop(node, Counter()) + Counter([is_hardware])


_ledgers: WeakKeyDictionary[Coordinator, Ledger] = WeakKeyDictionary()


def collect(coordinator: Coordinator) -> Iterator[Metric]:
    wall_now = time.time()
    watches = list({job.id: watch for job, watch in coordinator.watches.items()}.values())
    yield from _jobs(watches, coordinator.now())
    yield from _trouble(coordinator, watches, wall_now)
    yield from _costs(coordinator, wall_now)
    incidents = coordinator.incidents
    for name, label, words, counts in (
        ("incidents", "cause", Cause, incidents.incident_counts),
        ("warnings", "kind", WarningKind, incidents.warning_counts),
    ):
        counter = CounterMetricFamily(
            f"stallwatch_{name}", f"All {name} since the coordinator started.", labels=[label]
        )
        for word in words:
            counter.add_metric([word.value], counts[word.value])
        yield counter
    yield CounterMetricFamily("stallwatch_write_failures", "Files that could not be written.", incidents.write_failures)
    yield GaugeMetricFamily("stallwatch_coordinator_nodes", "Agents that are connected.", len(coordinator.nodes))
    yield GaugeMetricFamily("stallwatch_coordinator_jobs", "Live jobs.", len(coordinator.watches))


def _jobs(watches: Sequence[JobMonitor], now: float) -> Iterator[Metric]:
    gauges = [_gauge(f"job_{name}", text) for name, text in _JOB_GAUGES.items()]
    timeout_left = _gauge(
        "job_timeout_left_seconds", "Time until the most urgent wait times out; absent while none waits."
    )
    lag = _gauge("rank_sequence_lag", "Collectives by which a rank that stands still is behind its group.", "rank")
    straggler = _gauge(
        "rank_straggler_cost_ratio", "The share of the job's time that a straggler costs.", "rank", *_WHERE
    )
    for watch in watches:
        job = watch.job
        labels, pulse = _job_labels(job), job.pulse(now)
        issued = max((seat.status.collectives for seat in job.seats.values()), default=0)
        for family, value in zip(
            gauges, (job.world_size, pulse.reachable, pulse.still_s, issued, pulse.timeout_share), strict=True
        ):
            family.add_metric(labels, value)
        if pulse.timeout_left_s is not None:
            timeout_left.add_metric(labels, pulse.timeout_left_s)
        for rank, value in _worst(sequence_lags(job)):
            lag.add_metric([*labels, str(rank)], value)
        for rank, value in _worst(watch.symptoms.stragglers.current):
            straggler.add_metric([*labels, str(rank), *_where(job, rank)], value)
    yield from (*gauges, timeout_left, lag, straggler)


def _trouble(coordinator: Coordinator, watches: Sequence[JobMonitor], wall_now: float) -> Iterator[Metric]:
    near_timeout = _gauge(
        "job_near_timeout", "1 once a wait has used half of its timeout, with whom it is for.", "culprits", *_WHERE
    )
    opened = _gauge("incident_open", "1 for each open incident of a live job.", *_INCIDENT_LABELS)
    recent = _gauge(
        "incident_recent", "1 for each unresolved incident of the last 2 minutes, job ended or not.", *_INCIDENT_LABELS
    )
    for watch in watches:
        for incident in watch.open_incidents:
            opened.add_metric(_incident_labels(incident.document), 1)
        pulse = watch.pulse
        if pulse.timeout_share >= WARN_AT_SHARE and not (pulse.told_to_end or pulse.suspended):
            ranks = _awaited(watch, list(coordinator.incidents.recent_warnings), wall_now)
            near_timeout.add_metric([*_job_labels(watch.job), rank_ranges(ranks), *_where(watch.job, *ranks)], 1)
    for document in list(coordinator.incidents.documents.values())[-MAX_RECENT_INCIDENTS:]:
        if document["status"] == OPEN and wall_now - (_unix(document.get("detected_at")) or 0.0) < RECENT_S:
            recent.add_metric(_incident_labels(document), 1)
    yield from (near_timeout, opened, recent)


def _costs(coordinator: Coordinator, wall_now: float) -> Iterator[Metric]:
    ledger = _ledgers.setdefault(coordinator, Ledger(_STARTED_AT))
    hanging = {watch.hang.document["id"] for watch in coordinator.watches.values() if watch.hang}
    ledger.update(coordinator.incidents.documents, hanging, wall_now)
    lost = CounterMetricFamily(
        "stallwatch_lost_rank_seconds", "Time that jobs stood still in incidents, times their ranks.", labels=["cause"]
    )
    for cause, seconds in ledger.lost_rank_s.items():
        lost.add_metric([cause], seconds)
    blamed = CounterMetricFamily(
        "stallwatch_node_incidents", "Incidents with a culprit on this node.", labels=["culprit_node", "hardware"]
    )
    connected = {node.name for node in coordinator.nodes}
    for departed in [node for node in ledger.blamed if node not in connected][:-MAX_DEPARTED_NODES]:
        del ledger.blamed[departed]
    for node in sorted(connected | ledger.blamed.keys()):  # zeros too: increase() misses a series born at 1
        for is_hardware in (False, True):
            blamed.add_metric([node, str(is_hardware).lower()], ledger.blamed.get(node, Counter())[is_hardware])
    yield from (lost, blamed)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"stallwatch_{name}", text, labels=[*JOB_LABELS, *labels])


def _job_labels(job: JobAttempt) -> list[str]:
    return [job.name, job.id, job.namespace, job.workload.owner if job.workload else ""]


def _incident_labels(document: Document) -> list[str]:
    culprits = document["culprits"]
    places = (printable(f"{x['file'].rpartition('/')[2]}:{x['line']}", 100) for x in culprits if x.get("file"))
    return [
        *(document.get(key) or "" for key in ("job", "job_id", "namespace", "workload", "id", "cause", "reason")),
        str(bool(document.get("proven"))).lower(),
        "true" if document.get("undecided") else "",
        rank_ranges(culprit["rank"] for culprit in culprits),
        *(_a_few(culprit.get(key) for culprit in culprits) for key in ("host", "pod")),
        _a_few(places),
    ]


def _where(job: JobAttempt, *ranks: int) -> tuple[str, str]:
    seats = [job.seats[rank] for rank in ranks if rank in job.seats]
    pods = (seat.identity.workload.pod for seat in seats if seat.identity.workload)
    return _a_few(seat.node.name for seat in seats), _a_few(pods)


def _a_few(names: Iterable[str | None]) -> str:
    """Naming only the first would blame it for all."""
    distinct = list(dict.fromkeys(filter(None, names)))
    return ", ".join(distinct[:MAX_NAMED]) + (", ..." if len(distinct) > MAX_NAMED else "")


def _worst(values: Mapping[int, float]) -> list[tuple[int, float]]:
    return sorted(values.items(), key=lambda item: (-item[1], item[0]))[:MAX_RANK_SERIES]


def _awaited(watch: JobMonitor, warnings: Sequence[Document], wall_now: float) -> list[int]:
    """The culprits of the incident, or else of the warning about this very wait."""
    if watch.hang:
        return [culprit["rank"] for culprit in watch.hang.document["culprits"]]
    for warning in reversed(warnings):
        if (warning["kind"], warning["job_id"]) == (WarningKind.NEAR_TIMEOUT, watch.job.id):
            is_current = wall_now - (_unix(warning["time"]) or 0.0) < watch.pulse.waited_s
            return [warning["rank"]] if is_current and warning["rank"] is not None else []
    return []


def _unix(timestamp: object) -> float | None:
    try:
        return parse_timestamp(str(timestamp)).timestamp()
    except ValueError:
        return None
