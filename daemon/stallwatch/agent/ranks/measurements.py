"""Passes requests for profiles and weight traces to one rank's hook, and keeps its checks for the next report."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stallwatch.model.collectives import Entry, Group
from stallwatch.model.heartbeat import FromHook, ToHook
from stallwatch.model.replicas import MAX_TRACE_S, MAX_TRACED_STEPS, TraceWeights, WeightCheck, WeightTrace
from stallwatch.model.steps import MAX_PROFILE_S, RankProfile, TakeProfile
from stallwatch.model.vocabulary import TimeUse

MAX_UNREPORTED = 32
PROFILE_GRACE_S = 4.0
TRACE_GRACE_S = 35.0  # a hook waits for one more step, to learn the parameter's name

Send = Callable[[ToHook], None]


class RankMeasurements:
    """The open requests of one rank. The answers are untrusted, so they are cut to size."""

    def __init__(self) -> None:
        self._checks: deque[WeightCheck] = deque(maxlen=MAX_UNREPORTED)
        self._requests: dict[tuple[type, int], asyncio.Future[Any]] = {}
        self._ids = itertools.count(1)

    def on_message(self, message: FromHook) -> None:
        self._checks.extend(each for each in message.weight_checks[-MAX_UNREPORTED:] if each.is_well_formed)
        for answer in (message.profile, message.weight_trace):
            if answer and (request := self._requests.get((type(answer), answer.id))) and not request.done():
                request.set_result(answer)

    def on_detach(self) -> None:
        for request in self._requests.values():
            request.cancel()

    def take_checks(self) -> tuple[WeightCheck, ...]:
        checks = tuple(self._checks)
        self._checks.clear()
        return checks

    async def profile(self, send: Send, request: TakeProfile) -> RankProfile | None:
        request = replace(request, processes=(), id=next(self._ids))
        send(ToHook(profile=request))
        deadline_s = min(request.seconds, MAX_PROFILE_S) + PROFILE_GRACE_S
        found: RankProfile | None = await self._answer(RankProfile, request.id, deadline_s)
        return found and replace(
            found,
            spent=found.spent[: request.max_items + len(TimeUse)],
            delays=found.delays[: 2 * request.max_items],
            collective_share=0.0,
            reading_s=0.0,
        )

    async def trace(self, send: Send, request: TraceWeights) -> WeightTrace | None:
        request = replace(request, processes=(), id=next(self._ids))
        send(ToHook(trace_weights=request))
        deadline_s = min(request.seconds, MAX_TRACE_S) + TRACE_GRACE_S
        found: WeightTrace | None = await self._answer(WeightTrace, request.id, deadline_s)
        return found and replace(found, weights=found.weights[:MAX_TRACED_STEPS])

    async def _answer(self, kind: type, number: int, deadline_s: float) -> Any:
        answer = self._requests[kind, number] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([answer], timeout=deadline_s)
        finally:
            del self._requests[kind, number]
        return answer.result() if answer.done() and not answer.cancelled() else None


def collective_share(entries: Sequence[Entry], groups: Sequence[Group], seconds: float) -> float:
    """The share of about the last `seconds` in which the rank's GPU was inside collectives, or 0 if that is unknown.

    A collective's kernel waits for the other ranks, so the share is least on the rank whose GPU comes last.
    """
    timed = [each for each in entries if each.duration_ns > 0 and not groups[each.group].on_host]
    inside_ns = span_ns = 0
    for later, earlier in itertools.pairwise(reversed(timed)):
        inside_ns, span_ns = inside_ns + later.duration_ns, timed[-1].created_ns - earlier.created_ns
        if span_ns >= 0.9 * seconds * 1e9:
            break
    return min(1.0, inside_ns / span_ns) if span_ns > 0 else 0.0
