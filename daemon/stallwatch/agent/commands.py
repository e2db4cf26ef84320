"""Carries out the coordinator's commands: inspect, sample, dump, abort and resend."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from stallwatch.agent.extension import ExtensionRunner
from stallwatch.agent.inspection.evidence import with_exit_as_of
from stallwatch.agent.inspection.inspector import Inspector
from stallwatch.agent.ranks.state import Rank
from stallwatch.agent.ranks.table import RankTable
from stallwatch.agent.tasks import BackgroundTasks
from stallwatch.agent.uplink.reporter import Reporter
from stallwatch.diagnosis.digests import digest
from stallwatch.model.cluster import Answer, CollectEvidence, Command, Dump, SaveDumps
from stallwatch.model.evidence import Evidence
from stallwatch.model.ranks import name_ranks
from stallwatch.runtime.supervisor import Supervisor

log = logging.getLogger(__name__)

KILL_AFTER_S = 5.0  # the time between SIGTERM and SIGKILL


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
        tasks: BackgroundTasks,
        clock: Callable[[], float],
        sample_legacy_nccl: bool,
    ) -> None:
        self._ranks, self._inspector, self._reporter, self._extensions = ranks, inspector, reporter, extensions
        self._tasks, self._clock, self._sample_legacy_nccl = tasks, clock, sample_legacy_nccl
        self.has_aborted = False  # whether an abort has sent a signal to any rank

    async def execute(self, command: Command) -> Answer:
        answer = Answer()
        if command.look:
            answer = await self._inspect(command.look)
        elif command.sample:
            answer = await self._sample(self._ranks.select(command.sample.processes))
        elif command.save_dumps:
            wanted = set(command.save_dumps.send)
            answer = Answer(dumps=tuple(x for x in await self.take_dumps(command.save_dumps) if x.rank in wanted))
        elif command.abort:
            answer = Answer(not_permitted=self._abort(self._ranks.select(command.abort.processes)))
        elif command.read_stacks:
            ranks = self._ranks.select(command.read_stacks.processes)
            answer = Answer(stacks=tuple(await asyncio.gather(*map(self._inspector.stack, ranks))))
        elif command.resend:
            self._reporter.resend()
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

    def _abort(self, ranks: list[Rank]) -> tuple[int, ...]:
        """Sends SIGTERM now and SIGKILL later. Returns the ranks that the agent is not permitted to signal."""
        # A stopped process handles SIGTERM only after SIGCONT.
        forbidden = self._signal(ranks, signal.SIGTERM, signal.SIGCONT)
        self._tasks.start("aborting", self._kill_later([rank for rank in ranks if rank not in forbidden]))
        return tuple(sorted(rank.identity.rank for rank in forbidden))

    async def _kill_later(self, ranks: list[Rank]) -> None:
        await asyncio.sleep(KILL_AFTER_S)
        self._signal(ranks, signal.SIGKILL)

    def _signal(self, ranks: list[Rank], *signals: signal.Signals) -> list[Rank]:
        """Signals the ranks that still run. Returns those that the agent is not permitted to signal."""
        signalled, forbidden = [], []
        for rank in ranks:
            if rank.exit is None:
                try:
                    for number in signals:
                        rank.process.send_signal(number)
                    signalled.append(rank)
                except PermissionError:
                    forbidden.append(rank)
        if signalled:
            self.has_aborted = True
            log.info("abort: sent %s to %s", signals[0].name, _describe(signalled))
        if forbidden:
            log.warning(
                "abort: the agent is not permitted to end %s; run it as the job's user, or give it CAP_KILL",
                _describe(forbidden),
            )
        return forbidden


def _describe(ranks: Sequence[Rank]) -> str:
    """Such as 'ranks 0-3 of job train'. One command is always about one job."""
    return f"{name_ranks(sorted(rank.identity.rank for rank in ranks))} of job {ranks[0].identity.job}"
