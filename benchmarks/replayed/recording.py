"""A recorded job, and the random variations of it that are played.

A variation runs a little faster or slower, and each message is a little late. Its waits are made longer: where no rank
moved in the recording, every rank repeats its heartbeat for a while. Nothing else is stretched, because the heartbeats
of a moving job are from different moments, and together they show no state that the job was ever in.
"""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

from stallwatch.agent.ranks.state import SILENT_AFTER_S
from stallwatch.coordinator.monitor.policy import DEFAULT_STALL_AFTER_S
from stallwatch.model.evidence import Exit
from stallwatch.model.heartbeat import FromHook, Heartbeat, Inspection, InspectRank
from tests.recordings.replay import events_of

SPEEDS = (0.85, 1.15)
MAX_DELAY_S = 0.15
MIN_WAIT_S = 0.5
REPEAT_S = 0.9 * SILENT_AFTER_S
# By the manual, a job is healthy if it is idle for less than stall_after, or works and stays clear of its timeout.
MAX_IDLE_S, MAX_TIMEOUT_SHARE = 0.75 * DEFAULT_STALL_AFTER_S, 0.8
HANG_S = 420.0  # for which a faulty job stays as its recording ends; longer than any default threshold


class Event(NamedTuple):
    """`heartbeat` is the rank's latest, whatever `message` is."""

    at: float
    rank: int
    message: FromHook | Exit
    heartbeat: Heartbeat
    recorded_at: float


@dataclass(frozen=True)
class Wait:
    """A moment in the middle of a stretch in which no rank moved."""

    at: float
    working: frozenset[int]  # ranks whose stack or helpers went on moving
    longest_s: float


def progress(heartbeat: Heartbeat) -> object:
    return heartbeat.phase, heartbeat.generation, heartbeat.groups_created, heartbeat.counters, heartbeat.lanes


class Recording:
    """What the hooks of one scenario sent on one backend."""

    def __init__(self, backend: str, scenario) -> None:
        self.name, self.scenario = f"{backend}/{scenario.name}", scenario
        self._events: dict[int, list[Event]] = defaultdict(list)
        self._answers: dict[tuple[int, object], list[tuple[float, Inspection]]] = defaultdict(list)
        for at, rank, message in events_of(backend, scenario.name):
            self._add(at, rank, message)
        self.waits = [] if scenario.cause else list(self._find_waits())

    def variation(self, rng: random.Random) -> list[Event]:
        """In order of time."""
        speed, events = rng.uniform(*SPEEDS), []
        added = [(wait, rng.uniform(0, wait.longest_s)) for wait in self.waits]
        for rank, recorded in self._events.items():
            own: list[Event] = []
            for event in recorded:
                at = event.at / speed + sum(seconds for wait, seconds in added if wait.at < event.at)
                at = max(at + rng.uniform(0, MAX_DELAY_S), own[-1].at if own else 0.0)
                if own and (passed := [x for x in self.waits if own[-1].recorded_at <= x.at < event.at]):
                    own += _repeats(event, own[-1].at, at, any(rank in wait.working for wait in passed))
                own.append(event._replace(at=at))
            if self.scenario.cause and not isinstance(own[-1].message, Exit):
                own += _repeats(own[-1], own[-1].at, self._end / speed + HANG_S, works=False)
            events += own
        return sorted(events, key=attrgetter("at"))

    def answer(self, latest: Event, request: InspectRank) -> Inspection | None:
        """The nearest of the answers that the rank gave in the same state, if it was ever asked in it."""
        found = self._answers.get((latest.rank, progress(latest.heartbeat)), [])
        answers = [answer for _, answer in sorted(found, key=lambda each: abs(each[0] - latest.recorded_at))]
        answer = next((x for x in answers if bool(x.heartbeat.wait) == bool(latest.heartbeat.wait)), None)
        if answer is None:
            return None
        readings = [x for x in answers if x.dumps or x.gaps] or [answer]
        read = max(readings, key=lambda x: (not x.gaps, len(x.dumps), x.has_frames and request.frames))
        now = latest.heartbeat
        return replace(
            answer,
            id=request.id,
            heartbeat=replace(answer.heartbeat, stack_moves=now.stack_moves, helper_work=now.helper_work),
            dumps=read.dumps if request.entries else (),
            gaps=read.gaps if request.entries else (),
            has_frames=read.has_frames,
        )

    def _add(self, at: float, rank: int, message: FromHook | Exit) -> None:
        own, self._end = self._events[rank], at
        if isinstance(message, Exit):
            own.append(Event(at, rank, message, own[-1].heartbeat if own else Heartbeat(), at))
            return
        if (answer := message.inspection) and not answer.is_exit_report:
            # The monitor asks at other moments than it did then. An answer also says what a heartbeat would have.
            message = FromHook(heartbeat=answer.heartbeat)
            repeatable = replace(answer, heartbeat=replace(answer.heartbeat, groups_changed=False))
            self._answers[rank, progress(answer.heartbeat)].append((at, repeatable))
        if heartbeat := message.heartbeat or (answer and answer.heartbeat):
            groups = heartbeat.groups if heartbeat.groups_changed or not own else own[-1].heartbeat.groups
            own.append(Event(at, rank, message, replace(heartbeat, groups_changed=False, groups=groups), at))

    def _find_waits(self):
        runs = {
            rank: [list(run) for _, run in groupby(own, lambda x: progress(x.heartbeat))]
            for rank, own in self._events.items()
        }
        edges = sorted({run[index].at for own in runs.values() for run in own for index in (0, -1)})
        stops = []
        for start, end in pairwise(edges):
            around = [run for own in runs.values() for run in own if run[0].at <= start and end <= run[-1].at]
            is_live = all(run[0].heartbeat.phase.is_active or run[0].heartbeat.wait for run in around)
            if end - start >= MIN_WAIT_S and len(around) == len(runs) and is_live:
                stops.append(((start + end) / 2, around))
        for middle, around in stops:
            working = frozenset(run[0].rank for run in around if _works_after(run, middle))
            timeouts = [group.timeout_s for run in around for group in run[0].heartbeat.groups if group.timeout_s]
            # One rank may wait through several stops, which then share one timeout.
            sharing = max(sum(run[0].at < at < run[-1].at for at, _ in stops) for run in around)
            longest_s = MAX_TIMEOUT_SHARE * min(timeouts, default=600.0) / sharing
            yield Wait(middle, working, longest_s if working else min(longest_s, MAX_IDLE_S))


def _works_after(run: list[Event], at: float) -> bool:
    first, last = [event for event in run if event.at <= at][-1].heartbeat, run[-1].heartbeat
    has_moved = (first.stack_moves, first.helper_work) != (last.stack_moves, last.helper_work)
    return has_moved and not (first.wait or first.at_device_sync)


def _repeats(event: Event, start: float, end: float, works: bool) -> list[Event]:
    """The heartbeats of a rank that stays as it is in the event."""
    count, heartbeat = math.ceil((end - start) / REPEAT_S), replace(event.heartbeat, still_s=REPEAT_S)
    # Only a change of the count matters, so two heartbeats in turn will do.
    turns = [replace(heartbeat, stack_moves=heartbeat.stack_moves + works * turn) for turn in (1, 2)]
    messages = [(FromHook(heartbeat=each), each, event.recorded_at) for each in turns]
    return [Event(start + (end - start) * n / count, event.rank, *messages[n % 2]) for n in range(1, count)]
