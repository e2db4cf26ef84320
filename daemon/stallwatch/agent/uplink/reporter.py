"""Reports the status of this node's ranks to the coordinator: regularly, and at once after an important change."""

import asyncio
from collections import deque
from dataclasses import replace
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from stallwatch.agent.extension import ExtensionRunner
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.ranks.table import RankTable
from stallwatch.model.cluster import NodeReport, NodeState, RankStatus
from stallwatch.model.incident import JobWarning
from stallwatch.model.replicas import RankChecks

MAX_QUEUED_WARNINGS = 256


class Uplink(Protocol):
    """The connection that takes reports to the coordinator. After reconnecting, it must call `Reporter.resend`."""

    @property
    def report_every_s(self) -> float:
        """How long to wait for a change before reporting anyway."""

    @property
    def report_gap_s(self) -> float:
        """The least time from an urgent report to the next report."""

    @property
    def connected(self) -> bool: ...

    async def report(self, report: NodeReport) -> None: ...


class _Reported(NamedTuple):
    """What the coordinator was last told about one rank."""

    urgent_facts: object
    status: RankStatus


class Reporter:
    """Builds and sends the node's reports. A rank's identity and groups are sent only when they are new."""

    def __init__(self, ranks: RankTable, extensions: ExtensionRunner) -> None:
        self._ranks, self._extensions = ranks, extensions
        self._is_due = asyncio.Event()
        self._warnings: deque[JobWarning] = deque(maxlen=MAX_QUEUED_WARNINGS)
        self._reported: WeakKeyDictionary[Rank, _Reported] = WeakKeyDictionary()
        self._reported_state: NodeState | None = None
        self.slurm_actions: tuple[str, ...] = ()

    async def run(self, uplink: Uplink) -> None:
        self.resend()  # if this task failed before, the report that it was building never arrived
        loop, gap_s = asyncio.get_running_loop(), 0.0
        while True:
            # A timer, because wait_for can swallow a cancellation before Python 3.12.
            timer = loop.call_later(uplink.report_every_s + uplink.report_gap_s - gap_s, self._is_due.set)
            await self._is_due.wait()
            timer.cancel()
            self._is_due.clear()
            # The gap limits urgent reports. After a regular one, it would only delay the next news.
            gap_s = uplink.report_gap_s if loop.time() < timer.when() else 0.0
            if uplink.connected:
                await uplink.report(self.next_report())
            await asyncio.sleep(gap_s)

    def report_soon(self) -> None:
        self._is_due.set()

    def report_soon_if_changed(self, rank: Rank) -> None:
        if self._has_changed(rank):
            self.report_soon()

    def add_warning(self, warning: JobWarning) -> None:
        self._warnings.append(warning)
        self.report_soon()

    def resend(self) -> None:
        """Reports every rank in full, for a coordinator that does not know them all."""
        self._reported.clear()
        self._reported_state = None
        self.report_soon()

    def resend_rank(self, rank: Rank) -> None:
        """Puts the rank into the next report in full."""
        self._reported.pop(rank, None)

    def status_of(self, rank: Rank) -> RankStatus:
        hardware = self._extensions.hardware(rank.info, history=False) if rank.heartbeat.gpu else None
        return rank.status(hardware.slowdown if hardware else "")

    def next_report(self) -> NodeReport:
        """Builds a report. The caller must send it, because later reports leave out what this one says."""
        statuses = []
        for rank in self._ranks:
            before = self._reported[rank].status if rank in self._reported else None
            if before and (before.ended or before.withdrawn) and not self._has_changed(rank):
                continue
            status = self.status_of(rank)
            self._reported[rank] = _Reported(rank.urgent_facts(), status)
            if before:
                is_same = before.groups is status.groups
                status = replace(
                    status, identity=None, groups_changed=not is_same, groups=() if is_same else status.groups
                )
            statuses.append(status)
        warnings = tuple(self._warnings)
        self._warnings.clear()
        state, reported = NodeState(self._extensions.fitness(), self.slurm_actions), self._reported_state
        self._reported_state = state
        checks = (RankChecks(x.process.key, new) for x in self._ranks if (new := x.measurements.take_checks()))
        return NodeReport(
            tuple(statuses), warnings, state=None if state == reported else state, weight_checks=tuple(checks)
        )

    def _has_changed(self, rank: Rank) -> bool:
        reported = self._reported.get(rank)
        return reported is None or reported.urgent_facts != rank.urgent_facts()
