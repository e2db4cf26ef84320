"""When the hook sends a heartbeat. It does no I/O, and is told the time.

A look at the counters takes microseconds, and a heartbeat takes a millisecond. So the hook looks often, and sends:

- regular heartbeats, which grow rare as the job runs. Their times do not depend on what the rank does, so they are a
  fair sample of its time;
- an extra one as soon as the rank has stopped, and then twice a second until it moves;
- extra ones after any other news, at gaps that double.

A pause that is usual in this rank, such as the one between two long steps, does not count as a stop.
"""

import math
import random
from collections import deque
from typing import NamedTuple

from stallwatch.model.cluster import STILL_AFTER_S
from stallwatch.model.heartbeat import HEARTBEAT_S, LONGEST_GAP_S, regular_gap_s

LOOK_EVERY_S = 0.25
MAX_USUAL_PAUSE_S = 6.0
START_UP_S = 20.0  # pauses in which a job sets itself up say nothing about its steps
_USUAL_PAUSES, _USUAL_WINDOW_S = 3, 60.0


def jittered(gap_s: float, chance: random.Random) -> float:
    """About that gap, so that heartbeats do not lock onto the training step."""
    return gap_s + chance.uniform(-1, 1) * max(HEARTBEAT_S / 2, gap_s / 4)


class Timing(NamedTuple):
    """What a heartbeat says about its own time. See the fields of `Heartbeat` with these names."""

    still_s: float = 0.0
    next_in_s: float = 0.0
    is_extra: bool = False
    moved_at: float = 0.0  # for its totals


class Cadence:
    """The times of the looks and heartbeats on one stream."""

    def __init__(self, now: float) -> None:
        self.may_be_rare = False  # an older agent takes a gap of 2.5 s for a frozen rank
        self.moved_at = now  # the latest look that found the rank moving
        self._random = random.Random()  # the global one belongs to the job
        self._started_at = self._looked_at = self._regular_at = now
        self._extra_at, self._extra_gap_s = math.inf, HEARTBEAT_S
        self._pauses: deque[tuple[float, float]] = deque(maxlen=64)  # when each ended, and its length
        self._stopped_after_s = STILL_AFTER_S
        self.is_stopped = False

    def note_look(self, now: float, has_moved: bool) -> None:
        if has_moved:
            if self._looked_at > self.moved_at > self._started_at + START_UP_S:
                self._pauses.append((now, now - self.moved_at))
            if self.is_stopped:
                self.is_stopped = False
                self.note_news(now)
            self.moved_at = now
        elif not self.is_stopped:
            if self._looked_at == self.moved_at:
                self._stopped_after_s = self._usual_pause_s(now)
            if now >= self.moved_at + self._stopped_after_s:
                self.is_stopped, self._extra_at = True, now
        self._looked_at = now

    def note_news(self, now: float) -> None:
        """Something has changed that the agent should know now."""
        self._extra_at, self._extra_gap_s = now, HEARTBEAT_S

    def send_soon(self, now: float) -> None:
        self._extra_at = min(self._extra_at, now + HEARTBEAT_S)

    @property
    def send_at(self) -> float:
        """An older agent gets no extra heartbeats, as it would count them as samples."""
        return min(self._regular_at, self._extra_at) if self.may_be_rare else self._regular_at

    def look_at(self) -> float:
        at = min(self._looked_at + LOOK_EVERY_S, self.send_at)
        may_stop = self._looked_at > self.moved_at and not self.is_stopped
        return min(at, self.moved_at + self._stopped_after_s) if may_stop else at

    def note_heartbeat(self, now: float) -> Timing:
        """Plans the next heartbeat, and returns what this one says."""
        is_extra = now < self._regular_at
        if not is_extra:
            gap_s = regular_gap_s(now - self._started_at) if self.may_be_rare else HEARTBEAT_S
            self._regular_at = now + jittered(gap_s, self._random)
        if self.is_stopped:
            self._extra_at = now + HEARTBEAT_S
        elif now >= self._extra_at:
            self._extra_at = now + self._extra_gap_s if self._extra_gap_s < LONGEST_GAP_S else math.inf
            self._extra_gap_s *= 2
        return self.timing(now)._replace(is_extra=is_extra)

    def timing(self, now: float) -> Timing:
        """For the heartbeat in an answer to the agent."""
        still_s = self._looked_at - self.moved_at if self.is_stopped else 0.0
        return Timing(still_s, max(self.send_at - now, HEARTBEAT_S), True, self.moved_at)

    def _usual_pause_s(self, now: float) -> float:
        recent = sorted(seconds for at, seconds in self._pauses if now - at < _USUAL_WINDOW_S)
        usual_s = 1.5 * recent[-_USUAL_PAUSES] if len(recent) >= _USUAL_PAUSES else 0.0
        return min(max(usual_s, STILL_AFTER_S), MAX_USUAL_PAUSE_S)
