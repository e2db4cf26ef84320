"""Writes the dumps, the report and the evidence of an incident or a snapshot into its folder."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stallwatch.coordinator.evidence.collector import CollectedDumps
from stallwatch.incidents import files
from stallwatch.incidents.record import IncidentRecord, MissingCode, MissingDump
from stallwatch.incidents.repository import IncidentRepository
from stallwatch.model.evidence import Evidence
from stallwatch.model.incident import Incident
from stallwatch.model.verdict import Verdict
from stallwatch.report.html import load_templates, render_report
from stallwatch.runtime.worker import Worker, WorkerBusy
from stallwatch.wire import saved

WRITE_S = 60.0  # for one file
_USUAL_SWITCH_S, _QUICK_SWITCH_S = sys.getswitchinterval(), 0.0001


class Written(NamedTuple):
    """The changes that describe a folder's dumps in its record, and the first thing that went wrong, if any."""

    changes: dict[str, Any]
    problem: str


class EvidenceWriter:
    """Writes large files on a thread of their own, so that they never delay the record of another incident."""

    def __init__(self, repository: IncidentRepository, disk: Worker) -> None:
        self._repository, self._store, self._disk = repository, repository.store, disk

    def prepare(self) -> None:
        """Does ahead of time what would delay the first report."""
        with contextlib.suppress(WorkerBusy):
            self._disk.submit(load_templates)

    async def write(
        self, kind: str, record: IncidentRecord, verdict: Verdict | None, evidence: Evidence, dumps: CollectedDumps
    ) -> Written:
        name, problems, missing = record.id, [], dict(dumps.missing)
        if record.revisions:
            problems.append(await self.attempt(partial(self._store.set_aside, name, len(record.revisions))))
        for rank, data in dumps.data.items():
            if problem := await self.write_dump(kind, name, rank, data):
                reason = f"it could not be written: {problem}"
                missing[rank] = MissingDump(rank=rank, reason=reason, code=MissingCode.WRITE_FAILED)
                problems.append(problem)
        # After a revision, a rank that has died since still has its earlier dump.
        held = (dumps.data.keys() - missing.keys()) | (await self.dump_sizes(name) if record.revisions else {}).keys()
        missing_dumps = tuple(missing[rank] for rank in sorted(missing.keys() - held))
        incident = replace(
            _incident_of(record, verdict),
            dumped=tuple(sorted(held)),
            missing_dumps={each.rank: each.reason for each in missing_dumps},
        )
        contents: dict[str, Callable[[], bytes]] = {
            files.REPORT: lambda: render_report(incident, evidence).encode(errors="replace"),
            files.EVIDENCE: lambda: saved.pack(evidence),
        }
        for file, render in contents.items():
            problems.append(await self.attempt(partial(self._write_rendered, kind, name, file, render)))
        changes = {"dumps": len(held), "missing_dumps": missing_dumps, "dumps_on_nodes": dumps.more_on_nodes}
        return Written(changes, next(filter(None, problems), ""))

    async def write_dump(self, kind: str, name: str, rank: int, data: bytes) -> str:
        return await self.attempt(partial(self._store.write_dump, kind, name, rank, data))

    async def write_file(self, incident: str, file: str, data: bytes, deadline_s: float) -> None:
        await self.attempt(partial(self._store.write, files.INCIDENTS, incident, file, data), deadline_s)

    async def dump_sizes(self, name: str) -> dict[int, int]:
        """The bytes of each dump in an incident's folder, by rank. Empty if the disk does not answer."""
        try:
            return await self._disk.run(partial(self._store.dump_sizes, name), WRITE_S)
        except OSError:
            return {}

    async def attempt(self, write: Callable[[], object], deadline_s: float | None = None) -> str:
        """Returns what went wrong, or the empty string."""
        try:
            if self._disk.blocked_s >= WRITE_S:
                raise WorkerBusy("an earlier write has not returned")
            await self._disk.run(write, deadline_s or WRITE_S)
        except Exception as error:
            return self._repository.note_write_failure(error)
        return ""

    def _write_rendered(self, kind: str, name: str, file: str, render: Callable[[], bytes]) -> None:
        with _sharing_the_gil():
            data = render()
        self._store.write(kind, name, file, data)


@contextlib.contextmanager
def _sharing_the_gil() -> Iterator[None]:
    """The event loop gives up the GIL for each message, and would get it back only 200 times a second.

    A very large job takes many seconds to render, in which its nodes would then seem to be lost.
    """
    sys.setswitchinterval(_QUICK_SWITCH_S)
    try:
        yield
    finally:
        sys.setswitchinterval(_USUAL_SWITCH_S)


def _incident_of(record: IncidentRecord, verdict: Verdict | None) -> Incident:
    return Incident(
        record.id,
        record.job,
        record.world_size,
        verdict,
        record.job_id or "",
        record.namespace or "",
        str(record.status),
        record.began_at.timestamp() if record.began_at else None,
        record.detected_at.timestamp() if record.detected_at else None,
        record.timeout_left_s,
    )
