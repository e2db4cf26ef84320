"""Builds heartbeats and inspections: all that the hook knows about its rank."""

import contextlib
import os
import sys
import threading
import time
import tokenize
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from stallwatch.hook import failures, job_settings, loaders, loop_counters, pause, problems, self_recovery, stacks
from stallwatch.hook.activity import ActivityTracker, position_of
from stallwatch.hook.backends.base import CounterContext, GroupReading
from stallwatch.hook.blockers import blocker_of
from stallwatch.hook.cadence import Timing
from stallwatch.hook.calls import CallLog
from stallwatch.hook.gpu import current_gpu
from stallwatch.hook.groups import GroupTable
from stallwatch.hook.last_call import LastCallWriter
from stallwatch.hook.looks import Counters
from stallwatch.hook.measurements import Measurements
from stallwatch.hook.read_safety import ReadSafety
from stallwatch.hook.sampler import Sample, host_use
from stallwatch.hook.signals import SignalWatch
from stallwatch.hook.threads import ThreadFinder, Training
from stallwatch.hook.waits import WaitReader, is_at_device_sync, may_block_on_device
from stallwatch.model.blockers import Blocker
from stallwatch.model.collectives import Group, shared_numbers
from stallwatch.model.evidence import MAX_SOURCES, Failure, LoopCounter, Source, Wait
from stallwatch.model.frames import Stack, is_user_file
from stallwatch.model.heartbeat import (
    Calls,
    Heartbeat,
    Inspection,
    InspectRank,
    RawDump,
    RecorderStatus,
    SequenceCounter,
)
from stallwatch.model.text import printable, restore_surrogates
from stallwatch.model.vocabulary import Phase, TimeUse, WaitKind

GPU_EVERY_S = 5.0
WATCHDOG_POLLS, WATCHDOG_POLL_S = 15, 0.02  # legacy NCCL's watchdog polls every 0.1 s
MAX_SOURCE_BYTES = 512 << 10
MAX_DUMP_BYTES = 12 << 20
NOT_READ = "not read, because reading a moving job on this backend can harm it"


