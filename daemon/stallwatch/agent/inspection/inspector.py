"""Closer looks at one rank, by the cheapest route that works."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from stallwatch.agent.inspection import pyspy
from stallwatch.agent.inspection.evidence import assemble
from stallwatch.agent.inspection.pyspy import Unavailable
from stallwatch.agent.ranks.state import Rank, Reading
from stallwatch.diagnosis.activity import in_loader
from stallwatch.model.cluster import CollectEvidence, Dump
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import RankEvidence, Source, Thread
from stallwatch.model.frames import is_user_file
from stallwatch.model.heartbeat import InspectRank, RawDump
from stallwatch.model.ranks import Members
from stallwatch.recorder.decode import BadDump
from stallwatch.recorder.reader import DumpReader
from stallwatch.recorder.recording import RecordedLane, Recording, build_recording, newest_if_open

ANSWER_S = 4.0
OUTSIDE_EVERY_S = 2.0
REREAD_FROZEN_S = 5.0
MAX_WORKER_STACKS = 8
JUST_BEFORE_END_S = 5.0  # a reading this close to a rank's end is kept as its dump
_NOTHING_RECORDED = RawDump("", b'{"version": "2.10", "pg_config": {}}')


class Inspector:
    """Asks the hook where it answers, and py-spy and torch's _WorkerServer where it does not."""

    def __init__(self, host: str, clock: Callable[[], float]) -> None:
        self._host, self._clock = host, clock
        self._reader = DumpReader()
        self._spies = asyncio.Semaphore(4)

    def close(self) -> None:
        self._reader.close()

    async def evidence(self, rank: Rank, look: CollectEvidence) -> tuple[RankEvidence, tuple[Source, ...]]:
        async with rank.busy:
            answered, gaps = await self._refresh(rank, look.detail, look.force)
            recording = await self._recording(rank, gaps)
            evidence = replace(assemble(rank, recording, answered, gaps, look, self._clock()), host=self._host)
            if not look.detail:
                return evidence, ()
            if in_loader(evidence) and rank.exit is None:
                evidence = replace(evidence, threads=(*await self._worker_stacks(rank), *evidence.threads))
            return evidence, await self._sources(rank, evidence)

    async def dump(self, rank: Rank, force: bool) -> Dump:
        async with rank.busy:
            answered, gaps = await self._refresh(rank, frames=True, force=force)
            reading, beat = rank.reading, rank.beat
            if rank.preserved and reading and reading.gaps and _ended_soon_after(rank, rank.preserved):
                reading = rank.preserved  # a later look was not allowed to read it
            if reading and reading.dumps and (_is_final(rank, reading) or not (gaps or rank.exit)):
                dumps, beat = reading.dumps, reading.heartbeat
            elif rank.exit:
                return Dump(rank.identity.rank, problem="the process ended before it could be read")
            elif beat.groups or not answered:
                return Dump(rank.identity.rank, problem="; ".join(gaps) or "it did not answer in time")
            else:
                dumps = (_NOTHING_RECORDED,)  # it has no group yet
        try:
            return Dump(rank.identity.rank, await asyncio.to_thread(self._reader.export, dumps, beat, rank.numbering))
        except BadDump as error:
            return Dump(rank.identity.rank, problem=f"its dump is unreadable: {error}")

    async def preserve(self, rank: Rank) -> None:
        """Takes the dumps of a rank whose job has crashed, before the launcher ends it."""
        if answer := await rank.ask(InspectRank(entries=True, frames=True, force=True), ANSWER_S):
            rank.preserved = Reading(answer.heartbeat, answer.dumps, True, answer.gaps, self._clock())

    async def spy(self, rank: Rank) -> str:
        """Updates the rank's stack as seen from outside. Returns why not, if it cannot."""
        if self._clock() - rank.outside_at < OUTSIDE_EVERY_S and rank.outside:
            return ""
        rank.outside_at = self._clock()
        try:
            async with self._spies:
                if rank.process.is_alive():
                    rank.outside = await pyspy.read_stack(rank.process.pid)
        except (Unavailable, OSError) as error:
            return f"no stack from outside: {error}"
        return ""

    async def _refresh(self, rank: Rank, frames: bool, force: bool) -> tuple[bool, list[str]]:
        """Brings the rank's inspection and reading up to date. Returns whether its hook answered, and the gaps."""

        def is_good() -> bool:
            reading = rank.reading
            return bool(
                reading
                and reading.dumps
                and not reading.gaps
                and rank.is_current(reading.heartbeat)
                and reading.has_frames >= frames
            )

        request = InspectRank(entries=True, frames=frames, force=force)
        reuse = is_good()
        answer = await rank.ask(InspectRank() if reuse else request, ANSWER_S)
        if answer and reuse and not is_good():
            answer = await rank.ask(request, ANSWER_S)
        if answer or rank.exit:
            return answer is not None, list(rank.reading.gaps if rank.reading else ())
        gaps = [await self.spy(rank), "" if rank.has_exit_report else await self._read_frozen(rank, force)]
        return False, [gap for gap in gaps if gap]

    async def _read_frozen(self, rank: Rank, force: bool) -> str:
        reading, now = rank.reading, self._clock()
        if (
            reading
            and reading.is_frozen
            and rank.is_current(reading.heartbeat)
            and now - reading.taken_at < REREAD_FROZEN_S
        ):
            return ""
        if rank.process.is_stopped():
            return "the process is stopped"
        if rank.driver_hung:
            return "its GPU's driver does not answer"
        dumps = []
        try:
            for backend, traits in {group.backend: group.traits for group in rank.beat.groups}.items():
                handler = traits.entries_request
                if not handler or any(counter.untracked for counter in rank.beat.counters):
                    return f"its interpreter does not answer, and {backend} cannot be read without it"
                if not (traits.safe_to_read_moving or force or await self._is_at_rest(rank, traits.status_request)):
                    return f"its interpreter does not answer, and reading {backend} now could harm the job"
                dumps.append(RawDump(backend, await pyspy.ask_worker_server(rank.process, rank.server_fd, handler)))
        except (Unavailable, BadDump) as error:
            return str(error)
        rank.reading = Reading(rank.beat, tuple(dumps), False, (), now, is_frozen=True)
        return ""

    async def _is_at_rest(self, rank: Rank, status_request: str) -> bool:
        """Whether the same operation was outstanding at the last look too."""
        data = await pyspy.ask_worker_server(rank.process, rank.server_fd, status_request)
        status = (await asyncio.to_thread(self._reader.tabulate, [data]))[0]["status"]
        earlier, rank.frozen_status = rank.frozen_status, status
        return bool(status == earlier and any(enqueued != completed for enqueued, completed in status.values()))

    async def _recording(self, rank: Rank, gaps: list[str]) -> Recording | None:
        reading = rank.reading
        if reading is None or not reading.dumps or reading.heartbeat.generation != rank.beat.generation:
            return None
        if reading.recording is None:
            try:
                rank.learn(reading, await asyncio.to_thread(self._parse, rank, reading))
            except BadDump as error:
                gaps.append(f"its dump is unreadable: {error}")
        return reading.recording

    def _parse(self, rank: Rank, reading: Reading) -> Recording:
        beat = reading.heartbeat
        tables, rank.numbering = self._reader.tabulate_rank(reading.dumps, beat, rank.numbering)
        # A library such as torchft makes groups that torch's tables do not list. They matter while one is waited in.
        unlisted = [
            Group(lane.name, lane.backend, Members.of([rank.identity.rank]), lane.description, lane.timeout_s, True)
            for table in tables
            if (lane := newest_if_open(table)) and lane.name not in rank.group_names and not lane.name.isdecimal()
        ]
        reading.groups = (*beat.groups, *unlisted)
        indexes = {(group.name, group.backend): index for index, group in enumerate(reading.groups)}
        former = {lane.backend: lane.id for lane in beat.former_lanes}

        def index_of(lane: RecordedLane) -> int | None:
            return indexes.get((lane.name, lane.backend)) if lane.id > former.get(lane.backend, -1) else None

        return build_recording(tables, reading.groups, index_of)

    async def _worker_stacks(self, rank: Rank) -> list[Thread]:
        async def read(pid: int) -> Thread | None:
            with contextlib.suppress(Unavailable, OSError):
                async with self._spies:
                    return Thread(f"DataLoader worker {pid}", (await pyspy.read_stack(pid)).frames)
            return None

        workers = rank.process.descendants(loaders_only=True)[:MAX_WORKER_STACKS]
        return [thread for thread in await asyncio.gather(*map(read, workers)) if thread]

    async def _sources(self, rank: Rank, evidence: RankEvidence) -> tuple[Source, ...]:
        stacks = [
            evidence.failure.frames if evidence.failure else (),
            evidence.stack,
            *{id(entry.frames): entry.frames for entry in reversed(evidence.entries)}.values(),
            *(thread.frames for thread in evidence.threads),
        ]
        files = tuple(dict.fromkeys(frame.file for stack in stacks for frame in stack if is_user_file(frame.file)))
        known = rank.inspection.sources if rank.inspection else ()
        answer = await rank.ask(InspectRank(source_files=files[:64]), ANSWER_S) if files else None
        return answer.sources if answer else known


def _is_final(rank: Rank, reading: Reading) -> bool:
    """Whether the rank has recorded nothing since, or ended right after it."""
    return rank.has_exit_report or rank.is_current(reading.heartbeat) or _ended_soon_after(rank, reading)


def _ended_soon_after(rank: Rank, reading: Reading) -> bool:
    return rank.exit is not None and rank.ended_at - reading.taken_at < JUST_BEFORE_END_S
