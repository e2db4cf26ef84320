"""Combines NVML, the kernel log and the InfiniBand ports into warnings, metrics and the hardware state of each rank."""

import asyncio
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from aiohttp import web
from prometheus_client.metrics_core import Metric

from stallwatch.agent.extension import Extension, ExtensionHost, RankInfo
from stallwatch.agent.gpu import metrics
from stallwatch.agent.gpu.device import Gpu
from stallwatch.agent.gpu.fitness import FaultMemory, is_of
from stallwatch.agent.gpu.infiniband import PortTracker, follow_ports
from stallwatch.agent.gpu.inventory import Inventory
from stallwatch.agent.gpu.kernel_log import KernelLog
from stallwatch.agent.gpu.nvml import Message, NvmlSource
from stallwatch.agent.gpu.problems import Problem, Problems, Symptom
from stallwatch.agent.ranks.process import boot_id
from stallwatch.model import xids
from stallwatch.model.driver_lines import DriverLine, LineKind
from stallwatch.model.fitness import Fitness, Service
from stallwatch.model.hardware import Fault, Hardware
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Reason, WarningKind
from stallwatch.runtime.worker import Worker
from stallwatch.settings.gpu import GpuSettings

log = logging.getLogger(__name__)

REVIEW_S = 1.0
HUNG_AFTER = 3  # times stale_after; a healthy driver is slow to start if persistence mode is off
REPEAT_AFTER_S = 1800.0  # a problem must be absent for this long before it is warned of again
_DRIVER_HUNG = Symptom(
    "has an NVIDIA driver that does not answer, so GPU data is stale", f"if this continues, {xids.REBOOT}"
)


