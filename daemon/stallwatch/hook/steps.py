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
        self.last = LastStep()
        self.delays: deque[tuple[TimeUse, float, int]] = deque(maxlen=MAX_DELAYS)  # each with its seconds and step
        self.parameters = 0  # elements in the first optimizer
        self._clock = clock
        self._lead: Callable[[], Any] = lambda: None

    def note_step(self, optimizer: Any) -> None:
        """Runs on the training thread at every step."""
        now, last, lead = self._clock(), self.last, self._lead()
        if optimizer is not lead:
            if lead is not None and now - last.at < max(RESTED_S, RESTED_STEPS * last.took_s):
                return
            self._lead = weakref.ref(optimizer)
            if not last.number:
                self.parameters = sum(each.numel() for group in optimizer.param_groups for each in group["params"])
        took_s, gc_s, fetched = now - last.at if last.number else 0.0, self.gc.seconds, loaders.fetched
        if gc_s - last.gc_s >= MIN_DELAY_S:
            self.delays.append((TimeUse.GC, gc_s - last.gc_s, last.number))
        if fetched.seconds - last.loader_s >= MIN_DELAY_S:
            self.delays.append((TimeUse.LOADER, fetched.seconds - last.loader_s, last.number))
        squares = last.squares + took_s * took_s
        self.last = LastStep(last.number + 1, now, took_s, squares, fetched.batches, gc_s, fetched.seconds)


def before_each_step(torch: Any, listener: Callable[[Any], None]) -> None:
    """Has torch call the listener with the optimizer, out of sight of torch.compile.

    A step that is compiled as a whole is not seen. Where only parts of it are, torch.compile would go on to compile
    whatever the hook calls, so it is turned off meanwhile.
    """
    is_traced, frames = torch.compiler.is_compiling, torch._C._dynamo.eval_frame
    set_compiler = frames.set_eval_frame

    def hook(optimizer: Any, arguments: Any, keywords: Any) -> None:
        if is_traced():
            return
        compiler = set_compiler(None)
        try:
            listener(optimizer)
        except Exception as error:
            problems.report_failure("following the optimizer", error)
        finally:
            set_compiler(compiler)

    # As a frame of its own, the hook is not compiled, and neither is what it calls.
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(hook.__code__)
    importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook(hook)
