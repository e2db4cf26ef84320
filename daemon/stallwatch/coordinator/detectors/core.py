"""Runs the detectors of one job, takes the measurements that they ask for, and turns what they find into warnings."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any

from stallwatch.coordinator.detectors.measuring import Measurer
from stallwatch.coordinator.detectors.stragglers import MAX_GROUPS, MAX_SUSPECTS, StragglerFinder, spread
from stallwatch.coordinator.detectors.uneven_loaders import UnevenLoaderFinder
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.replicas.detector import Divergence, ReplicaDetector
from stallwatch.coordinator.replicas.order import find_swaps
from stallwatch.coordinator.speed.detector import SpeedDetector
from stallwatch.coordinator.speed.history import History, Run
from stallwatch.coordinator.speed.rate import pattern_length
from stallwatch.model.cluster import RankStatus
from stallwatch.model.folding import LARGE_JOB
from stallwatch.model.incident import JobWarning
from stallwatch.model.vocabulary import WarningKind
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.runtime.worker import Worker

log = logging.getLogger(__name__)

TASK_NAME = "detectors"
CHECK_EVERY_S = 2.0
RANKS_CHECKED_PER_S, LONGEST_CHECK_GAP_S = 250, 60.0  # a larger job is checked less often, in proportion
RANKS_PER_TURN, TURN_S, INSPECTION_POLL_S = 1024, 0.005, 1.0
SMALL_JOB = 64  # ranks
# Reading entries with their frames holds each rank's GIL, so the gap doubles, and is longer where reading is slow.
FIRST_READ_S, MIN_READ_GAP_S, MAX_READ_GAP_S, MAX_READING_SHARE = 6.0, 22.0, 1800.0, 0.0001
MAX_READ_RANKS, MAX_PROFILED_RANKS = 128, 4096
SAVE_EVERY_S, LAST_SAVE_S = 600.0, 1.0


@dataclass(frozen=True)
class DetectorServices:
    """What the detectors of all jobs share."""

    clock: Callable[[], float]
    warn: Callable[[JobWarning], None]
    supervisor: Supervisor
    history: History
    disk: Worker  # for the history


class Detectors:
    """The detectors of one job. `reads_entries` is false where the entries of a moving job are not to be read."""

    def __init__(self, job: JobAttempt, services: DetectorServices, reads_entries: bool = True) -> None:
        self.stragglers, self.speed, self.replicas = StragglerFinder(), SpeedDetector(), ReplicaDetector()
        self.measurer = Measurer(job, services.clock)
        self._loaders = UnevenLoaderFinder()
        self._job, self._services, self._clock = job, services, services.clock
        self._started_at = datetime.now(timezone.utc)
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._checked_at = 0.0
        self._read_at: float | None = None if reads_entries else math.inf
        self._reads = 0
        self._save_at: float | None = None

    @property
    def straggler_costs(self) -> Mapping[int, float]:
        return {**self.stragglers.current, **self.speed.suspects.costs}

    def check(self, now: float) -> None:
        if now - self._checked_at >= self._check_every_s:
            self._checked_at = now
            if self._job.world_size > LARGE_JOB:
                self._start(self._check_in_turns)
            else:
                list(self._checks(now, self._statuses()))
        elif self._job.world_size <= SMALL_JOB:
            # A short epoch can be over within two seconds, so a small job's loaders are compared at every report.
            self._warn(WarningKind.UNEVEN_DATA, self._loaders.observe(self._statuses()))

    @property
    def _check_every_s(self) -> float:
        return min(max(CHECK_EVERY_S, self._job.world_size / RANKS_CHECKED_PER_S), LONGEST_CHECK_GAP_S)

    def _statuses(self) -> dict[int, RankStatus]:
        return {rank: process.status for rank, process in self._job.ranks.items()}

    async def _statuses_in_turns(self, ranks: Iterable[int]) -> dict[int, RankStatus]:
        statuses = {}
        for count, rank in enumerate(list(ranks), 1):
            if process := self._job.ranks.get(rank):
                statuses[rank] = process.status
            if count % RANKS_PER_TURN == 0:
                await self._give_way()
        return statuses

    async def _check_in_turns(self) -> None:
        """Checking a large job takes seconds, in which reports must be read, and a hang must not be kept waiting."""
        statuses = await self._statuses_in_turns(self._job.ranks)
        for _ in self._checks(self._clock(), statuses):
            await self._give_way()

    async def _give_way(self) -> None:
        await asyncio.sleep(TURN_S)
        while self._job.inspections:
            await asyncio.sleep(INSPECTION_POLL_S)

    def _checks(self, now: float, statuses: Mapping[int, RankStatus]) -> Iterator[None]:
        """Yields between two detectors."""
        self._warn(WarningKind.UNEVEN_DATA, self._loaders.observe(statuses))
        live = _live(statuses)
        yield
        self._warn(WarningKind.STRAGGLER, self.stragglers.observe(now, live))
        yield
        self._warn(WarningKind.SLOW, ((-1, message) for message in self.speed.observe(now, live)))
        yield
        self._warn_diverged(self.replicas.observe(now, live, self.speed.rate.step_s()))
        if not self.speed.rate.each_s():
            return
        self._start(self._profile)
        if self.replicas.wanted_trace:
            self._start(self._trace)
        self._read_at = now + FIRST_READ_S if self._read_at is None else self._read_at
        if now >= self._read_at and (self.replicas.is_on or not self.speed.rate.has_optimizer):
            self._start(self._read_calls)
        if self._save_at is None or now >= self._save_at:
            self._start(self._load_history if self._save_at is None else self._save_history)
            self._save_at = now + SAVE_EVERY_S

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def finish(self) -> None:
        """For when the job has ended."""
        self.stop()
        await self._save_history()

    def _start(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Starts the work, unless it is still running."""

        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self._services.supervisor.note_failure(TASK_NAME, error)

        if work not in self._tasks or self._tasks[work].done():
            self._tasks[work] = asyncio.create_task(run())

    async def _profile(self) -> None:
        # `check` is not called while the job has an incident, and profiles stop with it.
        while self._clock() - self._checked_at < 3 * self._check_every_s and (
            seconds := self.speed.wanted_s(self._clock())
        ):
            before = _live(await self._statuses_in_turns(chosen := self._ranks_to_profile()))
            ranks = await self.measurer.profile(seconds, chosen)
            after, now = _live(await self._statuses_in_turns(chosen)), self._clock()
            moved = sum(x.progress != before[rank].progress for rank, x in after.items() if rank in before)
            for each in self.speed.add_profile(now, ranks, after, has_moved=2 * moved > len(after)):
                if self.stragglers.should_warn(now, each.rank, each.cost):
                    self._warn(WarningKind.STRAGGLER, [(each.rank, each.message)])
            if not ranks:
                return

    def _ranks_to_profile(self) -> Collection[int]:
        """Of a very large job: its first ranks, and its suspects with some peers in each of their groups."""
        known = self._job.ranks
        if len(known) <= MAX_PROFILED_RANKS:
            return known
        suspects = [x for x in (*self.speed.suspects.ranks[:MAX_SUSPECTS], *self.stragglers.suspects) if x in known]
        groups = (group for rank in suspects for group in known[rank].basics.groups[:MAX_GROUPS])
        peers = (peer for members in {group.members for group in groups} for peer in spread(members))
        return {*range(LARGE_JOB), self.speed.rate.rank, *suspects, *peers}

    async def _trace(self) -> None:
        if wanted := self.replicas.wanted_trace:
            found = wanted.difference
            traces = await self.measurer.trace(wanted.ranks, found.optimizer, found.piece, wanted.seconds)
            self._warn_diverged(self.replicas.add_traces(self._clock(), traces))

    async def _read_calls(self) -> None:
        """Of a large job, it reads the rank that gives the step time, and a different share of the rest each time."""
        rate, live = self.speed.rate, sorted(rank for rank, x in self._job.ranks.items() if not x.basics.ended)
        shares = math.ceil(len(live) / MAX_READ_RANKS) or 1
        chosen = {rate.rank, *(live[self._reads % shares :: shares] if self.replicas.is_on else ())}
        gap_s = min(MAX_READ_GAP_S, MIN_READ_GAP_S * 2 ** min(self._reads, 16))
        self._reads, self._read_at = self._reads + 1, self._clock() + gap_s
        ranks, sources, reading_s = await self.measurer.calls(chosen)
        if self._reads > 1:
            self._read_at = self._clock() + max(gap_s, min(MAX_READ_GAP_S, reading_s / MAX_READING_SHARE))
        if not rate.has_optimizer and rate.rank in ranks and (own := self._job.ranks.get(rate.rank)):
            # Gloo counts sends and receives, and has no entries for them.
            is_complete = not any(counter.mixed and counter.transfers for counter in own.status.counters)
            calls = [(each.group, each.call.operation, each.frames) for each in ranks[rate.rank].entries]
            rate.pattern = (pattern_length(calls) or rate.pattern) if is_complete else 0
        swaps = await asyncio.to_thread(find_swaps, ranks, sources)
        self._warn_diverged(self.replicas.add_calls(self._clock(), ranks, swaps, rate.step_s()))

    async def _load_history(self) -> None:
        with contextlib.suppress(OSError):
            read = partial(self._services.history.read, self._job.name, self._owner)
            self.speed.earlier_runs = await self._services.disk.run(read, SAVE_EVERY_S)

    async def _save_history(self) -> None:
        speed = self.speed
        if step_s := speed.past.typical_s * speed.rate.per_step:
            run = Run(started_at=self._started_at, world_size=speed.world_size, step_s=step_s, setup=speed.rate.setup)
            try:
                write = partial(self._services.history.write, self._job.name, self._owner, run)
                await self._services.disk.run(write, LAST_SAVE_S)
            except OSError as error:
                log.debug("the job's step time was not saved: %s", error)

    @property
    def _owner(self) -> str:
        return f"{self._job.namespace} {self._job.owner_uid}"

    def _warn_diverged(self, found: Iterable[Divergence]) -> None:
        self._warn(WarningKind.DIVERGED, ((rank, each.message) for each in found for rank in each.ranks or (-1,)))

    def _warn(self, kind: WarningKind, found: Iterable[tuple[int, str]]) -> None:
        job = self._job
        for rank, message in found:
            self._services.warn(JobWarning(kind, message, job.name, job.id, rank, job.owner_uid))


def _live(statuses: Mapping[int, RankStatus]) -> dict[int, RankStatus]:
    return {rank: status for rank, status in statuses.items() if not status.ended}
