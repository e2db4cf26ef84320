"""Runs the user's model now and then on the training thread, and sends its output to the agent to validate."""

import math
import operator
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from stallwatch.checks import channel, collectives, isolation
from stallwatch.checks.output import as_text
from stallwatch.checks.schemas import schema_text
from stallwatch.checks.wrappers import find_wrappers
from stallwatch.model.checks import MAX_OUTPUT_BYTES, Outcome, ProbeRefusal, ProbeRun, ProbeState, Request, Result
from stallwatch.model.spelling import parse_duration
from stallwatch.model.text import printable

_NEVER = math.inf
_TOO_LARGE = Outcome(Result.TOO_LARGE, detail=f"the output is larger than {MAX_OUTPUT_BYTES:,} bytes")

_probes: "WeakValueDictionary[str, Probe]" = WeakValueDictionary()


class _Restriction(Enum):
    """Why a probe may run only at steps that all ranks agree on. The value is the reason shown to the user."""

    UNTRIED = "it has not yet finished a run on all ranks, so it is not known whether it calls a collective"
    CALLS_COLLECTIVES = "it calls collectives, so running it on one rank alone would hang the job"


class Probe:
    """A periodic check that what `run` returns is JSON that matches `schema` (a dict, a file or a pydantic model).

    With `every_steps`, it runs at the same step on all ranks, so `run` may call collectives. With `every_seconds`, and
    for `stallwatch probe`, each rank runs it at a different moment. That is allowed only after a run at a fixed step
    has shown that it calls no collective.

    `model` is in eval mode during the run, and is restored afterwards.
    """

    def __init__(
        self,
        name: str,
        run: Callable[[], Any],
        schema: Any,
        *,
        every_steps: int | None = None,
        every_seconds: float | str | None = None,
        model: Any = None,
        tolerated_failure_rate: float | None = None,
    ) -> None:
        if not callable(run):
            raise TypeError(f"run must be a function that returns the model's output, not {type(run).__name__}")
        if every_steps is not None and operator.index(every_steps) < 1:
            raise ValueError(f"every_steps must be 1 or more, not {every_steps}")
        if isinstance(every_seconds, str):
            every_seconds = parse_duration(every_seconds)
        if every_seconds is not None and not every_seconds > 0:
            raise ValueError(f"every_seconds must be more than 0, not {every_seconds}")
        if tolerated_failure_rate is not None and not 0 <= tolerated_failure_rate <= 1:
            raise ValueError(f"tolerated_failure_rate must be from 0 to 1, not {tolerated_failure_rate}")
        if model is not None and not hasattr(model, "modules"):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self.name = channel.checked_name(name)
        self._run = run
        self._schema = schema_text(schema)
        self._model = model
        self._wrappers: WeakSet[Any] | None = None
        self._every_steps = every_steps
        self._every_seconds = every_seconds
        self._tolerated = None if tolerated_failure_rate is None else float(tolerated_failure_rate)
        self._steps = 0
        self._due_step: float = _NEVER  # must be the same on all ranks if `run` calls collectives
        self._due_time = _NEVER
        self._restriction: _Restriction | None = _Restriction.UNTRIED  # None once it may run on one rank alone
        self._requests: deque[int] = deque(maxlen=16)  # filled by the hook's thread
        if channel.hook_is_on():
            self._due_step = every_steps or 1
            _probes[self.name] = self
            self._declare()

    def step(self) -> None:
        """Call once for each training step, on every rank."""
        self._steps += 1
        if (
            self._steps >= self._due_step
            or self._requests
            or (self._due_time is not _NEVER and time.monotonic() >= self._due_time)
        ):
            self._run_and_report()

    def _run_and_report(self) -> None:
        on_schedule = self._steps >= self._due_step
        requests = tuple(self._requests.popleft() for _ in range(len(self._requests)))
        if not on_schedule and self._restriction:  # it was restricted after the request was accepted
            for request in requests:
                channel.send(ProbeRefusal(request, self._restriction.value))
            return
        began = time.perf_counter()
        output, failure = self._run_guarded()
        if on_schedule:
            self._due_step = self._next_step()
        if self._every_seconds and not self._restriction:
            self._due_time = time.monotonic() + self._every_seconds
        run = ProbeRun(self.name, self._steps, time.perf_counter() - began, "", "", failure, self._tolerated, requests)
        if failure:
            channel.send(run)
        elif _is_too_large(output) or not channel.send(replace(run, schema=self._schema, output=output)):
            channel.send(replace(run, failure=_TOO_LARGE))

    def _next_step(self) -> float:
        if self._every_steps:
            return self._steps + self._every_steps
        # A run that raised may have stopped before its collectives, so try again later.
        return 2 * self._steps if self._restriction is _Restriction.UNTRIED else _NEVER

    def _run_guarded(self) -> tuple[str, Outcome | None]:
        try:
            output = self._run_isolated()
        except Exception as error:
            result = Result.TIMEOUT if isinstance(error, TimeoutError) else Result.PROBE_ERROR
            return "", Outcome(result, detail=f"it raised {type(error).__name__}", excerpt=_message(error))
        if self._restriction is _Restriction.UNTRIED:
            self._restriction = None
        return output, None

    def _run_isolated(self) -> str:
        if self._wrappers is None:
            self._wrappers = find_wrappers()
        wrappers = list(self._wrappers)
        with isolation.isolated(self._model, wrappers):
            before = collectives.issued(wrappers)
            try:
                isolation.synchronize()
                returned = self._run()
                isolation.synchronize()
                return as_text(returned)
            finally:
                if collectives.issued(wrappers) != before:
                    self._restrict_to_fixed_steps()

    def _restrict_to_fixed_steps(self) -> None:
        if self._restriction is not _Restriction.CALLS_COLLECTIVES:
            self._restriction, self._due_time = _Restriction.CALLS_COLLECTIVES, _NEVER
            self._declare()

    def _declare(self) -> None:
        """Tells the agent that this probe exists, and whether it is switched off."""
        needs_to_run_alone = self._every_seconds or not self._every_steps
        switched_off = needs_to_run_alone and self._restriction is _Restriction.CALLS_COLLECTIVES
        channel.send(ProbeState(self.name, _Restriction.CALLS_COLLECTIVES.value if switched_off else ""))

    def _ask(self, request: int) -> None:
        """Accepts or refuses an on-demand request. It runs on the hook's thread."""
        if self._restriction:
            channel.send(ProbeRefusal(request, self._restriction.value))
        else:
            self._requests.append(request)


def _is_too_large(output: str) -> bool:
    return len(output) > MAX_OUTPUT_BYTES or len(output.encode(errors="replace")) > MAX_OUTPUT_BYTES


def _message(error: Exception) -> str:
    try:
        return printable(str(error), 200)
    except Exception:
        return ""


def _on_request(request: Request) -> None:
    if not request.probe:
        for reference in _probes.valuerefs():
            if probe := reference():
                probe._declare()
    elif probe := _probes.get(request.probe):
        probe._ask(request.id)
    else:
        channel.send(ProbeRefusal(request.id, "it no longer exists"))


channel.listen(_on_request)
