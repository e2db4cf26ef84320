"""All that the hook measures in a job that moves: its steps, where its time goes, and its weights."""

import asyncio
import importlib
import sys
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from stallwatch.hook import loaders, problems, sampler
from stallwatch.hook.cadence import Timing
from stallwatch.hook.checkpoints import CheckpointTime
from stallwatch.hook.cpu_waits import CpuWaits
from stallwatch.hook.steps import StepCounter, before_each_step
from stallwatch.hook.taps import tap
from stallwatch.hook.weights import Trace, WeightChecker
from stallwatch.model.replicas import MAX_TRACE_S, TraceWeights, WeightCheck, WeightTrace
from stallwatch.model.steps import RankProfile, StepTotals, TakeProfile
from stallwatch.model.vocabulary import ReplicaChecks

READ_CPU_EVERY_S, FIND_QUOTAS_EVERY_S = 4.0, 60.0
NAMING_S, TRACE_POLL_S = 30.0, 0.25


class Measurements:
    """The measurements of one rank. They begin with `start`, and until then the totals only tell the time."""

    def __init__(self, torch: Any, checks: ReplicaChecks) -> None:
        self._torch = torch
        self._steps, self._cpu = StepCounter(), CpuWaits()
        self._weights = WeightChecker(torch, on_gpu=checks is ReplicaChecks.GPU)
        self._listeners: list[Callable[[Any], None]] = [self._steps.note_step]
        if checks is not ReplicaChecks.OFF:
            self._listeners.append(self._weights.note_step)
        self.checkpoints = CheckpointTime(time.monotonic())
        self._cpu_read_at = self._quotas_found_at = -FIND_QUOTAS_EVERY_S
        # Paths are left out, as they often name a new folder for each run.
        self._arguments = zlib.crc32(ascii([each for each in sys.argv[1:] if "/" not in each]).encode())

    @property
    def _compares(self) -> bool:
        return self._weights.note_step in self._listeners

    def start(self) -> None:
        with problems.reported("starting to follow the steps"):
            self._steps.gc.start()
            before_each_step(self._torch, self._listeners)
            if self._compares:
                tap(self._torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper", self._weights.note_ddp)
                tap(self._torch.cuda.CUDAGraph, "capture_begin", self._weights.note_graph)
                tap(importlib.import_module("torch.distributed.algorithms.join").Join, "__enter__", self._note_join)

    def stop(self) -> None:
        """For a forked child, which is no rank and may not call CUDA."""
        self._listeners.clear()

    def totals(self, thread: int, frames: Sequence[FrameType], timing: Timing) -> StepTotals:
        """For a heartbeat, which has found the training thread in these frames."""
        now, last = time.monotonic(), self._steps.last
        loaders.fetched.thread = thread
        if not timing.is_extra:
            self.checkpoints.sample(now, frames)
        if now - self._quotas_found_at >= FIND_QUOTAS_EVERY_S:
            self._quotas_found_at = now
            self._cpu.find_quotas()
        if self._cpu.has_quota and now - self._cpu_read_at >= READ_CPU_EVERY_S:
            self._read_cpu()
        return StepTotals(
            clock_s=now,
            steps=last.number,
            stepped_at=last.at,
            step_squares=last.squares,
            batches=last.batches,
            gc_s=self._steps.gc.seconds,
            loader_s=loaders.fetched.seconds,
            checkpoint_s=self.checkpoints.seconds,
            throttled_s=self._cpu.throttled_s,
            setup=self._arguments ^ self._steps.parameters,
            compares_replicas=self._compares,
            moved_at=timing.moved_at,
        )

    def take_checks(self) -> tuple[WeightCheck, ...]:
        unsent = self._weights.unsent
        return tuple(unsent.popleft() for _ in range(len(unsent)))

    async def profile(self, request: TakeProfile, look: Callable[[], sampler.Sample]) -> RankProfile:
        return await sampler.take_profile(request, look, self._steps, self._read_cpu)

    async def trace(self, request: TraceWeights) -> WeightTrace:
        trace, weights = Trace(request.optimizer, request.piece), self._weights
        weights.traces += (trace,)
        try:
            await asyncio.sleep(min(max(request.seconds, 0.0), MAX_TRACE_S))
            for _ in range(round(NAMING_S / TRACE_POLL_S)):
                if trace.name:
                    break
                await asyncio.sleep(TRACE_POLL_S)
        finally:
            weights.traces = tuple(each for each in weights.traces if each is not trace)
        return WeightTrace(request.id, name=trace.name, weights=tuple(trace.weights))

    def _note_join(self, caller: FrameType, arguments: tuple[Any, ...], _: object) -> None:
        """Under Join, ranks take different numbers of steps on purpose, and their optimizers never agree again."""
        if self._compares:
            self._listeners.remove(self._weights.note_step)

    def _read_cpu(self) -> CpuWaits:
        self._cpu_read_at = time.monotonic()
        for thread in threading.enumerate():
            if thread.ident == loaders.fetched.thread and thread.native_id:
                self._cpu.update(thread.native_id)
        return self._cpu
