"""Estimates the time that the training thread spends on saving checkpoints."""

import math
import random
from collections.abc import Sequence
from types import FrameType

from stallwatch.hook.sampler import host_use
from stallwatch.model.heartbeat import HEARTBEAT_S
from stallwatch.model.vocabulary import TimeUse

WATCH_FOR_S = 300.0
MAX_WEIGHT_S = 5.0  # without an agent there are no samples, and nothing is known of that time


class CheckpointTime:
    """Regular heartbeats are its samples. After one has found a checkpoint, it wants two a second for a while."""

    def __init__(self, now: float) -> None:
        self.seconds = 0.0
        self.sample_at = math.inf
        self._sampled_at, self._found_at = now, -math.inf
        self._random = random.Random()  # the global one belongs to the job

    def sample(self, now: float, frames: Sequence[FrameType]) -> None:
        if host_use(frames) is TimeUse.CHECKPOINT:
            self.seconds += min(now - self._sampled_at, MAX_WEIGHT_S)
            self._found_at = now
        self._sampled_at = now
        is_watching = now - self._found_at < WATCH_FOR_S
        self.sample_at = now + self._random.uniform(0, 1.5 * HEARTBEAT_S) if is_watching else math.inf
