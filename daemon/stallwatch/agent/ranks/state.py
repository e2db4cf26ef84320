"""What the agent remembers of one rank between its heartbeats."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace

from stallwatch.agent.extension import RankInfo
from stallwatch.agent.inspection.pyspy import OutsideStack
from stallwatch.agent.ranks.error_log import ErrorLog
from stallwatch.agent.ranks.outstanding import Outstanding
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.ranks.wait_share import WaitShareMeter
from stallwatch.agent.ranks.work import WorkMeter
from stallwatch.model.cluster import STILL_AFTER_S, RankIdentity, RankStatus
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import Exit, Failure
from stallwatch.model.frames import Frame
from stallwatch.model.heartbeat import HEARTBEAT_S, Heartbeat, Inspection, InspectRank, RawDump, ToHook
from stallwatch.model.ranks import Members
from stallwatch.model.vocabulary import ENDING_SIGNALS, BackendError, WaitKind
from stallwatch.recorder.numbering import Numbering
from stallwatch.recorder.recording import Recording
from stallwatch.wire.codec import BadMessage

SILENT_AFTER_S = 2.5
MAX_GROUPS = 4096
_STALLED_BEFORE_DUMP_S = 1.0
_MISSED_POLLS = 2.5


@dataclass
class Reading:
    """A rank's dumps, which stay good for as long as its counters stay as they were."""

    heartbeat: Heartbeat
    dumps: tuple[RawDump, ...]
    has_frames: bool
    gaps: tuple[str, ...]
    taken_at: float
    reading_s: float = 0.0
    is_frozen: bool = False  # taken through torch's _WorkerServer
    recording: Recording | None = None
    groups: tuple[Group, ...] = ()  # those that the recording refers to: the heartbeat's, and any unknown to torch


def _motion(beat: Heartbeat) -> object:
    return beat.generation, beat.groups_created, [(x.issued, x.transfers) for x in beat.counters], beat.lanes


