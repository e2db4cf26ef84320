"""Inspects one rank: gets its stack and its Flight Recorder entries by the cheapest route that works."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar
from weakref import WeakKeyDictionary

from stallwatch.agent.blocking import run_unless_hung
from stallwatch.agent.inspection import worker_server
from stallwatch.agent.inspection.cache import InspectionCache, ParsedReading
from stallwatch.agent.inspection.errors import Unavailable
from stallwatch.agent.inspection.evidence import Findings, RankAccess, access_to, assemble
from stallwatch.agent.inspection.pyspy import PySpyStack
from stallwatch.agent.inspection.stack_reader import StackReader
from stallwatch.agent.kernel.reader import KernelReader
from stallwatch.agent.ranks.process_tree import ProcessScanner
from stallwatch.agent.ranks.reading import Reading
from stallwatch.agent.ranks.state import Rank
from stallwatch.diagnosis.activity import in_loader
from stallwatch.model.blockers import Blocker, BlockerKind
from stallwatch.model.cluster import STILL_AFTER_S, CollectEvidence, Dump, RankStack
from stallwatch.model.collectives import Group, GroupState
from stallwatch.model.evidence import RankEvidence, Source, Thread
from stallwatch.model.frames import is_user_file, user_frame
from stallwatch.model.heartbeat import InspectRank, RawDump
from stallwatch.model.ranks import Members
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Awaits
from stallwatch.recorder.decode import BadDump
from stallwatch.recorder.numbering import Numbering
from stallwatch.recorder.reader import DumpReader
from stallwatch.recorder.recording import RecordedLane, build_recording, newest_if_open
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy

log = logging.getLogger(__name__)

ANSWER_S = 4.0  # how long a hook has to answer
PARSE_DEADLINE_S = 30.0
REUSE_SERVER_READING_S = 5.0
MAX_WORKER_STACKS = 8
ASK_KERNEL_AFTER_S = 1.0  # what a rank waits for is of no interest in a shorter pause
JUST_BEFORE_END_S = 5.0  # a reading this close to a rank's end is kept as its dump
_NOTHING_RECORDED = RawDump("", b'{"version": "2.10", "pg_config": {}}')

T = TypeVar("T")


class Inspector:
    """Collects evidence and dumps from ranks.

    It asks the rank's hook first. If the hook does not answer, the stack comes from py-spy and the entries come from
    torch's _WorkerServer. Whatever it cannot get is listed in the evidence as a gap, with the reason.
    """

    def __init__(
        self,
        host: str,
        clock: Callable[[], float],
        supervisor: Supervisor | None = None,
        scanner: ProcessScanner | None = None,
    ) -> None:
        supervisor = supervisor or Supervisor()
        self._host, self._clock, self._scanner = host, clock, scanner or ProcessScanner(supervisor)
        self._stacks = StackReader(supervisor, clock)
        self._kernel = KernelReader(supervisor, "wait_reading")
        self._reader = DumpReader()
        self._parser = supervisor.add_worker(Worker("dump_parsing", max_queued=4096))
        self._caches: WeakKeyDictionary[Rank, InspectionCache] = WeakKeyDictionary()

    async def close(self) -> None:
        await self._stacks.close()
        with contextlib.suppress(WorkerBusy):  # the reader's process also ends by itself when the agent does
            await run_unless_hung(self._parser, self._reader.close, 1.0)

    async def evidence(self, rank: Rank, request: CollectEvidence) -> tuple[RankEvidence, tuple[Source, ...]]:
        """Inspects the rank. With `request.detail`, also returns the source files that its frames name."""
        cache = self._cache(rank)
        async with cache.lock:
            # A verdict needs the frames, so a rank that has stopped gives them at once. One dump then settles a
            # mismatch, as a recorded call never changes. Other verdicts rest on what is unfinished, and need a second.
            frames = request.detail or (rank.exit is None and rank.still_s >= STILL_AFTER_S)
            reread = request.detail and not (request.focus_position or cache.was_read_in_detail)
            answered, gaps = await self._refresh(rank, frames, request.force, reread)
            cache.was_read_in_detail = request.detail
            parsed = await self._parse_latest(rank, gaps)
            findings = Findings(access_to(rank, answered, cache.pyspy_stack), parsed, cache.pyspy_stack, gaps)
            evidence = replace(assemble(rank, findings, request, self._clock()), host=self._host)
            if rank.still_s >= ASK_KERNEL_AFTER_S and rank.process.is_alive():
                evidence = await self._with_kernels_view(rank, evidence)
            _log_inspection(rank, findings, evidence)
            if not request.detail:
                # Frames that were taken ahead stay here. In a large job they would be most of the answer.
                return _without_frames(evidence) if frames and not rank.has_exit_report else evidence, ()
            if in_loader(evidence) and rank.exit is None:
                evidence = replace(evidence, threads=(*await self._loader_stacks(rank), *evidence.threads))
            return evidence, await self.sources(rank, evidence)

    async def dump(self, rank: Rank, force: bool) -> Dump:
        """The rank's Flight Recorder dump in the form that torchfrtrace reads, or the reason why there is none."""
        dump = await self._dump(rank, force)
        log.debug("dump of %s: %s", rank, dump.problem or f"{len(dump.data):,} bytes")
        return dump

    async def latest_entries(self, rank: Rank, max_entries: int, frames: bool, force: bool) -> RankEvidence:
        """The groups and entries of a moving rank, and nothing else. It has none if its hook does not answer."""
        async with self._cache(rank).lock:
            answer = await rank.ask(InspectRank(entries=True, frames=frames, force=force), ANSWER_S)
            parsed = await self._parse_latest(rank, []) if answer and answer.dumps and not answer.gaps else None
        if parsed is None:
            return RankEvidence(rank.identity.rank, current=False)
        groups, entries = tuple(map(GroupState, parsed.groups)), parsed.recording.entries[-max(max_entries, 1) :]
        return RankEvidence(rank.identity.rank, groups=groups, entries=entries)

    async def stack(self, rank: Rank) -> RankStack:
        """Where the rank is now. It reads no Flight Recorder, so it is safe on every backend."""
        cache, number = self._cache(rank), rank.identity.rank
        async with cache.lock:
            # After an exit report the hook may stop at any moment. A stopped rank cannot answer.
            may_ask = not (rank.has_exit_report or rank.exit or rank.process.is_stopped())
            if may_ask and (answer := await rank.ask(InspectRank(), ANSWER_S)):
                return RankStack(number, answer.stack, tuple(x for x in answer.threads if user_frame(x.frames)))
            problem = "" if rank.exit else await self._stacks.refresh(rank, cache)
            found = None if problem or rank.exit else cache.pyspy_stack
            note = "; ".join(filter(None, [access_to(rank, False, found).value, problem]))
            return RankStack(number, found.frames if found else (), note=note)

    async def preserve(self, rank: Rank) -> None:
        """Takes the dumps and the current source file of a rank whose job has crashed, before the launcher ends it."""
        cache, files = self._cache(rank), (rank.last_place.file,) if rank.last_place else ()
        cache.read_frames_until = self._clock() + JUST_BEFORE_END_S
        if answer := await rank.ask(InspectRank(entries=True, frames=True, force=True, source_files=files), ANSWER_S):
            cache.preserved = Reading(answer.heartbeat, answer.dumps, True, answer.gaps, self._clock())

    def pyspy_stack(self, rank: Rank) -> PySpyStack | None:
        """The last stack that py-spy read, unless the rank has made progress since."""
        return self._cache(rank).pyspy_stack

    def refresh_stack_in_background(self, rank: Rank) -> None:
        """Starts py-spy on a silent rank, unless an inspection is about to do that anyway."""
        if not (cache := self._cache(rank)).lock.locked():
            self._stacks.refresh_in_background(rank, cache)

    def _cache(self, rank: Rank) -> InspectionCache:
        return self._caches.get(rank) or self._caches.setdefault(rank, InspectionCache(rank))

    async def _dump(self, rank: Rank, force: bool) -> Dump:
        cache, number = self._cache(rank), rank.identity.rank
        async with cache.lock:
            answered, gaps = await self._refresh(rank, frames=True, force=force)
            reading, heartbeat = cache.reading, rank.heartbeat
            if cache.preserved and reading and reading.gaps and _ended_soon_after(rank, cache.preserved):
                reading = cache.preserved  # a later inspection was not allowed to read the entries
            if reading and reading.dumps and (_is_final(rank, reading) or not (gaps or rank.exit)):
                dumps, heartbeat = reading.dumps, reading.heartbeat
            elif rank.exit:
                return Dump(number, problem="the process ended before it could be read")
            elif heartbeat.groups or not answered:
                return Dump(number, problem="; ".join(gaps) or "it did not answer in time")
            else:
                dumps = (_NOTHING_RECORDED,)  # it has no group yet
        numbering = cache.numbering
        try:
            return Dump(number, await self._on_parser(lambda: self._reader.export(dumps, heartbeat, numbering)))
        except BadDump as error:
            return Dump(number, problem=f"its dump is unreadable: {error}")

    async def _refresh(self, rank: Rank, frames: bool, force: bool, reread: bool = False) -> tuple[bool, list[str]]:
        """Brings the rank's stack and reading up to date. Returns whether its hook answered, and the gaps."""
        cache = self._cache(rank)
        frames = frames or self._clock() < cache.read_frames_until  # this reading may be its last

        def can_reuse_reading() -> bool:
            reading = cache.reading
            return bool(
                reading
                and reading.dumps
                and not reading.gaps
                and rank.has_not_moved_since(reading.heartbeat)
                and reading.has_frames >= frames
            )

        with_entries = InspectRank(entries=True, frames=frames, force=force)
        reuse = not reread and can_reuse_reading()
        answer = await rank.ask(InspectRank() if reuse else with_entries, ANSWER_S)
        if answer and reuse and not can_reuse_reading():
            answer = await rank.ask(with_entries, ANSWER_S)
        if answer or rank.exit:
            return answer is not None, list(cache.reading.gaps if cache.reading else ())
        gaps = [await self._stacks.refresh(rank, cache)]
        if not rank.has_exit_report:
            gaps.append(await self._read_from_server(rank, force))
        return False, [gap for gap in gaps if gap]

    async def _read_from_server(self, rank: Rank, force: bool) -> str:
        """Reads the entries through torch's _WorkerServer. Returns why it could not, or an empty string."""
        cache, now = self._cache(rank), self._clock()
        reading = cache.reading
        is_recent = reading and reading.from_worker_server and now - reading.taken_at < REUSE_SERVER_READING_S
        if reading and is_recent and rank.has_not_moved_since(reading.heartbeat):
            return ""
        access = access_to(rank, False, cache.pyspy_stack)
        if access is RankAccess.STOPPED:
            return "the process is stopped"
        if access is RankAccess.DRIVER_HUNG:
            return "its GPU's driver does not answer"
        dumps = []
        try:
            for backend, traits in {group.backend: group.traits for group in rank.heartbeat.groups}.items():
                handler = traits.entries_request
                if not handler or any(counter.untracked for counter in rank.heartbeat.counters):
                    return f"its interpreter does not answer, and {backend} cannot be read without it"
                if not (traits.safe_to_read_moving or force or await self._is_stuck(rank, traits.status_request)):
                    return f"its interpreter does not answer, and reading {backend} now could harm the job"
                dumps.append(RawDump(backend, await worker_server.request(rank.process, rank.server_fd, handler)))
        except (Unavailable, BadDump) as error:
            return str(error)
        cache.store_server_reading(Reading(rank.heartbeat, tuple(dumps), False, (), now, from_worker_server=True))
        return ""

    async def _is_stuck(self, rank: Rank, status_request: str) -> bool:
        """Whether the same operation was unfinished at the previous inspection too."""
        cache = self._cache(rank)
        data = await worker_server.request(rank.process, rank.server_fd, status_request)
        status = (await self._on_parser(lambda: self._reader.tabulate([data])))[0]["status"]
        earlier, cache.server_status = cache.server_status, status
        return bool(status == earlier and any(enqueued != completed for enqueued, completed in status.values()))

    async def _parse_latest(self, rank: Rank, gaps: list[str]) -> ParsedReading | None:
        """The entries of the rank's newest reading, if it has one. Adds to `gaps` if they are unreadable."""
        cache = self._cache(rank)
        reading, known = cache.reading, cache.numbering
        if reading is None or not reading.dumps or reading.heartbeat.generation != rank.heartbeat.generation:
            return None
        if cache.parsed(reading) is None:
            try:
                parsed, numbering = await self._on_parser(lambda: self._parse(rank, reading, known))
            except BadDump as error:
                gaps.append(f"its dump is unreadable: {error}")
                return None
            cache.store_parsed(parsed, numbering)
            rank.on_entries(reading, parsed.recording, parsed.groups)
        return cache.parsed(reading)

    def _parse(self, rank: Rank, reading: Reading, known: Numbering) -> tuple[ParsedReading, Numbering]:
        """Runs on the parser's thread."""
        heartbeat = reading.heartbeat
        tables, numbering = self._reader.tabulate_rank(reading.dumps, heartbeat, known)
        # A library such as torchft makes groups that torch's tables do not list. The rank may wait in one.
        unlisted = [
            Group(x.name, x.backend, Members.of([rank.identity.rank]), x.description, x.timeout_s, foreign=True)
            for table in tables
            if (x := newest_if_open(table)) and x.name not in rank.group_names and not x.name.isdecimal()
        ]
        groups = (*heartbeat.groups, *unlisted)
        indexes = {(group.name, group.backend): index for index, group in enumerate(groups)}
        last_old_id = {status.backend: status.id for status in heartbeat.former_lanes}

        def index_of(recorded: RecordedLane) -> int | None:
            is_old = recorded.id <= last_old_id.get(recorded.backend, -1)  # from an earlier init_process_group
            return None if is_old else indexes.get((recorded.name, recorded.backend))

        return ParsedReading(reading, build_recording(tables, groups, index_of), groups), numbering

    async def _on_parser(self, call: Callable[[], T]) -> T:
        """Runs a call of the DumpReader, which starts a Python process from a disk that may hang. Raises BadDump."""
        try:
            return await run_unless_hung(self._parser, call, PARSE_DEADLINE_S)
        except WorkerBusy as error:
            raise BadDump(f"the process that parses dumps is stuck: {error}") from None

    async def _with_kernels_view(self, rank: Rank, evidence: RankEvidence) -> RankEvidence:
        """Adds what the training thread is blocked in, and the file locks that the rank holds."""
        heartbeat, pid = rank.heartbeat, rank.process.pid
        if rank.process.is_held_by_debugger():
            return replace(evidence, blocker=Blocker(BlockerKind.DEBUGGER))
        awaited = {} if rank.is_in_known_wait or not heartbeat.activity else {pid: Awaits.CHILDREN}
        children = list((await self._scanner.children_usage(awaited)).get(pid, ()))
        thread = heartbeat.activity.thread if heartbeat.activity else 0
        blocker, locks = await self._kernel.waits(rank.process, thread, evidence.blocker, children)
        is_elsewhere = evidence.wait and rank.is_in_known_wait
        return replace(evidence, blocker=None if is_elsewhere or evidence.stopped else blocker, held_locks=locks)

    async def _loader_stacks(self, rank: Rank) -> list[Thread]:
        async def read(pid: int) -> Thread | None:
            with contextlib.suppress(Unavailable):
                frames = (await self._stacks.read(pid)).frames
                return Thread(f"DataLoader worker {pid}", frames, blocker=await self._kernel.blocker_of_worker(pid))
            return None

        workers = (await self._scanner.loader_workers(rank.process.pid))[:MAX_WORKER_STACKS]
        return [thread for thread in await asyncio.gather(*map(read, workers)) if thread]

    async def sources(self, rank: Rank, evidence: RankEvidence) -> tuple[Source, ...]:
        """Asks the hook for the user's source files, because the agent may not be able to see them."""
        stacks = [
            evidence.failure.frames if evidence.failure else (),
            *(failure.frames for failure in evidence.earlier_failures),
            evidence.failure.first.frames if evidence.failure and evidence.failure.first else (),
            evidence.stack,
            *{id(entry.frames): entry.frames for entry in reversed(evidence.entries)}.values(),
            *(thread.frames for thread in evidence.threads),
        ]
        files = tuple(dict.fromkeys(frame.file for stack in stacks for frame in stack if is_user_file(frame.file)))
        answer = await rank.ask(InspectRank(source_files=files[:64]), ANSWER_S) if files else None
        return answer.sources if answer else rank.sources