class Observer:
    """Reads the state of one rank from torch and from its Python frames.

    The `note_` methods run on the training thread and only store facts. All others run on the hook's thread.
    """

    def __init__(
        self, torch: Any, calls: CallLog, clock: Callable[[], float] = time.monotonic, is_blind: bool = False
    ) -> None:
        self._clock, self._calls, self._is_blind = clock, calls, is_blind
        self._table = GroupTable(torch, calls)
        self._moves = Counters(torch.distributed.distributed_c10d, calls)
        self._lanes_at_rest: tuple[RecorderStatus, ...] | None = None
        self._activity = ActivityTracker()
        self._read_safety = ReadSafety(clock)
        self._threads = ThreadFinder()
        self._waits = WaitReader(torch.distributed.distributed_c10d, self._table, calls)
        self._last_call = LastCallWriter(torch)
        self._launched_world_size = _launched_world_size()
        failures.watch(torch)
        self._allowed_waits = job_settings.read().allow_waits_in
        self.signals = SignalWatch()
        self.measurements = Measurements(torch, job_settings.read().check_replicas)
        self.phase = Phase.STARTING
        self._generation = 0
        self._readings: list[GroupReading] = []
        self._is_in_world = False
        self._groups_created = 0
        self._former_lanes: tuple[RecorderStatus, ...] = ()
        self._left_from: Stack = ()
        self._created_from: Stack = ()
        self._failure: Failure | None = None
        self._failed_wait: Wait | None = None
        self._told_at_end = False
        self._loop_counters: tuple[LoopCounter, ...] = ()
        self._may_be_blocked = False
        self._gpu, self._gpu_read_at = "", -GPU_EVERY_S

    def counts(self) -> list[int]:
        return [each.issued for each in (self._table.read() if self._is_in_world else self._readings)]

    def note_init(self, rank: int) -> None:
        backends = {each.group.backend for each in self._readings} | {lane.backend for lane in self._former_lanes}
        lanes = sorted((lane for name in backends for lane in self._table.backend(name).lanes()), key=lambda x: x.id)
        self._former_lanes = tuple({lane.backend: lane for lane in lanes}.values())
        self._table.begin_world(rank)
        self._calls.forget()
        self._last_call.forget()
        self._threads.note_init()
        self._allowed_waits = job_settings.read().allow_waits_in  # a script may set it after importing torch
        self._readings, self._left_from = [], ()
        self._failure, self._failed_wait, self._told_at_end = None, None, False
        self._generation += 1
        self._is_in_world, self.phase = True, Phase.RUNNING

    def note_new_group(self, caller: FrameType) -> None:
        self._created_from = stacks.stack_of(stacks.walk(caller))

    def note_destroy(self, caller: FrameType) -> None:
        """Keeps a last reading of the groups, because torch is about to clear its tables."""
        self._readings, self._groups_created = self._table.read(), self._table.created
        self._is_in_world = False
        self._left_from = stacks.stack_of(stacks.walk(caller))
        self.note_failure(sys.exc_info()[1], uncaught=False)
        self._leave(Phase.LEFT)

    def note_failure(self, error: BaseException | None, uncaught: bool) -> None:
        failure = stacks.failure_of(error, uncaught)
        self._told_at_end |= isinstance(error, KeyboardInterrupt)
        if error is not None and failure is not None:
            self._failure = failure
            frames = [frame for frame, _ in stacks.raising_frames(error)]
            self._read_loop_counters(frames)
            if failure.from_peer and self._is_in_world:
                self._failed_wait = self._waits.observed(frames, detail=True)

    def note_exit(self) -> None:
        if self.phase is not Phase.EXITING:
            self.note_failure(getattr(sys, "last_value", None), uncaught=True)
            self._leave(Phase.EXITING)

    def _leave(self, phase: Phase) -> None:
        # A later signal is only the launcher cleaning up. It does not mean that the rank was told to leave.
        if self.phase.is_active:
            self._told_at_end |= self.signals.told_to_end()
        if self.phase is not Phase.EXITING:
            self.phase = phase

    def look(self, now: float) -> bool:
        """Returns whether the rank has called or finished an operation since the last look."""
        if now >= self.measurements.checkpoints.sample_at:
            self.measurements.checkpoints.sample(now, self._threads.find().frames)
        if self._is_in_world and self._moves.have_changed():
            self._lanes_at_rest = None
            return True
        before, self._lanes_at_rest = self._lanes_at_rest, self._lanes(self._readings)
        self._read_safety.note_lanes(self._lanes_at_rest)
        return before is not None and before != self._lanes_at_rest

    def news(self) -> object:
        """A value that changes with whatever must not wait for the next regular heartbeat."""
        return self.phase, self._generation, self._table.created, id(self._failure), loaders.latest_pass()

    @property
    def has_stuck_work(self) -> bool:
        """Whether an operation has stayed unfinished between two heartbeats, though the rank may queue more."""
        return self._read_safety.has_stuck_work

    def seconds_until_readable(self) -> float:
        """How soon reading the entries becomes safe, if unfinished work stays so. 0 if there is nothing to wait for."""
        careful = {x.group.backend for x in self._readings if not x.group.traits.safe_to_read_moving}
        return max((self._read_safety.seconds_left(self._table.backend(x)) for x in careful), default=0.0)

    def heartbeat(self, timing: Timing) -> Heartbeat:
        return self._heartbeat(self._threads.find(), timing, detail=False)

    def sample(self) -> Sample:
        """What the training thread is doing now, for a profile. It is much cheaper than a heartbeat."""
        frames = self._threads.find().frames
        on_host = {each.group: 0 for each in self._readings if each.group.on_host}
        use = host_use(frames)
        if self._waits.observed(frames, detail=False) or (
            self._waits.guessed(frames, on_host, may_be_busy=True)
            and (
                self._waits.guessed(frames, on_host, may_be_busy=False)
                or any(lane.outstanding for lane in self._lanes([x for x in self._readings if x.group.on_host]))
            )
        ):
            use = TimeUse.COMMUNICATION
        elif use is TimeUse.CODE and len(on_host) < len(self._readings) and may_block_on_device(frames):
            use = TimeUse.GPU
        return Sample(use, stacks.user_place(frames))

    def inspect(self, request: InspectRank, timing: Timing) -> Inspection:
        if not request.id:
            self._wait_for_watchdog()
        training = self._threads.find()
        if request.frames and not self._failure:
            self._read_loop_counters(training.frames)
        heartbeat, stack = self._heartbeat(training, timing, detail=True), stacks.stack_of(training.frames)
        thread, backward_thread = training.thread, training.backward_thread
        blocker, awaited = self._blocker(training, heartbeat)
        del training  # a dump takes time, in which the frames would keep their tensors alive
        started = time.thread_time()
        dumps, gaps = self._dumps(request, heartbeat) if request.entries else ([], [])
        return Inspection(
            id=request.id,
            heartbeat=heartbeat,
            stack=self._left_from if self._left_from and not request.id else stack,
            reading_s=time.thread_time() - started if dumps else 0.0,
            threads=stacks.other_threads((thread, backward_thread)),
            handling=stacks.handled_by(thread),
            loaders=loaders.passes(),
            dumps=tuple(dumps),
            has_frames=request.frames,
            loop_counters=self._loop_counters,
            created_from=self._created_from,
            gaps=tuple(gaps),
            sources=_sources(request.source_files or (frame.file for frame in self._own_frames() if not request.id)),
            calls=self._seen_calls(heartbeat.groups),
            blocker=blocker,
            earlier_failures=failures.earlier(awaited),
            failed_child=failures.failed_child(),
            launched_world_size=self._launched_world_size,
        )

    def _blocker(self, training: Training, heartbeat: Heartbeat) -> tuple[Blocker | None, int]:
        """Variables are read only from a rank that has stopped, and that is not waiting for its peers."""
        if heartbeat.activity and not (heartbeat.wait and heartbeat.wait.kind is not WaitKind.WORK):
            with problems.reported("reading what the rank waits for"):
                return blocker_of(training.frames)
        return None, 0

    def _heartbeat(self, training: Training, timing: Timing, detail: bool) -> Heartbeat:
        generation, frames = self._generation, training.frames
        readings = self._read_groups(with_errors=detail or self._may_be_blocked)
        lanes = self._lanes(readings)
        counters = self._counters(readings, lanes, frames)
        is_still = self._read_safety.note("counters", (tuple((x.issued, x.transfers) for x in counters), lanes))
        is_still = is_still or timing.still_s > 0
        self._may_be_blocked = is_still or any(lane.outstanding for lane in lanes)
        if (now := self._clock()) - self._gpu_read_at >= GPU_EVERY_S:
            self._gpu, self._gpu_read_at = current_gpu(), now
        if frames and _is_shutting_down(frames[-1]):
            self.note_exit()  # an exit handler ahead of ours is blocked
        if is_still and not detail:
            self._activity.observe(training, uses_device=not all(each.group.on_host for each in readings))
        if not is_still:
            self._activity.activity = None
        failures.note_caught(stacks.handled_by(training.thread))
        wait = self._waits.observed(frames, detail or is_still) or self._guess_wait(frames, readings, counters, lanes)
        beat = Heartbeat(
            phase=self.phase,
            generation=generation,
            groups_changed=True,
            groups=tuple(each.group for each in readings),
            counters=counters,
            lanes=lanes,
            groups_created=self._groups_created,
            former_lanes=self._former_lanes,
            wait=wait or (self._failed_wait if detail and self._failure else None),
            place=stacks.user_place(frames),
            stack_moves=self._activity.stack_moves,
            helper_work=self._activity.helper_work,
            awaits=self._activity.awaits,
            paused=pause.current(frames, self._allowed_waits),
            recovers_itself=self_recovery.is_in_use(),
            told_to_end=self.signals.told_to_end() if self.phase.is_active else self._told_at_end,
            failure=self._failure,
            gpu=self._gpu,
            loader=loaders.latest_sized(),
            at_device_sync=not all(each.group.on_host for each in readings) and is_at_device_sync(frames),
            problems=problems.current(),
            blind=self._is_blind,
            totals=self.measurements.totals(training.thread, frames, timing),
            activity=self._activity.activity,
            last_call_fd=self._last_call.descriptor,
            still_s=timing.still_s,
            next_in_s=timing.next_in_s,
            is_extra=timing.is_extra,
        )
        self._read_safety.note_heartbeat(beat, position_of(frames) if is_still else 0)
        return beat

    def _read_loop_counters(self, frames: Sequence[FrameType]) -> None:
        with problems.reported("reading the training loop's counters"):
            self._loop_counters = loop_counters.read(frames) or self._loop_counters

    def _wait_for_watchdog(self) -> None:
        """Waits briefly for the backend's watchdog to see the last operation finish. Reading is unsafe until then."""
        careful = [each for each in self._readings if not each.group.traits.safe_to_read_moving]
        for _ in range(WATCHDOG_POLLS):
            if not any(lane.outstanding for lane in self._lanes(careful)):
                return
            time.sleep(WATCHDOG_POLL_S)

    def _own_frames(self) -> Stack:
        first = self._failure.first if self._failure else None
        return (self._failure.frames if self._failure else ()) + (first.frames if first else ()) + self._left_from

    def _read_groups(self, with_errors: bool) -> list[GroupReading]:
        generation = self._generation
        if self._is_in_world:
            readings, created = self._table.read(with_errors), self._table.created
            if self._is_in_world and generation == self._generation:
                self._readings, self._groups_created = readings, created
        return self._readings

    def _lanes(self, readings: list[GroupReading]) -> tuple[RecorderStatus, ...]:
        former = {lane.backend: lane.id for lane in self._former_lanes}
        backends = dict.fromkeys(each.group.backend for each in readings)
        return tuple(x for name in backends for x in self._table.backend(name).lanes() if x.id > former.get(name, -1))

    def _counters(
        self, readings: list[GroupReading], lanes: tuple[RecorderStatus, ...], frames: Sequence[FrameType]
    ) -> tuple[SequenceCounter, ...]:
        groups = [each.group for each in readings]
        shared, parts = shared_numbers(groups), Counter(group.name for group in groups)
        lanes_of = {name: [x for x in lanes if x.backend == name] for name in {group.backend for group in groups}}
        in_torch = bool(frames) and "/torch/" in frames[0].f_code.co_filename
        opening = self._waits.opens_batch_in(frames)
        counters = []
        for reading in readings:
            group = reading.group
            transfers = self._calls.transfers_in(group, parts[group.name] == 1)
            known = CounterContext(lanes_of[group.backend], transfers, group.name in shared, in_torch, group == opening)
            counter = self._table.backend(group.backend).counter(reading, known)
            counters.append(replace(counter, error=reading.error) if reading.error else counter)
        return tuple(counters)

    def _guess_wait(
        self,
        frames: Sequence[FrameType],
        readings: list[GroupReading],
        counters: tuple[SequenceCounter, ...],
        lanes: tuple[RecorderStatus, ...],
    ) -> Wait | None:
        """On a device, waiting for a Work returns at once, unless the job has asked for blocking waits."""
        blocking = {
            reading.group: counter
            for reading, counter in zip(readings, counters, strict=True)
            if self._is_in_world and (reading.group.on_host or counter.untracked)
        }
        backends = {group.backend for group in blocking}
        may_be_busy = (
            any(lane.outstanding for lane in lanes if lane.backend in backends)
            or any(counter.untracked for counter in blocking.values())
            or not all(self._table.backend(name).is_recorded for name in backends)
        )
        return self._waits.guessed(frames, {group: x.transfers for group, x in blocking.items()}, may_be_busy)

    def _seen_calls(self, groups: tuple[Group, ...]) -> tuple[Calls, ...]:
        parts = Counter(group.name for group in groups)
        summaries = (self._calls.summary(group, parts[group.name] == 1) for group in groups)
        return tuple(each for each in summaries if each.transfers or each.roots)

    def _dumps(self, request: InspectRank, beat: Heartbeat) -> tuple[list[RawDump], list[str]]:
        dumps, gaps = [], []
        has_crashed = bool(beat.failure and beat.failure.uncaught)  # there is no job left to harm
        for name, traits in {group.backend: group.traits for group in beat.groups}.items():
            backend = self._table.backend(name)
            is_safe = traits.safe_to_read_moving or has_crashed or self._read_safety.allows_reading(backend, beat)
            if not (backend.recorder and backend.is_recorded):
                gaps.append(f"{name}: the Flight Recorder is off, or this torch has none for the backend")
            elif backend.danger_of_reading or not (request.force or is_safe):
                gaps.append(f"{name}: {backend.danger_of_reading or NOT_READ}")
            else:
                try:
                    data = backend.recorder.entries(request.frames)
                except RuntimeError as error:  # as after an error of the GPU, which the dump asks about
                    gaps.append(f"{name}: the dump failed: {printable(str(error), 200)}")
                    continue
                if len(data) > MAX_DUMP_BYTES:
                    gaps.append(f"{name}: the dump is larger than {MAX_DUMP_BYTES >> 20} MB; use a smaller buffer")
                else:
                    dumps.append(RawDump(name, data))
        return dumps, gaps


def _launched_world_size() -> int:
    """It is read when the hook starts, because scripts overwrite it."""
    text = os.environ.get("WORLD_SIZE", "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _is_shutting_down(outermost: FrameType) -> bool:
    return outermost.f_code.co_name == "_shutdown" and outermost.f_code.co_filename == threading.__file__


def _sources(files: Iterable[str]) -> tuple[Source, ...]:
    """Reads the user's source files, because the agent may not be able to see them."""
    sources = []
    names = dict.fromkeys(map(restore_surrogates, files))
    for file in [file for file in names if file.endswith(".py") and is_user_file(file)][:MAX_SOURCES]:
        with contextlib.suppress(OSError, SyntaxError, UnicodeError):
            if os.path.isfile(file) and os.path.getsize(file) <= MAX_SOURCE_BYTES:
                with tokenize.open(file) as text:
                    sources.append(Source(file, text.read()))
    return tuple(sources)