class Rank:
    """One process that is one rank of a job."""

    def __init__(self, process: Process, identity: RankIdentity, clock: Callable[[], float]) -> None:
        self.process, self.identity, self._clock = process, identity, clock
        self.server_fd = -1
        self.beat = Heartbeat()
        self.reading: Reading | None = None
        self.preserved: Reading | None = None  # taken when a peer crashed
        self.inspection: Inspection | None = None
        self.inspected_at = 0.0
        self.has_exit_report = False
        self.outside: OutsideStack | None = None
        self.outside_at = -1e9
        self.frozen_status: object = None
        self.last_place: Frame | None = None
        self.exit: Exit | None = None
        self.ended_at = 0.0
        self.error_log: ErrorLog | None = None
        self.logged_failure: Failure | None = None
        self.stopped = False
        self.withdrawn = False
        self.send: Callable[[ToHook], None] | None = None  # set while its hook is attached
        self.busy = asyncio.Lock()  # one closer look at a time
        self.pace = WaitShareMeter()
        self.numbering = Numbering({}, {})
        self.group_names: set[str] = set()  # of all the groups that it has had, up to a limit
        self.errors: dict[Group, BackendError] = {}
        self._work = WorkMeter(process)
        self._heard_at = self._moved_at = self._worked_at = clock()
        self._outstanding = Outstanding()
        self._idle_at: object = None  # the counters at which its entries last showed nothing open
        self._dump_asked_at: float | None = None
        self._watchdog: tuple[int | None, float] = None, 0.0  # a count of its wakeups, and since when
        self._mixed: set[Group] = set()
        self._questions: dict[int, asyncio.Future[Inspection]] = {}
        self._last_question = 0

    @property
    def info(self) -> RankInfo:
        own = self.identity
        return RankInfo(self.process.key, own.job, own.job_id, own.rank, own.world_size, self.beat.gpu)

    @property
    def is_silent(self) -> bool:
        return self.exit is None and self._clock() - self._heard_at > SILENT_AFTER_S

    @property
    def still_s(self) -> float:
        """As far as is known: a rank whose next heartbeat is not yet due may be moving."""
        return (self._clock() if self.is_silent or self.exit else self._heard_at) - self._moved_at

    @property
    def idle_s(self) -> float:
        """Only time that has been measured counts, so a starved agent does not take a busy rank for an idle one."""
        measured_at = self._work.measured_at
        return 0.0 if measured_at is None else max(0.0, min(self.still_s, measured_at - self._worked_at))

    @property
    def told_to_end(self) -> bool:
        return self.beat.told_to_end or bool(
            self.beat.phase.is_active and self.exit and self.exit.signal in ENDING_SIGNALS
        )

    @property
    def guess_is_refuted(self) -> bool:
        """Its wait was guessed from its line, but it has nothing to wait for: no open entry, no unrecorded transfer."""
        beat = self.beat
        return (
            beat.wait is not None
            and beat.wait.kind is WaitKind.WORK
            and self._idle_at == _motion(beat)
            and not any(
                counter.untracked or (group.on_host and (counter.mixed or group in self._mixed))
                for group, counter in zip(beat.groups, beat.counters, strict=True)
            )
        )

    @property
    def driver_hung(self) -> bool:
        """Its hook fell silent in a dump that calls the driver."""
        if not self.is_silent or not any(group.traits.dump_calls_driver for group in self.beat.groups):
            return False
        if self.outside:
            return self.outside.hook_is_dumping
        # Without a view from outside: it sent heartbeats while its work stood, right up to our request.
        asked_at, waits = self._dump_asked_at, self._outstanding.waits(self.beat.groups, self._heard_at)
        was_stalled = any(waited_s >= _STALLED_BEFORE_DUMP_S for waited_s, _ in waits)
        return was_stalled and asked_at is not None and asked_at - self._heard_at < 2 * HEARTBEAT_S

    def check_watchdog(self) -> bool:
        """Whether it has stopped, as it does inside a hung driver. Other threads can hide that, but cannot fake it."""
        periods = (x.traits.watchdog_period_s for x in self.beat.groups if self.has_outstanding(x.backend))
        period_s, now = max(periods, default=0.0), self._clock()
        wakeups = self.process.unnamed_wakeups() if period_s and not (self.errors or self.beat.wait) else None
        if wakeups != self._watchdog[0]:
            self._watchdog = wakeups, now
        return bool(wakeups) and now - self._watchdog[1] >= _MISSED_POLLS * period_s

    def is_current(self, beat: Heartbeat) -> bool:
        return _motion(beat) == _motion(self.beat)

    def has_outstanding(self, backend: str) -> bool:
        return any(lane.outstanding for lane in self.beat.lanes if lane.backend == backend)

    def on_heartbeat(self, beat: Heartbeat, periodic: bool = True) -> Heartbeat:
        if not beat.groups_changed:
            # As dataclasses.replace, which would be a tenth of a heartbeat's cost. Nobody else holds this one yet.
            object.__setattr__(beat, "groups", self.beat.groups)
        elif len(beat.groups) > MAX_GROUPS:
            raise BadMessage(f"more than {MAX_GROUPS} groups")
        else:
            beat = replace(beat, groups=tuple(map(self._within_world, beat.groups)))
            if len(self.group_names) < MAX_GROUPS:
                self.group_names.update(group.name for group in beat.groups)
        if beat.wait and beat.wait.group and (group := self._within_world(beat.wait.group)) is not beat.wait.group:
            beat = replace(beat, wait=replace(beat.wait, group=group, transfers=()))
        if len(beat.counters) != len(beat.groups) or len(beat.lanes) > 4 * MAX_GROUPS:
            raise BadMessage("the counters do not match the groups")
        now = self._heard_at = self._clock()
        if not self.is_current(beat):
            self._moved_at = now
            self._work.reset()
            self.outside = None
        if beat.paused or beat.blind:
            self._worked_at = now
        self._outstanding.on_heartbeat(beat, now)
        if beat.generation != self.beat.generation:
            self.errors, self.numbering = {}, self.numbering._replace(counts={})
        if any(counter.error for counter in beat.counters):
            errors = zip(beat.groups, (counter.error for counter in beat.counters), strict=True)
            self.errors = {group: self.errors.get(group, error) for group, error in errors if error}
        if self.stopped:
            self._worked_at = now
        self.last_place = beat.place or self.last_place
        self.beat, self.stopped = beat, False
        if periodic:
            self.pace.observe(beat)
        return beat

    def _within_world(self, group: Group) -> Group:
        """An older hook takes a group that reaches outside the job for one of the job's own."""
        if all(max(run[0], run[-1]) < self.identity.world_size for run in group.members.runs):
            return group
        return replace(group, members=Members.of([self.identity.rank]), foreign=True)

    def on_inspection(self, inspection: Inspection) -> None:
        beat = self.on_heartbeat(inspection.heartbeat, periodic=False)
        self.inspection = inspection = replace(inspection, heartbeat=beat)
        self.inspected_at, self._dump_asked_at = self._clock(), None
        self.has_exit_report = self.has_exit_report or not inspection.id
        if inspection.dumps or inspection.gaps:
            self.reading = Reading(
                beat, inspection.dumps, inspection.has_frames, inspection.gaps, self._clock(), inspection.reading_s
            )
        question = self._questions.get(inspection.id)
        if question and not question.done():
            question.set_result(inspection)

    def learn(self, reading: Reading, recording: Recording) -> None:
        """Entries tell what the status cannot: a lane's group, and whether its work has really finished."""
        reading.recording, beat = recording, reading.heartbeat
        self._mixed.update(reading.groups[index] for lane, index in recording.lanes.items() if lane.mixed)
        read = {dump.backend for dump in reading.dumps}
        untracked = {group.backend for group, x in zip(beat.groups, beat.counters, strict=True) if x.untracked}
        lanes = [lane for lane in beat.lanes if lane.backend in read - untracked]
        self._outstanding.on_entries(lanes, reading.groups, recording, self._moved_at)
        self._outstanding.on_heartbeat(self.beat, self._heard_at)
        is_all_read = all(
            group.backend in read or not (group.on_host or counter.unsure)
            for group, counter in zip(beat.groups, beat.counters, strict=True)
        )
        if is_all_read and all(x.done or reading.groups[x.group].backend in untracked for x in recording.entries):
            self._idle_at = _motion(beat)

    async def ask(self, request: InspectRank, deadline_s: float) -> Inspection | None:
        if self.send is None or self.exit or self.is_silent:
            return None
        number = self._last_question = self._last_question + 1
        question = self._questions[number] = asyncio.get_running_loop().create_future()
        if request.entries and self._dump_asked_at is None:
            self._dump_asked_at = self._clock()
        self.send(ToHook(inspect=replace(request, id=number)))
        try:
            await asyncio.wait([question], timeout=deadline_s)
        finally:
            del self._questions[number]
        return question.result() if question.done() and not question.cancelled() else None

    def on_detach(self) -> None:
        self.send = None
        for question in self._questions.values():
            question.cancel()

    def on_exit(self, end: Exit, ended_at: float) -> None:
        self.exit, self.ended_at, self.stopped, self.error_log = end, ended_at, False, None

    async def open_error_log(self) -> None:
        """While the process lives: afterwards nothing leads to the file."""
        found = await asyncio.to_thread(ErrorLog, self.process.descriptor_path(2))
        self.error_log = found if self.exit is None else None

    def look_for_work(self) -> None:
        now = self._clock()
        was_stopped, self.stopped = self.stopped, self.is_silent and self.process.is_stopped()
        outside = self.outside.frames if self.outside and self.is_silent else None
        if self._work.has_worked(now, self.beat, outside) or (was_stopped and not self.stopped):
            self._worked_at = now

    def status(self, slowdown: str = "") -> RankStatus:
        beat, still_s = self.beat, self.still_s
        waited_s, timeout_s = self._longest_wait(still_s)
        has_crashed = self.exit and (beat.phase.is_active or self.exit.code > 0)
        return RankStatus(
            process=self.process.key,
            identity=replace(self.identity, age_s=self.process.age_s),
            groups_changed=True,
            groups=beat.groups,
            counters=tuple(
                replace(x, mixed=True) if group in self._mixed else x
                for group, x in zip(beat.groups, beat.counters, strict=True)
            ),
            phase=beat.phase,
            generation=beat.generation,
            progress=(
                beat.generation
                + beat.groups_created
                + sum(x.issued + x.transfers for x in beat.counters)
                + sum(x.enqueued for x in beat.lanes)
            )
            % (1 << 63),
            still_s=still_s,
            idle_s=self.idle_s,
            waiting=self.exit is None and self._may_be_waiting(),
            waited_s=waited_s,
            timeout_s=timeout_s,
            silent=self.is_silent,
            stopped=self.stopped,
            paused=beat.paused,
            told_to_end=self.told_to_end,
            failed=not self.told_to_end and bool(beat.failure or has_crashed),
            ended=self.exit is not None,
            ended_s=self._clock() - self.ended_at if self.exit else 0.0,
            withdrawn=self.withdrawn,
            pace=self.pace.pace(slowdown),
            loader=beat.loader,
        )

    def state(self) -> object:
        """A change in this is reported at once."""
        beat = self.beat
        is_held_up = self.still_s >= STILL_AFTER_S and self._may_be_waiting()
        return (
            is_held_up,
            beat.phase,
            beat.generation,
            beat.failure is None,
            beat.told_to_end,
            self.exit is None,
            self.stopped,
            self.withdrawn,
        )

    def _may_be_waiting(self) -> bool:
        """Where the status cannot tell, it counts as waiting, so that the coordinator has its entries read."""
        beat = self.beat
        if beat.blind:
            return False
        if (beat.wait and not self.guess_is_refuted) or self._outstanding.has_any(self._clock(), beat.at_device_sync):
            return True
        is_unread = self.still_s >= STILL_AFTER_S and beat.phase.is_active and self._idle_at != _motion(beat)
        return any(
            counter.connecting
            or (counter.untracked and beat.at_device_sync)
            or (counter.unsure and is_unread and (beat.at_device_sync or self.still_s >= group.traits.completion_lag_s))
            for group, counter in zip(beat.groups, beat.counters, strict=True)
        )

    def _longest_wait(self, still_s: float) -> tuple[float, float]:
        """Time waited and timeout, of the wait that is closest to its timeout."""
        beat, now = self.beat, self._clock()
        if self.exit or beat.blind:
            return 0.0, 0.0
        waits = list(self._outstanding.waits(beat.groups, now))
        if beat.wait and not self.guess_is_refuted and (beat.wait.timeout_s or not waits):
            is_vague = beat.wait.kind is WaitKind.WORK and not beat.wait.timeout_s
            longest = max((group.timeout_s for group in beat.groups), default=0.0)
            waits.append((still_s, longest if is_vague else beat.wait.timeout_s))
        waits += [
            (still_s, group.timeout_s) for group, x in zip(beat.groups, beat.counters, strict=True) if x.connecting
        ]
        return max(waits, key=lambda wait: wait[0] / wait[1] if wait[1] > 0 else 0.0, default=(0.0, 0.0))
