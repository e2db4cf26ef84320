"""Carries out the coordinator's commands: inspect, sample, dump, abort, resend, and write to a job's log."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from stallwatch.agent.abort import RankEnder
from stallwatch.agent.extension import ExtensionRunner
from stallwatch.agent.inspection.evidence import with_exit_as_of
from stallwatch.agent.inspection.inspector import Inspector
from stallwatch.agent.inspection.ras import RasQueries
from stallwatch.agent.job_log.core import JobLogs
from stallwatch.agent.job_log.root_cause import RootCauses
from stallwatch.agent.measuring import Measuring
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.ranks.table import RankTable
from stallwatch.agent.uplink.reporter import Reporter
from stallwatch.diagnosis.digests import digest
from stallwatch.model.cluster import Answer, CollectEvidence, Command, Dump, SaveDumps, SlurmRequest
from stallwatch.model.evidence import Evidence
from stallwatch.model.recovery import ABORTED_STATUS, EXIT_STATUSES
from stallwatch.runtime.supervisor import Supervisor


async def always_answer(command: Command, answer: Awaitable[Answer], supervisor: Supervisor) -> Answer:
    """Awaits the answer to a command. If the command fails, reports the error and answers with nothing."""
    try:
        return await answer
    except Exception as error:
        supervisor.note_failure("commands", error)
        return Answer(command.id)


class Commands:
    """The agent's handlers for the commands of a coordinator, whether local or remote."""

    def __init__(
        self,
        ranks: RankTable,
        inspector: Inspector,
        reporter: Reporter,
        extensions: ExtensionRunner,
        ender: RankEnder,
        job_logs: JobLogs,
        root_causes: RootCauses,
        clock: Callable[[], float],
        sample_legacy_nccl: bool,
    ) -> None:
        self._ranks, self._inspector, self._reporter, self._extensions = ranks, inspector, reporter, extensions
        self._ender, self._job_logs, self._root_causes = ender, job_logs, root_causes
        self._clock, self._sample_legacy_nccl = clock, sample_legacy_nccl
        self.ras = RasQueries()
        self.slurm: Callable[[SlurmRequest], Awaitable[Answer]] | None = None
        self._measuring = Measuring(ranks, inspector, sample_legacy_nccl)

    def exit_status(self, status: int) -> int:
        """What `stallwatch run` exits with, given its command's status.

        Ranks that handle SIGTERM may exit with 0. After a recovery, that must not look like a finished job.
        """
        if self._ender.action:
            return EXIT_STATUSES[self._ender.action]
        return ABORTED_STATUS if self._ender.has_aborted and status else status

    async def execute(self, command: Command) -> Answer:
        answer = Answer()
        if command.look:
            answer = await self._inspect(command.look)
        elif command.sample:
            answer = await self._sample(self._ranks.select(command.sample.processes))
        elif command.save_dumps:
            wanted = set(command.save_dumps.send)
            answer = Answer(dumps=tuple(x for x in await self.take_dumps(command.save_dumps) if x.rank in wanted))
        elif order := command.abort:
            answer = Answer(not_permitted=await self._ender.abort(self._ranks.select(order.processes), order))
        elif command.slurm and self.slurm:
            answer = await self.slurm(command.slurm)
        elif command.read_stacks:
            ranks = self._ranks.select(command.read_stacks.processes)
            answer = Answer(stacks=tuple(await asyncio.gather(*map(self._inspector.stack, ranks))))
        elif notice := command.notice:
            answer = Answer(printed=await self._job_logs.write_once(self._ranks.select(notice.processes), notice))
        elif verdict := command.short_verdict:
            self._root_causes.keep(verdict, self._ranks.select(verdict.processes))
        elif command.ask_ras:
            answer = Answer(ras=await self.ras.ask(self._ranks.select((command.ask_ras,))))
        elif command.resend:
            self._reporter.resend()
        else:
            answer = await self._measuring.execute(command)
        return replace(answer, id=command.id)

    async def take_dumps(self, request: SaveDumps) -> list[Dump]:
        ranks = self._ranks.select(request.processes)
        return await asyncio.gather(*(self._inspector.dump(rank, request.force) for rank in ranks))

    async def _inspect(self, request: CollectEvidence) -> Answer:
        ranks = self._ranks.select(request.processes)
        found = await asyncio.gather(*(self._inspector.evidence(rank, request) for rank in ranks))
        now = self._clock()
        return Answer(
            statuses=tuple(map(self._reporter.status_of, ranks)),
            evidence=tuple(
                replace(with_exit_as_of(x, rank, now), hardware=self._extensions.hardware(rank.info, request.detail))
                for rank, (x, _) in zip(ranks, found, strict=True)
            ),
            sources=tuple({source.file: source for _, sources in found for source in sources}.values()),
        )

    async def _sample(self, ranks: list[Rank]) -> Answer:
        """Summarises the entries of a running job. Unless forced, the hook skips backends that are unsafe to read."""
        request = CollectEvidence((), max_entries=1 << 30, force=self._sample_legacy_nccl)
        readable = [
            rank
            for rank in ranks
            if not rank.is_silent and any(request.force or x.traits.safe_to_read_moving for x in rank.heartbeat.groups)
        ]
        found = await asyncio.gather(*(self._inspector.evidence(rank, request) for rank in readable))
        evidence = Evidence(0, {each.rank: each for each, _ in found})
        reading_s = max((rank.reading.reading_s for rank in readable if rank.reading), default=0.0)
        return Answer(digests=await asyncio.to_thread(digest, evidence), reading_s=reading_s)
