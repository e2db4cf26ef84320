"""What an agent does in addition when its coordinator is in another process."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from http import HTTPStatus

from stallwatch.agent.core import Agent
from stallwatch.agent.uplink.node_dumps import NodeDumps
from stallwatch.agent.uplink.remote import RemoteUplink
from stallwatch.agent.watcher import TICK_S
from stallwatch.incidents.files import Store
from stallwatch.model.cluster import Answer, Command, Dump, NodeReport, RankStatus, SaveDumps
from stallwatch.model.queries import Query, QueryReply, Subject
from stallwatch.model.text import printable
from stallwatch.settings.schema import Settings, join_address, split_address
from stallwatch.wire.callers import log_dump
from stallwatch.wire.credentials import Credentials
from stallwatch.wire.endpoints import MAX_AGENT_MESSAGE_BYTES

log = logging.getLogger(__name__)

MAX_SENT_DUMP_BYTES = MAX_AGENT_MESSAGE_BYTES * 3 // 4


class ClusterAgent:
    """Connects an Agent to a remote coordinator.

    It adds the agent's own settings to the reports, and keeps dumps on the node, because the coordinator may want only
    some of them or may be unreachable.
    """

    def __init__(self, agent: Agent, settings: Settings, address: str, credentials: Credentials, store: Store) -> None:
        self.name = agent.name
        self._agent = agent
        self._stall_after, self._hard_limit = settings.stall_after or 0.0, settings.hard_limit or 0.0
        # `report` is also the default. Only a value that the user has set may override the coordinator's.
        self._on_incident = settings.on_incident.value if "on_incident" in settings.model_fields_set else ""
        self._dumps = NodeDumps(store, agent.supervisor)
        self._link = RemoteUplink(self, join_address(*split_address(address)), credentials, agent.supervisor)
        self._dumped_waits: set[tuple[str, int]] = set()  # job id and progress, of waits that were dumped unasked

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the agent and its connection until the block ends, and then leaves the cluster."""
        async with (
            self._agent.running(self),
            self._agent.supervisor.running(
                uplink=self._link.run,
                node_dump_pruning=self._dumps.keep_pruning,
                offline_dumping=self._keep_dumping_while_offline,
            ),
        ):
            yield
            await self._link.leave(lambda: self._with_defaults(self._agent.reporter.next_report()))
            await self._dumps.flush()

    @property
    def connected(self) -> bool:
        return self._link.connected

    @property
    def report_every_s(self) -> float:
        return self._link.report_every_s

    @property
    def report_gap_s(self) -> float:
        return self._link.report_gap_s

    def resend(self) -> None:
        self._agent.reporter.resend()

    async def report(self, report: NodeReport) -> None:
        await self._link.report(self._with_defaults(report))

    async def ask(self, query: Query) -> QueryReply:
        """Has the coordinator answer a user's query."""
        reply = await self._link.ask(query)
        if query.subject is Subject.DUMP and reply.status == HTTPStatus.OK:
            log_dump(log, query, printable(query.job, 200))
        return reply

    async def execute(self, command: Command) -> Answer:
        if command.find_dumps:
            return Answer(command.id, kept_dumps=await self._dumps.ranks(command.find_dumps))
        if request := command.save_dumps:
            if request.processes:
                dumps = await self._take_and_keep(request)
            else:
                dumps = await self._dumps.load(request.name, request.send)
            return Answer(command.id, dumps=self._for_one_message(dumps, set(request.send)))
        return await self._agent.commands.execute(command)

    async def _take_and_keep(self, request: SaveDumps) -> list[Dump]:
        dumps = await self._agent.commands.take_dumps(request)
        # The answer does not wait for the disk.
        self._agent.tasks.start("node_dump_saving", self._dumps.save(request.name, dumps))
        return dumps

    def _for_one_message(self, dumps: list[Dump], wanted: set[int]) -> tuple[Dump, ...]:
        """The wanted dumps that fit into one message. The coordinator can fetch the others later."""
        sent, size = [], 0
        for dump in dumps:
            if dump.rank in wanted:
                size += len(dump.data)
                sent.append(Dump(dump.rank, problem=f"kept on {self.name}") if size > MAX_SENT_DUMP_BYTES else dump)
        return tuple(sent)

    async def _keep_dumping_while_offline(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            if not self.connected:
                self._dump_jobs_near_timeout()

    def _dump_jobs_near_timeout(self) -> None:
        """Saves a job's dumps once half of its timeout has passed, as the coordinator would have asked."""
        ranks = self._agent.ranks.running()
        due = {
            (rank.identity.job_id, status.progress)
            for rank in ranks
            if (status := rank.status()).timeout_s and status.waited_s > status.timeout_s / 2
        }
        new, self._dumped_waits = due - self._dumped_waits, due
        for job_id in {job_id for job_id, _ in new}:
            name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{job_id[:4]}"
            processes = tuple(rank.process.key for rank in ranks if rank.identity.job_id == job_id)
            log.warning(
                "job %s has waited for half of its timeout and no coordinator is reachable; saving dumps as %s",
                job_id,
                name,
            )
            self._agent.tasks.start("node_dump_saving", self._take_and_keep(SaveDumps(name, processes, force=True)))

    def _with_defaults(self, report: NodeReport) -> NodeReport:
        """Gives the agent's stall_after, hard_limit and on_incident to the jobs that have not set their own."""

        def completed(status: RankStatus) -> RankStatus:
            if (own := status.identity) is None:
                return status
            stall_after, on_incident = own.stall_after or self._stall_after, own.on_incident or self._on_incident
            own = replace(own, hard_limit=own.hard_limit or self._hard_limit)
            return replace(status, identity=replace(own, stall_after=stall_after, on_incident=on_incident))

        return replace(report, ranks=tuple(map(completed, report.ranks)))
