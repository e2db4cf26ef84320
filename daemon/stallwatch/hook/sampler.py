"""Takes a profile: looks at the training thread about fifty times a second, from the hook's own thread."""

import asyncio
import os
import random
import re
import time
from collections import Counter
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


async def take_profile(
    request: TakeProfile,
    look: Callable[[], Sample],
    steps: StepCounter,
    read_cpu: Callable[[], CpuWaits],
    clock: Callable[[], float] = time.monotonic,
) -> RankProfile:
    """Each sample stands for the time since the one before, as code that holds the GIL makes a sample late."""
    jitter = random.Random()  # the global one belongs to the job
    spent: Counter[Sample] = Counter()
    by_step: Counter[tuple[Sample, int]] = Counter()
    cpu = read_cpu()
    first, waited_s, throttled_s = steps.last, cpu.waited_s, cpu.throttled_s
    started_at = sampled_at = clock()
    gc_s = steps.gc.seconds
    while sampled_at - started_at < min(max(request.seconds, SAMPLE_EVERY_S), MAX_PROFILE_S):
        await asyncio.sleep(SAMPLE_EVERY_S * (1 + jitter.uniform(-_JITTER, _JITTER)))
        sample, now, gc_now = look(), clock(), steps.gc.seconds
        collecting_s = min(gc_now - gc_s, now - sampled_at)
        spent[Sample(TimeUse.GC, None)] += collecting_s  # type: ignore[assignment]
        spent[sample] += now - sampled_at - collecting_s  # type: ignore[assignment]
        if sample.use is _CODE:
            by_step[sample, steps.last.number] += now - sampled_at - collecting_s  # type: ignore[assignment]
        sampled_at, gc_s = now, gc_now
    cpu, last, most = read_cpu(), steps.last, min(max(request.max_items, 1), MAX_PROFILE_ITEMS)
    delays = [TimeSpent(use, seconds, step=step) for use, seconds, step in tuple(steps.delays)[-most:]]
    longest = ((key, seconds) for key, seconds in by_step.most_common(most) if seconds >= MIN_STEP_ITEM_S)
    delays += (TimeSpent(_CODE, seconds, sample.place, step) for (sample, step), seconds in longest if last.number)
    return RankProfile(
        id=request.id,
        seconds=sampled_at - started_at,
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
