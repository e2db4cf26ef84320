"""Counts and times the job's optimizer steps, through the hook that torch offers for all optimizers."""

import importlib
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from stallwatch.hook import loaders, problems
from stallwatch.hook.gc_timer import GcTimer
from stallwatch.model.vocabulary import TimeUse

MIN_DELAY_S = 0.002
MAX_DELAYS = 256
# Another optimizer takes the lead once the leading one has rested for this long, and for this many of its steps.
RESTED_S, RESTED_STEPS = 10.0, 4


class LastStep(NamedTuple):
    """The totals at the latest step. They are replaced as one, so that the hook's thread never reads a mixture."""

    number: int = 0
    at: float = 0.0
    took_s: float = 0.0
    squares: float = 0.0
    batches: int = 0
    gc_s: float = 0.0
    loader_s: float = 0.0


class StepCounter:
    """The steps of one process. A job may have several optimizers, so only one of them, the lead, is counted."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.gc = GcTimer()
        self.delays: deque[tuple[TimeUse, float, int]] = deque(maxlen=MAX_DELAYS)  # each with its seconds and step
        self.parameters = 0  # elements in the first optimizer
        self._clock, self._gc_total, self._fetched = clock, self.gc.total, loaders.fetched
        self._lead: Callable[[], Any] = lambda: None
        self._last: tuple[int, float, float, float, int, float, float] = LastStep()

    @property
    def last(self) -> LastStep:
        return LastStep(*self._last)

    def note_step(self, optimizer: Any) -> None:
        """Runs at every step, when the CPU's caches are cold and each Python call costs microseconds. It makes none."""
        number, at, took_s, squares, _, gc_before, loader_before = self._last
        now, lead = self._clock(), self._lead()
        if optimizer is not lead:
            if lead is not None and now - at < max(RESTED_S, RESTED_STEPS * took_s):
                return
            self._lead = weakref.ref(optimizer)
            if not number:
                self.parameters = sum(each.numel() for group in optimizer.param_groups for each in group["params"])
        took_s, gc_s, fetched = now - at if number else 0.0, self._gc_total[0], self._fetched
        if gc_s - gc_before >= MIN_DELAY_S:
            self.delays.append((TimeUse.GC, gc_s - gc_before, number))
        if fetched.seconds - loader_before >= MIN_DELAY_S:
            self.delays.append((TimeUse.LOADER, fetched.seconds - loader_before, number))
        self._last = number + 1, now, took_s, squares + took_s * took_s, fetched.batches, gc_s, fetched.seconds


def before_each_step(torch: Any, listeners: list[Callable[[Any], None]]) -> None:
    """Has torch call the listeners with the optimizer, out of sight of torch.compile. One that fails is removed.

    A step that is compiled is not seen.
    """
    is_traced, frames = torch.compiler.is_dynamo_compiling, torch._C._dynamo.eval_frame

    def hook(optimizer: Any, arguments: Any, keywords: Any) -> None:
        if is_traced():
            return
        for listener in listeners:
            try:
                listener(optimizer)
            except Exception as error:
                listeners.remove(listener)
                problems.report_failure("following the optimizer", error)

    def hook_for_older_torch(optimizer: Any, arguments: Any, keywords: Any) -> None:
        if not is_traced():
            compiler = frames.set_eval_frame(None)
            try:
                hook(optimizer, arguments, keywords)
            finally:
                frames.set_eval_frame(compiler)

    # Where torch.compile runs the step as plain Python, it would go on to compile the hook and whatever that calls.
    register = importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
        register(hook)
    else:
        frames.skip_code(hook_for_older_torch.__code__)
        register(hook_for_older_torch)
