"""The life of incidents and warnings: announce first, then keep the evidence. A full disk costs only the evidence."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from stallwatch.coordinator.evidence.collector import EvidenceCollector
from stallwatch.coordinator.jobs.registry import JobAttempt, JobSummary
from stallwatch.incidents import files
from stallwatch.incidents.files import Store
from stallwatch.model.evidence import Evidence
from stallwatch.model.incident import OPEN, RESOLVED, Document, Incident, JobWarning, parse_timestamp, timestamp
from stallwatch.model.text import printable
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Presence
from stallwatch.report.html import render_report
from stallwatch.wire import saved

log = logging.getLogger(__name__)

JOURNAL_S = 1.0  # the longest that a slow disk may hold back an announcement
DISK_S = 60.0
UNFINISHED = "unfinished"  # a key of the document, until its evidence is saved
MAX_WITNESSES = 8
MAX_REMEMBERED = 5000
WARNINGS_PER_MINUTE = 120  # for one job


class Listener:
    """Hears of incidents on the event loop, so it must not block."""

    def on_incident(self, document: Document) -> None:
        """The verdict is in. Its dumps are not."""

    def on_saved(self, document: Document, folder: str, problem: str) -> None:
        """`problem` says why the folder is incomplete, if it is."""

    def on_resolved(self, document: Document) -> None: ...

    def on_warning(self, warning: Document) -> None: ...


@dataclass(eq=False)
class OpenIncident:
    document: Document
    opened_at: float

    @property
    def cause(self) -> Cause:
        return Cause(self.document["cause"])

    @property
    def moved_on(self) -> bool:
        return bool(self.document.get("moved_on_at"))

    def has_moved(self, job: JobAttempt) -> bool:
        seats = ((job.seats.get(each["rank"]), each["progress"]) for each in self.document.get("witnesses", ()))
        return any(seat and seat.status.progress != progress for seat, progress in seats)

    def is_about(self, verdict: Verdict) -> bool:
        """A mismatch stays in the buffer, and one that corrupts without hanging tends to repeat."""
        if not (self.cause is verdict.cause is Cause.MISMATCH and verdict.group and verdict.position):
            return False
        is_same_group = self.document.get("group") == verdict.group.label
        return is_same_group and (self.document.get("collective") == verdict.position or verdict.finished)


class Incidents:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self.store = store
        self.listeners: list[Listener] = []
        self.documents: dict[str, Document] = {}  # oldest first
        self.recent_warnings: deque[Document] = deque(maxlen=500)
        self.incident_counts: Counter[str] = Counter()
        self.warning_counts: Counter[str] = Counter()
        self.write_failures = 0
        self._clock = clock
        self._unclaimed: list[Document] = []
        self._active: set[str] = set()
        self._warning_minute = 0
        self._warnings_by_job: Counter[str] = Counter()
        self._journal = ThreadPoolExecutor(1)  # keeps small writes in order

    def recover(self) -> None:
        """Completes what a killed predecessor had announced but not yet saved."""
        self.store.remove_drafts()
        finished = {document["id"]: document for document in self.store.documents()}
        for document in self.store.documents(files.PENDING):
            if document["id"] not in finished:
                folder = self.store.folder(files.INCIDENTS, document["id"])
                document["dumps"] = len(files.dumps_in(folder / files.DUMPS))
                document["notes"] = [
                    *document.get("notes", ()),
                    "stallwatch was restarted while it saved the evidence.",
                ]
                document[UNFINISHED] = True
                finished[document["id"]] = document
                self._try(self.store.write_document, files.INCIDENTS, document)
            self._try(self._drop_journal, document["id"])
        self.documents = dict(sorted(finished.items())[-MAX_REMEMBERED:])
        self._unclaimed = [
            x for x in self.documents.values() if x["status"] == OPEN and not x.get("ended_at") and x.get("cause")
        ]

    def adopt(self, job_id: str, job_age_s: float) -> list[OpenIncident]:
        adopted = []
        for document in [each for each in self._unclaimed if each.get("job_id") == job_id]:
            age_s = time.time() - parse_timestamp(document["detected_at"]).timestamp()
            if age_s < job_age_s:
                self._unclaimed.remove(document)
                self._active.add(document["id"])
                adopted.append(OpenIncident(document, self._clock() - age_s))
        return adopted

    async def open(
        self,
        job: JobAttempt,
        pulse: JobSummary,
        began_ago_s: float,
        verdict: Verdict,
        evidence: Evidence,
        gatherer: EvidenceCollector,
        wanted: Collection[int],
    ) -> OpenIncident:
        incident = self._incident(job, verdict)
        assert incident.detected_at is not None
        incident = replace(incident, began_at=incident.detected_at - began_ago_s, timeout_left_s=pulse.timeout_left_s)
        document = {**_document(incident, job), "witnesses": _witnesses(job, verdict, self._clock())}
        opened = OpenIncident(document, self._clock())
        self._active.add(incident.id)
        self.documents[incident.id] = document
        self.incident_counts[verdict.cause.value] += 1
        await self._write(JOURNAL_S, self.store.write_document, files.INCIDENTS, dict(document), files.PENDING)
        self._tell(lambda listener: listener.on_incident(document))
        problem = await self._keep(files.INCIDENTS, incident, document, evidence, gatherer, wanted, force=True)
        await self._write(JOURNAL_S, self._drop_journal, incident.id)
        folder = str(self.store.folder(files.INCIDENTS, incident.id))
        self._tell(lambda listener: listener.on_saved(document, folder, problem))
        return opened

    async def finish(
        self,
        opened: OpenIncident,
        job: JobAttempt,
        verdict: Verdict | None,
        evidence: Evidence,
        gatherer: EvidenceCollector,
        wanted: Collection[int],
    ) -> None:
        """Saves the evidence of an incident that a predecessor announced."""
        document = opened.document
        del document[UNFINISHED]
        incident = replace(self._incident(job, verdict), id=document["id"])
        problem = await self._keep(files.INCIDENTS, incident, document, evidence, gatherer, wanted, force=True)
        folder = str(self.store.folder(files.INCIDENTS, incident.id))
        self._tell(lambda listener: listener.on_saved(document, folder, problem))

    async def amend(self, document: Document, changes: Document) -> None:
        document.update(changes)
        await self._write(JOURNAL_S, self.store.write_document, files.INCIDENTS, dict(document))

    async def snapshot(
        self,
        job: JobAttempt,
        gatherer: EvidenceCollector,
        verdict: Verdict | None,
        evidence: Evidence,
        wanted: Collection[int],
        force: bool,
    ) -> tuple[str, Document]:
        """Evidence without an incident. Returns its folder and its document."""
        incident = replace(self._incident(job, verdict), status="snapshot")
        document = _document(incident, job)
        document["problem"] = await self._keep(files.SNAPSHOTS, incident, document, evidence, gatherer, wanted, force)
        return str(self.store.folder(files.SNAPSHOTS, incident.id).absolute()), document

    async def note_recovery(self, incident: OpenIncident) -> bool:
        """Returns whether that resolves it. A mismatch stays open: its damage is done."""
        document, now = incident.document, timestamp(time.time())
        resolves = incident.cause is not Cause.MISMATCH
        await self.amend(document, {"status": RESOLVED, "resolved_at": now} if resolves else {"moved_on_at": now})
        if resolves:
            self._active.discard(document["id"])
            self._tell(lambda listener: listener.on_resolved(document))
        return resolves

    async def close(self, incident: OpenIncident) -> None:
        """Its job is over."""
        self._active.discard(incident.document["id"])
        await self.amend(incident.document, {"ended_at": timestamp(time.time())})

    def warn(self, warning: JobWarning, **details: str) -> None:
        self.warning_counts[warning.kind.value] += 1
        minute = int(self._clock() // 60)
        if minute != self._warning_minute:
            self._warning_minute, self._warnings_by_job = minute, Counter()
        self._warnings_by_job[warning.job_id] += 1
        if self._warnings_by_job[warning.job_id] > WARNINGS_PER_MINUTE:
            return
        line = {
            "time": timestamp(time.time()),
            "kind": warning.kind.value,
            "job": warning.job or None,
            "job_id": warning.job_id or None,
            "rank": warning.rank if warning.rank >= 0 else None,
            "message": warning.message,
            **details,
        }
        self.recent_warnings.append(line)
        self._journal.submit(self._try, self.store.append_warning, line)
        self._tell(lambda listener: listener.on_warning(line))

    async def prune(self) -> None:
        for name in await asyncio.to_thread(self.store.prune, time.time(), frozenset(self._active)):
            self.documents.pop(name, None)
        for name in list(self.documents)[:-MAX_REMEMBERED]:
            del self.documents[name]

    async def flush(self) -> None:
        await self._write(JOURNAL_S, lambda: None)

    def _incident(self, job: JobAttempt, verdict: Verdict | None) -> Incident:
        now = time.time()
        return Incident(
            files.new_id(now), job.name, job.world_size, verdict, job.id, job.namespace, began_at=now, detected_at=now
        )

    async def _keep(
        self,
        kind: str,
        incident: Incident,
        document: Document,
        evidence: Evidence,
        gatherer: EvidenceCollector,
        wanted: Collection[int],
        force: bool,
    ) -> str:
        dumps = await gatherer.dumps(incident.id, wanted, force) if wanted else {}

        def save() -> tuple[Document, str]:
            missing = {rank: dump.problem for rank, dump in dumps.items() if not dump.data}
            problems = []
            for rank in dumps.keys() - missing.keys():
                if problem := self._try(self.store.write_dump, kind, incident.id, rank, dumps[rank].data):
                    missing[rank] = f"it could not be written: {problem}"
                    problems.append(problem)
            whole = replace(incident, dumped=tuple(sorted(dumps.keys() - missing.keys())), missing_dumps=missing)
            counts = {key: value for key, value in whole.document().items() if key in ("dumps", "missing_dumps")}
            counts["dumps_on_nodes"] = 0 < len(wanted) < incident.world_size
            for name, render in (
                (files.REPORT, lambda: render_report(whole, evidence).encode(errors="replace")),
                (files.EVIDENCE, lambda: saved.pack(evidence)),
            ):
                problems.append(
                    self._try(lambda name=name, render=render: self.store.write(kind, incident.id, name, render()))
                )
            problems.append(self._try(self.store.write_document, kind, {**document, **counts}))
            return counts, next(filter(None, problems), "")

        try:
            counts, problem = await asyncio.wait_for(asyncio.to_thread(save), DISK_S)
        except asyncio.TimeoutError:
            return "the disk does not answer"
        document.update(counts)
        await self.prune()
        return problem

    def _drop_journal(self, name: str) -> None:
        folder = self.store.folder(files.INCIDENTS, name)
        if (folder / files.DOCUMENT).exists():
            (folder / files.PENDING).unlink(missing_ok=True)
        elif (folder / files.PENDING).exists():
            (folder / files.PENDING).replace(folder / files.DOCUMENT)  # a rename needs no free space

    async def _write(self, deadline_s: float, write: Callable[..., None], *arguments: Any) -> None:
        await asyncio.wait(
            [asyncio.wrap_future(self._journal.submit(self._try, write, *arguments))], timeout=deadline_s
        )

    def _try(self, write: Callable[..., None], *arguments: Any) -> str:
        try:
            write(*arguments)
        except Exception as error:
            self.write_failures += 1
            problem = printable(getattr(error, "strerror", None) or repr(error), 200)
            if self.write_failures.bit_count() == 1:
                log.warning("cannot write to %s: %s", self.store.root, problem)
            return problem
        return ""

    def _tell(self, tell: Callable[[Listener], None]) -> None:
        for listener in self.listeners:
            try:
                tell(listener)
            except Exception:
                log.exception("could not announce through %s", type(listener).__name__)


def _witnesses(job: JobAttempt, verdict: Verdict, now: float) -> list[Document]:
    """Counters by which we, or a successor, can tell that the job has moved."""
    sides = (rank for side in verdict.sides for rank in side.ranks[:2])
    candidates = dict.fromkeys([*verdict.culprit_ranks[: MAX_WITNESSES // 2], *sides, *job.seats])
    # The counter of a rank that is out of reach is out of date, and would seem to move on its return.
    watched = (rank for rank in candidates if rank in job.seats and job.seats[rank].presence(now) is Presence.WATCHED)
    ranks = list(watched)[:MAX_WITNESSES]
    return [{"rank": rank, "progress": job.seats[rank].status.progress} for rank in ranks]


def _document(incident: Incident, job: JobAttempt) -> Document:
    document = incident.document()
    if job.workload:
        document["workload"] = job.workload.owner or None
    for culprit in document["culprits"]:
        seat = job.seats.get(culprit["rank"])
        if seat and seat.identity.workload:
            culprit.update(pod=seat.identity.workload.pod, pod_uid=seat.identity.workload.pod_uid)
    return document