def _without_frames(evidence: RankEvidence) -> RankEvidence:
    return replace(evidence, entries=tuple(x._replace(frames=()) if x.frames else x for x in evidence.entries))


def _log_inspection(rank: Rank, findings: Findings, evidence: RankEvidence) -> None:
    if not log.isEnabledFor(logging.DEBUG):
        return
    if parsed := findings.parsed:
        route = "torch's _WorkerServer" if parsed.reading.from_worker_server else "the hook"
        entries = f"{len(evidence.entries)} entries from {route}"
    else:
        entries = "no entries"
    log.debug(
        "inspected %s: %s; %s; %s; gaps: %s",
        rank,
        findings.access.value,
        "stack from py-spy" if findings.access.is_unresponsive and findings.pyspy_stack else "no py-spy stack used",
        entries if evidence.current else f"{entries}, which may be incomplete",
        printable("; ".join(evidence.gaps), 1000) or "none",
    )


def _is_final(rank: Rank, reading: Reading) -> bool:
    """Whether the rank has recorded nothing since the reading, or ended right after it."""
    return rank.has_exit_report or rank.has_not_moved_since(reading.heartbeat) or _ended_soon_after(rank, reading)


def _ended_soon_after(rank: Rank, reading: Reading) -> bool:
    return rank.exit is not None and rank.ended_at - reading.taken_at < JUST_BEFORE_END_S
