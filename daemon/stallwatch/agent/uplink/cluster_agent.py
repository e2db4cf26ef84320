"""An agent that reports to a remote coordinator."""

import asyncio
from dataclasses import replace

from stallwatch.agent.core import Agent
from stallwatch.agent.uplink.node_dumps import NodeDumps
from stallwatch.agent.uplink.remote import RemoteUplink
from stallwatch.incidents.files import Store
from stallwatch.model.cluster import Answer, Command, NodeReport, RankStatus
from stallwatch.model.vocabulary import OnIncident
from stallwatch.settings.schema import Settings, join_address, split_address
from stallwatch.wire.credentials import Credentials

PRUNE_EVERY_S = 600.0


class ClusterAgent:
    """Stands between the agent and its link, and adds what only a node of a cluster needs."""

    def __init__(self, agent: Agent, settings: Settings, address: str, credentials: Credentials, store: Store) -> None:
        self.name = agent.name
        self._agent, self._settings = agent, settings
        self._dumps = agent.keeper = NodeDumps(store)
        self.link = RemoteUplink(self, join_address(*split_address(address)), credentials)
        self.report_every_s, self.report_gap_s = self.link.report_every_s, self.link.report_gap_s

    @property
    def connected(self) -> bool:
        return self.link.connected

    def resend(self) -> None:
        self._agent.resend()

    async def report(self, report: NodeReport) -> None:
        await self.link.report(self._with_defaults(report))
        self.report_every_s, self.report_gap_s = self.link.report_every_s, self.link.report_gap_s

    async def leave(self) -> None:
        await self.link.leave(lambda: self._with_defaults(self._agent.report()))

    async def execute(self, command: Command) -> Answer:
        if command.find_dumps:
            return Answer(command.id, kept_dumps=await asyncio.to_thread(self._dumps.ranks, command.find_dumps))
        return await self._agent.execute(command)

    async def keep_pruning(self) -> None:
        while True:
            await asyncio.to_thread(self._dumps.prune)
            await asyncio.sleep(PRUNE_EVERY_S)

    def _with_defaults(self, report: NodeReport) -> NodeReport:
        """The agent's own stall_after and on_incident hold for its jobs that have none."""
        stall_after = self._settings.stall_after or 0.0
        on_incident = OnIncident.ABORT.value if self._settings.on_incident is OnIncident.ABORT else ""

        def completed(status: RankStatus) -> RankStatus:
            if (own := status.identity) is None:
                return status
            own = replace(own, stall_after=own.stall_after or stall_after, on_incident=own.on_incident or on_incident)
            return replace(status, identity=own)

        return replace(report, ranks=tuple(map(completed, report.ranks)))
