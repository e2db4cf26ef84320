"""Decides whether a rank that makes no progress is still doing work, such as loading data or saving a checkpoint."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from stallwatch.agent.kernel.traffic import TrafficSample, data_has_moved
from stallwatch.agent.ranks.process import Process
from stallwatch.agent.ranks.rhythm import Rhythm
from stallwatch.model.blockers import Activity
from stallwatch.model.frames import Stack
from stallwatch.model.heartbeat import Heartbeat
from stallwatch.model.thread_usage import ThreadUsage

MAX_SITES = 64
# Some of their calls hold the GIL for as long as they compute.
_NUMERICAL = re.compile(r"-packages/(numpy|scipy|sklearn|pandas|faiss|numba)/")


class _Signs(NamedTuple):
    """What rises or changes while a rank works."""

    thread: int
    usage: ThreadUsage | None
    helper_work: int
    small_transfers: int
    place: tuple[int, Stack | None]
    children: Mapping[int, ThreadUsage]
    traffic: TrafficSample | None


class WorkMeter:
    """Compares one rank's measurements from one check to the next.

    Three things count as work: computing, a flow of data, and busy threads or child processes that the training thread
    waits for. CPU use alone is not computing: a rank that waits for CUDA spins, and so does a runaway regular
    expression. Once a DataLoader is overdue, only a flow of data counts.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        self.rhythm = Rhythm()
        self.measured_at: float | None = None  # the end of the last interval that was measured
        self.is_computing = False  # in that interval
        self._signs: _Signs | None = None
        self._idle_at: Counter[int] = Counter()  # checks at each site since the last sign of work

    @property
    def usual_s(self) -> float:
        """The longest earlier wait at the place where the rank has spent most of this one."""
        return self.rhythm.usual_s(self._idle_at.most_common(1)[0][0]) if self._idle_at else 0.0

    def end_wait(self, idle_s: float) -> None:
        """The rank works or makes progress again, after this long."""
        if self._idle_at:
            self.rhythm.note_wait(self._idle_at.most_common(1)[0][0], idle_s)
            self._idle_at.clear()

    def reset(self) -> None:
        self.measured_at = self._signs = None
        self.is_computing = False

    def has_worked(
        self,
        now: float,
        heartbeat: Heartbeat,
        children: Mapping[int, ThreadUsage],
        pyspy_frames: Stack | None,
        traffic: TrafficSample | None = None,
    ) -> bool:
        """Whether the rank has worked since the last call. `children` are the processes that it waits for, by pid."""
        activity = heartbeat.activity or Activity()
        thread = activity.thread
        usage = self._process.usage_of(thread, now) if thread else self._process.main_thread_usage(now)
        helper_work = heartbeat.helper_work - activity.small_transfers - (activity.own_work if thread and usage else 0)
        place = heartbeat.stack_moves, pyspy_frames
        signs = _Signs(thread, usage, helper_work, activity.small_transfers, place, children, traffic)
        earlier, self._signs = self._signs, signs
        if earlier is None:
            return False
        self.measured_at = now
        is_one_call = bool(_NUMERICAL.search(pyspy_frames[0].file)) if pyspy_frames else activity.in_native_call
        is_sampled = bool(earlier.traffic and traffic and earlier.thread == thread)
        is_overdue = activity.fetch_is_overdue and is_sampled
        self.is_computing = not is_overdue and _has_computed(earlier, signs, is_one_call)
        if self.is_computing or _has_moved_data(earlier, signs):
            return True
        is_blocked = heartbeat.wait is not None or heartbeat.at_device_sync
        if activity.site and not is_blocked and (activity.site in self._idle_at or len(self._idle_at) < MAX_SITES):
            self._idle_at[activity.site] += 1
        return False


def _has_computed(before: _Signs, now: _Signs, is_one_call: bool) -> bool:
    if _children_were_busy(before.children, now.children) or now.helper_work != before.helper_work:
        return True
    if before.usage is None or now.usage is None:
        return now.place != before.place  # some sandboxes keep no figures for a thread
    is_running = now.place != before.place or is_one_call
    return before.thread == now.thread and is_running and now.usage.was_busy_since(before.usage)


def _has_moved_data(before: _Signs, now: _Signs) -> bool:
    if before.thread != now.thread:
        return False
    helper_moved_bytes = now.small_transfers != before.small_transfers
    if before.traffic and now.traffic:
        return data_has_moved(before.traffic, now.traffic, helper_moved_bytes)
    # Without samples nothing tells data from a log, so any byte counts.
    pairs = [(before.usage, now.usage), *((before.children.get(pid), usage) for pid, usage in now.children.items())]
    return helper_moved_bytes or any(old and new and new.moved_bytes != old.moved_bytes for old, new in pairs)


def _children_were_busy(before: Mapping[int, ThreadUsage], now: Mapping[int, ThreadUsage]) -> bool:
    return any(
        usage.was_busy_since(before[pid])
        if pid in before
        else usage.active_s > 0.1  # a build runs one short compiler after another
        for pid, usage in now.items()
    )