class GpuMonitor(Extension):
    """The agent extension that monitors the node's GPUs and InfiniBand ports."""

    name = "gpu"

    def __init__(self, node: ExtensionHost, settings: GpuSettings, faults_file: Path | None = None) -> None:
        self._node = node
        self._settings = settings
        self._memory = FaultMemory(faults_file)
        self._inventory = Inventory(lambda: Gpu(settings.fault_window, settings.stale_after))
        self._nvml = NvmlSource(settings.interval, settings.stale_after, node.now, self._on_nvml)
        self._node_problems = Problems(settings.fault_window)  # of the driver, the ports and the NVSwitches
        self._ports = PortTracker(self._node_problems)
        self._kernel_log_reader = Worker("kernel_log")
        self._kernel_log_open = False
        self._reviewed_at = -math.inf
        # process -> the time of the last review before it appeared, and of the latest review that saw it
        self._seen: dict[str, tuple[float, float]] = {}
        # (GPU or None for the node, problem, job id) -> when the problem was last seen
        self._warned: dict[tuple[Gpu | None, str, str], float] = {}

    async def run(self) -> None:
        settings = self._settings
        if not settings.enabled:
            return
        work = [self._nvml.run(), self._keep_reviewing(), self._keep_faults_on_disk()]
        if settings.kernel_log:
            work.append(self._follow_kernel_log())
        if settings.infiniband and Path(settings.infiniband).is_dir():
            root = Path(settings.infiniband)
            work.append(
                follow_ports(root, settings.interval, lambda ports: self._ports.update(ports, self._node.now()))
            )
        tasks = [asyncio.ensure_future(part) for part in work]
        try:
            for finished in asyncio.as_completed(tasks):
                try:
                    await finished
                except Exception:
                    log.exception("a source of hardware data failed; the others continue")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def drain(self) -> None:
        self._review()  # so that an Xid which has just ended the job is still reported
        if self._settings.enabled:
            self.fitness()
            await self._memory.synchronise()

    def hardware(self, rank: RankInfo, history: bool) -> Hardware | None:
        now, gpu = self._node.now(), self._inventory.named(rank.gpu)
        faults = [
            _fault(reason, problem, now)
            for reason, problems in (
                (Reason.GPU_FAULT, self._own_problems(gpu, now) if gpu else []),
                (Reason.NETWORK, self._node_problems.current(now)),
            )
            for problem in sorted(problems, key=lambda problem: not problem.symptom.lasting)
            if problem.symptom.stops_work and self._affects(problem, rank)
        ]
        if gpu is None:
            return Hardware(faults=tuple(faults)) if faults else None
        series = gpu.history(now) if history else ()
        return Hardware(gpu.uuid, gpu.index, tuple(faults), gpu.slowdown(now), series, gpu.is_busy(now))

    def fitness(self) -> Fitness:
        """The node's own answer to whether it is fit. Every other part of stallwatch takes it from here."""
        if not self._memory.is_loaded:
            return Fitness()
        now = self._node.now()
        for gpu in self._inventory.gpus:
            self._memory.update(gpu, self._own_problems(gpu, now), now)
        self._memory.update(None, self._node_problems.current(now), now)
        return Fitness(self._nvml.up and self._has_readings(now), self._memory.faults)

    def routes(self) -> list[web.RouteDef]:
        async def node(request: web.Request) -> web.Response:
            where = {"boot_id": boot_id(), "file": str(self._memory.file)}  # for `node-check --clear`
            return web.json_response({**self.fitness().to_json(self._node.name), **where})

        return [web.get("/api/node", node)]

    def collect(self) -> Iterator[Metric]:
        if not self._settings.enabled:
            return
        now, read_at = self._node.now(), self._ports.read_at
        ports_fresh = read_at is not None and now - read_at <= self._settings.stale_after
        log_fresh = self._kernel_log_open and self._kernel_log_reader.blocked_s <= self._settings.stale_after
        sources = {"nvml": self._nvml.up, "kernel_log": log_fresh, "infiniband": ports_fresh}
        yield from metrics.source_metrics(sources, driver_hung=self._nvml.stale)
        yield from metrics.gpu_metrics(self._inventory.gpus, self._ranks_with_gpu(self._node.live_ranks()), now)
        fitness = self.fitness()
        faulty = [gpu for gpu in self._inventory.gpus if any(is_of(fault, gpu) for fault in fitness.faults)]
        yield from metrics.fitness_metrics(fitness.is_fit, self._inventory.gpus, faulty)
        yield from metrics.port_metrics(list(self._ports.ports.values()) if ports_fresh else [])

    def _has_readings(self, now: float) -> bool:
        listed = [gpu for gpu in self._inventory.gpus if gpu.index >= 0]
        return bool(listed) and all(gpu.values(now) for gpu in listed)

    async def _keep_faults_on_disk(self) -> None:
        while True:
            if await self._memory.synchronise():  # an operator has cleared them
                self._node_problems.drop_events()
                for gpu in self._inventory.gpus:
                    gpu.forget_events()
            await asyncio.sleep(min(self._settings.interval, REVIEW_S))
            self.fitness()

    def _own_problems(self, gpu: Gpu, now: float) -> list[Problem]:
        """The problems that this GPU can be blamed for.

        A GPU that dies also breaks its neighbours' NVLinks, so link faults are left out while another GPU is dead.
        """
        others = (problem for other in self._inventory.gpus if other is not gpu for problem in other.problems(now))
        problems = gpu.problems(now)
        own = [problem for problem in problems if not problem.symptom.is_nvlink]
        return own if own != problems and any(problem.symptom.lasting for problem in others) else problems

    def _affects(self, problem: Problem, rank: RankInfo) -> bool:
        """Whether the problem can affect this rank. One from before the rank started does not, unless it is lasting."""
        started_after, _ = self._seen.get(rank.process, (self._reviewed_at, 0.0))
        return problem.symptom.lasting or problem.at >= started_after

    def _ranks_with_gpu(self, ranks: Iterable[RankInfo]) -> list[tuple[RankInfo, Gpu]]:
        return [(rank, gpu) for rank in ranks if (gpu := self._inventory.named(rank.gpu))]

    def _on_nvml(self, message: Message) -> None:
        if message["kind"] == "gpu":
            address = tuple(message["address"]) if message["address"] else None
            uuid, model = printable(message["uuid"], 96), printable(message["model"], 96)
            if listed := self._inventory.list_gpu(message["index"], uuid, model, address):
                listed.expect_readings(self._node.now())
        elif gpu := self._inventory.at_index(message["index"]):
            if message["kind"] == "xid":
                gpu.add_xid(message["code"], "nvml", self._node.now())
            else:
                gpu.add_reading(message["values"], self._node.now(), message["lost"], message["needs_reset"])

    async def _follow_kernel_log(self) -> None:
        """Reads the kernel log until cancelled. It uses its own thread, because the log may be on a disk that hangs."""
        reader = self._kernel_log_reader
        try:
            kernel_log = await reader.run(lambda: KernelLog(self._settings.kernel_log))
            try:
                self._kernel_log_open = True
                while True:
                    await asyncio.sleep(min(self._settings.interval, REVIEW_S))
                    for line in await reader.run(kernel_log.poll):
                        self._on_kernel_line(line)
            finally:
                self._kernel_log_open = False
                reader.submit(kernel_log.close)
        except OSError as error:
            chosen = "kernel_log" in self._settings.model_fields_set
            log.log(logging.WARNING if chosen else logging.INFO, "not reading Xids from the kernel log: %s", error)

    def _on_kernel_line(self, line: DriverLine) -> None:
        now = self._node.now()
        if line.kind is LineKind.SWITCH_XID:
            if line.fatal:
                what = f"had a fatal NVSwitch error, SXid {line.code}"
                symptom = Symptom(what, "drain and reboot the node", stops_work=True, service=Service.REBOOT)
                self._node_problems.add_event("sxid", symptom, now)
        elif gpu := self._inventory.at_address(line.address):
            if line.kind is LineKind.IDENTITY:
                gpu.uuid = gpu.uuid or line.uuid
            else:
                gpu.add_xid(line.code, line.kind.value, now, line.fatal)

    async def _keep_reviewing(self) -> None:
        while True:
            self._review()
            await asyncio.sleep(min(self._settings.interval, REVIEW_S))

    def _review(self) -> None:
        """Updates the problems that depend on time, and sends the warnings that are due."""
        now, ranks = self._node.now(), self._node.live_ranks()
        for rank in ranks:
            self._seen[rank.process] = self._seen.get(rank.process, (self._reviewed_at, now))[0], now
        was_suspended = now - self._reviewed_at > HUNG_AFTER * self._settings.stale_after / 2
        self._reviewed_at = now
        # A dead rank is remembered for fault_window, because the diagnosis still asks about its hardware.
        self._seen = {name: seen for name, seen in self._seen.items() if now - seen[1] <= self._settings.fault_window}
        self._warned = {key: at for key, at in self._warned.items() if now - at < REPEAT_AFTER_S}

        hung = self._nvml.silent_s > HUNG_AFTER * self._settings.stale_after and not was_suspended
        self._node_problems.set_condition("driver", _DRIVER_HUNG if hung else None, now)
        for problem in self._node_problems.current(now):
            self._warn(None, self._node.name, problem, ranks)
        ranks_with_gpu, listed = self._ranks_with_gpu(ranks), [gpu for gpu in self._inventory.gpus if gpu.index >= 0]
        for gpu in self._inventory.gpus:
            gpu.set_silent(gpu in listed and self._is_only_silent_gpu(gpu, listed, now), now)
            users = [rank for rank, used in ranks_with_gpu if used is gpu]
            # Skip GPUs that only the kernel log names: they belong to other containers.
            for problem in gpu.problems(now) if users or gpu in listed or not listed else ():
                label = gpu.index if gpu in listed else gpu.bus_id
                self._warn(gpu, f"GPU {label} of {self._node.name}", problem, users)

    def _is_only_silent_gpu(self, gpu: Gpu, listed: Sequence[Gpu], now: float) -> bool:
        """Whether all other GPUs have kept answering while this one has not.

        Silence alone proves nothing about a GPU, because one hung call can hold a driver lock that all GPUs need.
        """
        others = [other for other in listed if other is not gpu]
        since = now - gpu.silent_s(now)
        return bool(others) and all(other.answered_s(since, now) > self._settings.stale_after for other in others)

    def _warn(self, gpu: Gpu | None, subject: str, problem: Problem, users: Sequence[RankInfo]) -> None:
        """Warns once for each affected job, or once for the node if no job is affected."""
        is_condition = problem.name in (gpu.conditions(self._node.now()) if gpu else self._node_problems.conditions)
        affected = [rank for rank in users if is_condition or self._affects(problem, rank)]
        jobs = {rank.job_id: rank for rank in sorted(affected, key=lambda rank: -rank.rank)}
        recipients: list[RankInfo | None] = [*jobs.values()] or [None]
        for rank in recipients:
            key = gpu, problem.name, rank.job_id if rank else ""
            if key not in self._warned:
                used_by = f", used by rank {rank.rank}," if rank and gpu else ""
                message = f"{subject}{used_by} {problem.symptom.what}; {problem.symptom.action}"
                self._node.warn(WarningKind.GPU, message, rank)
            self._warned[key] = self._warned[gpu, problem.name, ""] = self._node.now()


def _fault(reason: Reason, problem: Problem, now: float) -> Fault:
    symptom, node_wide = problem.symptom, reason is Reason.NETWORK
    ends_with_process = not (node_wide or symptom.service)
    return Fault(reason, symptom.what, symptom.action, now - problem.at, node_wide, ends_with_process)
