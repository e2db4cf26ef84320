"""The Rank class: what the agent knows about one rank from its heartbeats, and the status that it reports."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace

from stallwatch.agent.extension import RankInfo
from stallwatch.agent.kernel.remains import MemoryEvents
from stallwatch.agent.kernel.traffic import TrafficSample
from stallwatch.agent.ranks.measurements import RankMeasurements
from stallwatch.agent.ranks.origin import Launcher
from stallwatch.agent.ranks.outstanding import OutstandingWork
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.ranks.reading import Reading, progress_in
from stallwatch.agent.ranks.wait_share import WaitShareMeter
from stallwatch.agent.ranks.work import WorkMeter
from stallwatch.model.cluster import STILL_AFTER_S, RankIdentity, RankStatus
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import MAX_SOURCES, Exit, Failure, Source
from stallwatch.model.folding import reports_waits_at_once
from stallwatch.model.frames import Frame, Stack, user_frame
from stallwatch.model.heartbeat import HEARTBEAT_S, LONGEST_GAP_S, Heartbeat, Inspection, InspectRank, ToHook
from stallwatch.model.last_call import LastCall
from stallwatch.model.ranks import Members
from stallwatch.model.thread_usage import ThreadUsage
from stallwatch.model.vocabulary import ENDING_SIGNALS, BackendError, WaitKind
from stallwatch.recorder.recording import Recording
from stallwatch.wire.codec import BadMessage

SILENT_AFTER_S = 2.5  # if the hook sends two heartbeats a second
MAX_GROUPS = 4096
_STALLED_BEFORE_DUMP_S = 1.0
_JUST_WORKED_S = 5.0
_MISSED_POLLS = 2.5  # a watchdog thread that misses this many of its polls has stopped


class Rank:
    """One process that is one rank of a job. It takes the hook's messages and works out the rank's status."""

    def __init__(self, process: Process, identity: RankIdentity, clock: Callable[[], float]) -> None:
        self.process, self.identity, self._clock = process, identity, clock
        self.send: Callable[[ToHook], None] | None = None  # set while its hook is connected
        self.server_fd = -1  # the rank's descriptor that leads to torch's _WorkerServer
        self.launcher: Launcher | None = None
        self.withdrawn = False  # the process turned out to be a wrapper around the real rank
        # The latest of each kind that the hook has sent.
        self.heartbeat = Heartbeat()
        self.inspection: Inspection | None = None
        self.reading: Reading | None = None
        self.last_place: Frame | None = None
        self.inspected_at = 0.0
        self.exit_report: Inspection | None = None
        self.sources: tuple[Source, ...] = ()  # from all its answers, because it cannot be asked once it has ended
        # What the agent has seen from outside.
        self.stopped = False  # by SIGSTOP or a debugger
        self._pyspy_place: Frame | None = None  # while its hook is silent
        self.exit: Exit | None = None
        self.ended_at = 0.0
        self.logged_failure: Failure | None = None  # found in its standard error
        self.last_call: LastCall | None = None  # set if it died in an abort by gloo
        self.memory: MemoryEvents | None = None
        self.traffic: TrafficSample | None = None  # for the next check for work
        # What follows from the heartbeats so far.
        self.times_moved = 0  # heartbeats that showed progress
        self.group_names: set[str] = set()  # of all the groups that it has had, up to a limit
        self.errors: dict[Group, BackendError] = {}  # the first error of each group
        self.measurements = RankMeasurements()
        self._wait_share = WaitShareMeter()
        self.work = WorkMeter(process)
        self._heard_at = self._moved_at = self._worked_at = clock()
        self._moved_after = self._moved_at  # the hook may say that its last move was earlier, but not before this
        self._outstanding = OutstandingWork()
        self._all_finished_at: object = None  # its progress when its entries last showed no unfinished work
        self._dump_asked_at: float | None = None  # of the oldest unanswered request for entries
        self._watchdog_wakeups: tuple[int | None, float] = None, 0.0  # the count, and when it last changed
        self._mixed_groups: set[Group] = set()  # whose counters, as the entries show, count send and recv too
        self._requests: dict[int, asyncio.Future[Inspection]] = {}
        self._last_request_id = 0

    def __str__(self) -> str:
        return f"rank {self.identity.rank} of job {self.identity.job}"

    @property
    def info(self) -> RankInfo:
        own, gpu = self.identity, self.heartbeat.gpu
        return RankInfo(self.process.key, own.job, own.job_id, own.rank, own.world_size, gpu, own.owner_uid)

    @property
    def has_exit_report(self) -> bool:
        return self.exit_report is not None

    @property
    def is_silent(self) -> bool:
        """Whether its process runs, but its hook has stopped sending heartbeats."""
        return self.exit is None and self._clock() - self._heard_at > SILENT_AFTER_S + self._longer_gap_s

    @property
    def _longer_gap_s(self) -> float:
        """How much later than usual the hook has said that its next heartbeat comes."""
        heartbeat = self.heartbeat
        return 0.0 if heartbeat.still_s else min(max(heartbeat.next_in_s - HEARTBEAT_S, 0.0), 2 * LONGEST_GAP_S)

    @property
    def _known_until(self) -> float:
        """Between rare heartbeats the rank moves on, so work that was unfinished in the last one does not age."""
        return self._heard_at if self._longer_gap_s and not self.is_silent else self._clock()

    @property
    def still_s(self) -> float:
        """How long it is known to have made no progress. The time since a recent heartbeat does not count yet."""
        return (self._clock() if self.is_silent or self.exit else self._heard_at) - self._moved_at

    @property
    def idle_s(self) -> float:
        """How long it has shown no sign of work.

        Only measured time counts, so that an agent that gets no CPU does not take a busy rank for an idle one.
        """
        measured_at = self.work.measured_at
        return 0.0 if measured_at is None else max(0.0, min(self.still_s, measured_at - self._worked_at))

    @property
    def told_to_end(self) -> bool:
        return self.heartbeat.told_to_end or bool(
            self.heartbeat.phase.is_active and self.exit and self.exit.signal in ENDING_SIGNALS
        )

    @property
    def guessed_wait_is_wrong(self) -> bool:
        """Whether the hook guessed a wait from the source line, but the rank has no unfinished work to wait for."""
        heartbeat = self.heartbeat
        return (
            heartbeat.wait is not None
            and heartbeat.wait.kind is WaitKind.WORK
            and self._all_finished_at == progress_in(heartbeat)
            and not any(
                counter.untracked or (group.on_host and (counter.mixed or group in self._mixed_groups))
                for group, counter in zip(heartbeat.groups, heartbeat.counters, strict=True)
            )
        )

    @property
    def is_in_known_wait(self) -> bool:
        """Whether its training thread is in a call that waits for its peers or for its GPU."""
        wait = self.heartbeat.wait
        return self.heartbeat.at_device_sync or (wait is not None and wait.kind is not WaitKind.WORK)

    @property
    def fell_silent_during_dump(self) -> bool:
        """Whether its work was stalled, and its heartbeats stopped just as the agent asked for its entries."""
        asked_at, waits = self._dump_asked_at, self._outstanding.waits(self.heartbeat.groups, self._heard_at)
        was_stalled = any(waited_s >= _STALLED_BEFORE_DUMP_S for waited_s, _ in waits)
        return was_stalled and asked_at is not None and asked_at - self._heard_at < 2 * HEARTBEAT_S

    def watchdog_has_stopped(self) -> bool:
        """Whether the backend's watchdog thread has not run between calls, as happens inside a hung driver.

        All unnamed threads are counted together. So other threads can hide a stopped watchdog, but cannot fake one.
        """
        periods = (x.traits.watchdog_period_s for x in self.heartbeat.groups if self.has_outstanding(x.backend))
        period_s, now = max(periods, default=0.0), self._clock()
        wakeups = self.process.unnamed_wakeups() if period_s and not (self.errors or self.heartbeat.wait) else None
        if wakeups != self._watchdog_wakeups[0]:
            self._watchdog_wakeups = wakeups, now
        return bool(wakeups) and now - self._watchdog_wakeups[1] >= _MISSED_POLLS * period_s

    def has_not_moved_since(self, heartbeat: Heartbeat) -> bool:
        return progress_in(heartbeat) == progress_in(self.heartbeat)

    def has_outstanding(self, backend: str) -> bool:
        return any(status.outstanding for status in self.heartbeat.lanes if status.backend == backend)

    def on_heartbeat(self, heartbeat: Heartbeat, periodic: bool = True) -> Heartbeat:
        """Takes an untrusted heartbeat, and returns it with its groups filled in. Raises BadMessage."""
        if not heartbeat.groups_changed:
            # Changed in place: dataclasses.replace would add a tenth to a heartbeat's cost, and nobody else has it yet.
            object.__setattr__(heartbeat, "groups", self.heartbeat.groups)
        elif len(heartbeat.groups) > MAX_GROUPS:
            raise BadMessage(f"more than {MAX_GROUPS} groups")
        else:
            heartbeat = replace(heartbeat, groups=tuple(map(self._within_world, heartbeat.groups)))
            if len(self.group_names) < MAX_GROUPS:
                self.group_names.update(group.name for group in heartbeat.groups)
        if (
            heartbeat.wait
            and heartbeat.wait.group
            and (group := self._within_world(heartbeat.wait.group)) is not heartbeat.wait.group
        ):
            heartbeat = replace(heartbeat, wait=replace(heartbeat.wait, group=group, transfers=()))
        if len(heartbeat.counters) != len(heartbeat.groups) or len(heartbeat.lanes) > 4 * MAX_GROUPS:
            raise BadMessage("the counters do not match the groups")
        now = self._clock()
        before, self._heard_at = self._heard_at, now
        # The other ranks may have been waiting for this one's work, such as a build, and need time to follow it.
        has_arrived = heartbeat.wait and heartbeat.wait.kind.creates_group and not self.heartbeat.wait
        if not self.has_not_moved_since(heartbeat) or (has_arrived and now - self._worked_at < _JUST_WORKED_S):
            self.work.end_wait(self.idle_s)
            self._moved_after, self._moved_at = now if has_arrived else before, now
            self.work.reset()
            self.times_moved += 1
        self._moved_at = max(self._moved_after, min(self._moved_at, now - heartbeat.still_s))
        # After a long gap, nobody has looked for signs of work.
        if heartbeat.paused or heartbeat.blind or self._longer_gap_s:
            self._worked_at = now
        self._outstanding.on_heartbeat(heartbeat, max(before, self._moved_at) if heartbeat.still_s else now)
        if heartbeat.generation != self.heartbeat.generation:
            self.errors = {}
        if any(counter.error for counter in heartbeat.counters):
            errors = zip(heartbeat.groups, (counter.error for counter in heartbeat.counters), strict=True)
            self.errors = {group: self.errors.get(group, error) for group, error in errors if error}
        if self.stopped:
            self._worked_at = now
        self.last_place, self._pyspy_place = heartbeat.place or self.last_place, None
        self.heartbeat, self.stopped = heartbeat, False
        if periodic and not heartbeat.is_extra:
            self._wait_share.observe(heartbeat)
        return heartbeat

    def _within_world(self, group: Group) -> Group:
        """Marks a group with members outside the job as foreign. Older hooks do not do that themselves."""
        if all(max(run[0], run[-1]) < self.identity.world_size for run in group.members.runs):
            return group
        return replace(group, members=Members.of([self.identity.rank]), foreign=True)

    def on_inspection(self, inspection: Inspection) -> None:
        heartbeat = self.on_heartbeat(inspection.heartbeat, periodic=False)
        self.inspection = inspection = replace(inspection, heartbeat=heartbeat)
        self.inspected_at, self._dump_asked_at = self._clock(), None
        self.exit_report = inspection if inspection.is_exit_report else self.exit_report
        self.sources = tuple({x.file: x for x in (*self.sources, *inspection.sources)}.values())[-MAX_SOURCES:]
        if inspection.dumps or inspection.gaps:
            self.reading = Reading(
                heartbeat, inspection.dumps, inspection.has_frames, inspection.gaps, self._clock(), inspection.reading_s
            )
        answer = self._requests.get(inspection.id)
        if answer and not answer.done():
            answer.set_result(inspection)

    def on_entries(self, reading: Reading, recording: Recording, groups: tuple[Group, ...]) -> None:
        """Takes from parsed entries what heartbeats cannot tell: each status's group, and what has really finished."""
        heartbeat = reading.heartbeat
        self._mixed_groups.update(groups[index] for recorded, index in recording.lanes.items() if recorded.mixed)
        read = {dump.backend for dump in reading.dumps}
        untracked = {
            group.backend for group, x in zip(heartbeat.groups, heartbeat.counters, strict=True) if x.untracked
        }
        statuses = [status for status in heartbeat.lanes if status.backend in read - untracked]
        self._outstanding.on_entries(statuses, groups, recording, self._moved_at)
        self._outstanding.on_heartbeat(self.heartbeat, self._heard_at)
        is_all_read = all(
            group.backend in read or not (group.on_host or counter.unsure)
            for group, counter in zip(heartbeat.groups, heartbeat.counters, strict=True)
        )
        if is_all_read and all(x.done or groups[x.group].backend in untracked for x in recording.entries):
            self._all_finished_at = progress_in(heartbeat)

    async def ask(self, request: InspectRank, deadline_s: float) -> Inspection | None:
        """Sends a request to the hook. Returns None if the hook cannot answer, or does not in time."""
        if self.send is None or self.exit or self.is_silent:
            return None
        number = self._last_request_id = self._last_request_id + 1
        answer = self._requests[number] = asyncio.get_running_loop().create_future()
        if request.entries and self._dump_asked_at is None:
            self._dump_asked_at = self._clock()
        self.send(ToHook(inspect=replace(request, id=number)))
        try:
            await asyncio.wait([answer], timeout=deadline_s)
        finally:
            del self._requests[number]
        return answer.result() if answer.done() and not answer.cancelled() else None

    def on_detach(self) -> None:
        self.send = None
        self.measurements.on_detach()
        for answer in self._requests.values():
            answer.cancel()

    def on_exit(self, end: Exit, ended_at: float) -> None:
        self.exit, self.ended_at, self.stopped = end, ended_at, False

    def check_for_work(self, children: Mapping[int, ThreadUsage], pyspy_frames: Stack | None) -> None:
        """Updates `idle_s` and `stopped`. Call it regularly while the rank makes no progress."""
        now = self._clock()
        was_stopped, self.stopped = self.stopped, self.is_silent and self.process.is_stopped()
        self._pyspy_place = user_frame(pyspy_frames) if pyspy_frames and self.is_silent else None
        heartbeat, traffic, self.traffic = self.heartbeat, self.traffic, None
        if self.is_silent and heartbeat.activity:  # it has moved on since, into a call that holds the GIL
            heartbeat = replace(heartbeat, activity=replace(heartbeat.activity, in_native_call=False, thread=0))
        if self._longer_gap_s and not self.is_silent:
            self.work.reset()  # its hook takes this pause for a usual one, and sends no signs of work
        elif self.work.has_worked(now, heartbeat, children, pyspy_frames if self.is_silent else None, traffic):
            self.work.end_wait(self.idle_s)
            self._worked_at = now
        elif not self.stopped and (was_stopped or (self.is_silent and heartbeat.paused)):
            self._worked_at = now

    def status(self, slowdown: str = "") -> RankStatus:
        heartbeat, still_s = self.heartbeat, self.still_s
        waited_s, timeout_s = self._longest_wait(still_s)
        has_crashed = self.exit and (heartbeat.phase.is_active or self.exit.code > 0)
        place = None if self.exit else self._pyspy_place if self.is_silent else heartbeat.place
        if heartbeat.failure and heartbeat.failure.uncaught:
            place = user_frame(heartbeat.failure.frames) or place
        return RankStatus(
            process=self.process.key,
            identity=replace(self.identity, age_s=self.process.age_s),
            groups_changed=True,
            groups=heartbeat.groups,
            counters=tuple(
                replace(x, mixed=True) if group in self._mixed_groups else x
                for group, x in zip(heartbeat.groups, heartbeat.counters, strict=True)
            ),
            phase=heartbeat.phase,
            generation=heartbeat.generation,
            progress=(
                heartbeat.generation
                + heartbeat.groups_created
                + sum(x.issued + x.transfers for x in heartbeat.counters)
                + sum(x.enqueued for x in heartbeat.lanes)
            )
            % (1 << 63),
            still_s=still_s,
            idle_s=self.idle_s,
            waiting=self.exit is None and self._may_be_waiting(),
            waited_s=waited_s,
            timeout_s=timeout_s,
            silent=self.is_silent,
            stopped=self.stopped,
            recovers_itself=heartbeat.recovers_itself,
            paused=heartbeat.paused,
            told_to_end=self.told_to_end,
            failed=not self.told_to_end and bool(heartbeat.failure or has_crashed),
            ended=self.exit is not None,
            ended_s=self._clock() - self.ended_at if self.exit else 0.0,
            withdrawn=self.withdrawn,
            pace=self._wait_share.report(slowdown),
            loader=heartbeat.loader,
            totals=heartbeat.totals,
            place=place or self.last_place,
            place_is_old=place is None,
        )

    def urgent_facts(self) -> object:
        """The facts whose change the coordinator must hear at once, without waiting for the next regular report."""
        heartbeat = self.heartbeat
        is_stuck_waiting = self.still_s >= STILL_AFTER_S and self._may_be_waiting()
        return (
            is_stuck_waiting and reports_waits_at_once(self.identity.rank, self.identity.world_size),
            heartbeat.phase,
            heartbeat.generation,
            heartbeat.failure is None,
            heartbeat.told_to_end,
            self.exit is None,
            self.stopped,
            self.withdrawn,
        )

    def _may_be_waiting(self) -> bool:
        """Whether it waits for its peers. If in doubt it counts as waiting, so that the coordinator inspects it."""
        heartbeat = self.heartbeat
        if heartbeat.blind:
            return False
        if (heartbeat.wait and not self.guessed_wait_is_wrong) or self._outstanding.has_any(
            self._known_until, heartbeat.at_device_sync
        ):
            return True
        is_unread = (
            self.still_s >= STILL_AFTER_S
            and heartbeat.phase.is_active
            and self._all_finished_at != progress_in(heartbeat)
        )
        return any(
            counter.connecting
            or (counter.untracked and heartbeat.at_device_sync)
            or (
                counter.unsure
                and is_unread
                and (heartbeat.at_device_sync or self.still_s >= group.traits.completion_lag_s)
            )
            for group, counter in zip(heartbeat.groups, heartbeat.counters, strict=True)
        )

    def _longest_wait(self, still_s: float) -> tuple[float, float]:
        """The time waited and the timeout, for the wait that is closest to its timeout."""
        heartbeat, now = self.heartbeat, self._known_until
        if self.exit or heartbeat.blind:
            return 0.0, 0.0
        waits = list(self._outstanding.waits(heartbeat.groups, now))
        if heartbeat.wait and not self.guessed_wait_is_wrong and (heartbeat.wait.timeout_s or not waits):
            group_is_unknown = heartbeat.wait.kind is WaitKind.WORK and not heartbeat.wait.timeout_s
            longest = max((group.timeout_s for group in heartbeat.groups), default=0.0)
            waits.append((still_s, longest if group_is_unknown else heartbeat.wait.timeout_s))
        waits += [
            (still_s, group.timeout_s)
            for group, x in zip(heartbeat.groups, heartbeat.counters, strict=True)
            if x.connecting
        ]
        return max(waits, key=lambda wait: wait[0] / wait[1] if wait[1] > 0 else 0.0, default=(0.0, 0.0))
