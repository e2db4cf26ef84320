"""Takes a profile: looks at the training thread about fifty times a second, from the hook's own thread."""

import asyncio
import os
import random
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from stallwatch.hook.cpu_waits import CpuWaits
from stallwatch.hook.steps import StepCounter
from stallwatch.model.frames import Frame, is_standard_file
from stallwatch.model.steps import MAX_PROFILE_ITEMS, MAX_PROFILE_S, RankProfile, TakeProfile, TimeSpent
from stallwatch.model.vocabulary import TimeUse

SAMPLE_EVERY_S = 0.02
MIN_STEP_ITEM_S = 0.03  # shorter items of single steps are mostly sampling noise
_JITTER = 0.3  # so that samples do not lock onto the training step
_TIMING_VARIABLES = ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING")
_LOADER_FILES = ("/torch/utils/data/", "/torchdata/")
_SAVING_FILES = ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/")
# Not "checkpoint" alone, which is also what recomputing activations is called.
_SAVING_FUNCTION = re.compile(r"_?(save|write)_(\w+_)?(checkpoint|ckpt|snapshot)s?|save_(pretrained|model|state)")
_CODE, _LOADER, _CHECKPOINT = TimeUse.CODE, TimeUse.LOADER, TimeUse.CHECKPOINT


class Sample(NamedTuple):
    """What the training thread is doing at one moment."""

    use: TimeUse
    place: Frame | None


def host_use(frames: Sequence[FrameType]) -> TimeUse:
    """Whether the frames belong to a loader, to the saving of a checkpoint, or to other code. The outermost decides."""
    uses = (_use_of(frame.f_code.co_filename, frame.f_code.co_name) for frame in reversed(frames))
    return next((use for use in uses if use is not _CODE), _CODE)


@lru_cache(maxsize=4096)
def _use_of(file: str, function: str) -> TimeUse:
    if any(part in file for part in _LOADER_FILES):
        return _LOADER
    is_saving = "save" in function and any(part in file for part in _SAVING_FILES)
    return _CHECKPOINT if is_saving or (_SAVING_FUNCTION.fullmatch(function) and not is_standard_file(file)) else _CODE


class _Sampling:
    """Samples until `done` has its result or is cancelled. It uses callbacks, which cost half as much as a task.

    Each sample stands for the time since the one before, as code that holds the GIL makes a sample late.
    """

    def __init__(self, look: Callable[[], Sample], steps: StepCounter, seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.done: asyncio.Future[None] = self._loop.create_future()
        self.seconds = 0.0
        self.spent: dict[Sample, float] = defaultdict(float)
        self.by_step: dict[tuple[Sample, int], float] = defaultdict(float)
        self._look, self._steps, self._wanted_s = look, steps, seconds
        self._random = random.Random()  # the global one belongs to the job
        self._started_at, self._gc_s = time.monotonic(), steps.gc.seconds
        self._plan_next()

    def _plan_next(self) -> None:
        self._loop.call_later(SAMPLE_EVERY_S * (1 + self._random.uniform(-_JITTER, _JITTER)), self._sample)

    def _sample(self) -> None:
        if self.done.cancelled():
            return
        try:
            sample = self._look()
        except Exception as error:
            self.done.set_exception(error)
            return
        seconds, gc_s = time.monotonic() - self._started_at, self._steps.gc.seconds
        gap_s = seconds - self.seconds
        if collecting_s := min(gc_s - self._gc_s, gap_s):
            self.spent[Sample(TimeUse.GC, None)] += collecting_s
        self.spent[sample] += gap_s - collecting_s
        if sample.use is _CODE:
            self.by_step[sample, self._steps.last.number] += gap_s - collecting_s
        self.seconds, self._gc_s = seconds, gc_s
        if seconds < self._wanted_s:
            self._plan_next()
        else:
            self.done.set_result(None)


async def take_profile(
    request: TakeProfile,
    look: Callable[[], Sample],
    steps: StepCounter,
    read_cpu: Callable[[], CpuWaits],
) -> RankProfile:
    cpu = read_cpu()
    first, waited_s, throttled_s = steps.last, cpu.waited_s, cpu.throttled_s
    sampling = _Sampling(look, steps, min(request.seconds, MAX_PROFILE_S))
    await sampling.done
    spent, by_step = Counter(sampling.spent), Counter(sampling.by_step)
    cpu, last, most = read_cpu(), steps.last, min(max(request.max_items, 1), MAX_PROFILE_ITEMS)
    delays = [TimeSpent(use, seconds, step=step) for use, seconds, step in tuple(steps.delays)[-most:]]
    longest = ((key, seconds) for key, seconds in by_step.most_common(most) if seconds >= MIN_STEP_ITEM_S)
    delays += (TimeSpent(_CODE, seconds, sample.place, step) for (sample, step), seconds in longest if last.number)
    return RankProfile(
        id=request.id,
        seconds=sampling.seconds,
        spent=_largest(spent, most),
        first_step=first.number,
        last_step=last.number,
        step_s=(last.at - first.at) / (last.number - first.number) if 0 < first.number < last.number else 0.0,
        delays=tuple(delays),
        cpu_wait_s=cpu.waited_s - waited_s,
        throttled_s=cpu.throttled_s - throttled_s,
        timing_is_on=any(os.environ.get(x, "").lower() in ("1", "y", "yes", "t", "true") for x in _TIMING_VARIABLES),
    )


def _largest(spent: Counter[Sample], most: int) -> tuple[TimeSpent, ...]:
    """The smaller items lose their place, and keep their use."""
    kept: Counter[Sample] = Counter()
    for number, (sample, seconds) in enumerate(spent.most_common()):
        kept[sample if number < most else Sample(sample.use, None)] += seconds
    return tuple(TimeSpent(use, seconds, place) for (use, place), seconds in kept.items() if seconds > 0)
