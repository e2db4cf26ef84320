"""Ends the ranks of a job. The abort is recorded and announced before any signal is sent, and its outcome after."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from stallwatch.coordinator.evidence.collector import ANSWER_S, ask_one, keys_of, watched_by_agent
from stallwatch.coordinator.incidents import IncidentManager
from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt, RankProcess
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.coordinator.notify.job_log import JobLog
from stallwatch.incidents.record import ActionKind, ActionRecord, Outcome, now
from stallwatch.model.cluster import Abort, Command
from stallwatch.model.ranks import name_ranks

log = logging.getLogger(__name__)

ANNOUNCE_S = 5.0  # the longest that an abort waits for its announcement to reach the job's log
RETRY_EVERY_S = 2.0
GIVE_UP_S = 86400.0
MAX_UNFINISHED = 4096


@dataclass(eq=False)
class _Abort:
    """An abort that has started, and the ranks that have not been sent a signal yet."""

    incident: str
    action: ActionRecord
    give_up_at: float
    remaining: dict[str, int]  # process -> rank
    not_permitted: set[int] = field(default_factory=set)


class Aborter:
    """Carries out aborts. A node that was unreachable is told when it returns, even if its job has restarted since."""

    def __init__(
        self, registry: Registry, incidents: IncidentManager, job_log: JobLog, clock: Callable[[], float]
    ) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self._registry, self._incidents, self._job_log, self._clock = registry, incidents, job_log, clock
        self._unfinished: list[_Abort] = []

    async def abort(self, job: JobAttempt, incident: str) -> None:
        """Starts the incident's abort, or continues one that an earlier coordinator has started."""
        actions = self._incidents.repository.records[incident].actions
        action = next((each for each in actions if each.action is ActionKind.ABORT), None)
        action = action or ActionRecord(action=ActionKind.ABORT, time=now(), outcome=Outcome.STARTED, detail="")
        live = {process.status.process: rank for rank, process in job.ranks.items() if not process.status.ended}
        abort = _Abort(incident, action, self._clock() + GIVE_UP_S, live)
        await self._note(abort, Outcome.STARTED, "")
        await self._job_log.flush(ANNOUNCE_S, job.id)
        if not await self._send(abort):
            self._unfinished = [*self._unfinished[1 - MAX_UNFINISHED :], abort]

    async def run(self) -> None:
        while True:
            await asyncio.sleep(RETRY_EVERY_S)
            await asyncio.gather(*map(self._retry, list(self._unfinished)))

    async def _retry(self, abort: _Abort) -> None:
        record = self._incidents.repository.records.get(abort.incident)
        is_wanted = record is not None and not record.resolved_at and self._clock() < abort.give_up_at
        if (not is_wanted or await self._send(abort)) and abort in self._unfinished:
            self._unfinished.remove(abort)

    async def _send(self, abort: _Abort) -> bool:
        """Tells every agent that can be reached. Returns whether all have been told."""

        async def tell(agent: AgentConnection, processes: list[RankProcess]) -> None:
            if answer := await ask_one(agent, Command(abort=Abort(keys_of(processes))), ANSWER_S):
                told = {abort.remaining.pop(key) for key in keys_of(processes)}
                abort.not_permitted |= told.intersection(answer.not_permitted)

        known = filter(None, map(self._registry.processes.get, abort.remaining))
        await asyncio.gather(*(tell(*each) for each in watched_by_agent(known, self._clock()).items()))
        outcome, details = Outcome.DONE, []
        if abort.not_permitted:
            outcome = Outcome.FAILED
            details.append(f"The agent is not permitted to send signals to {name_ranks(abort.not_permitted)}.")
        if abort.remaining:
            outcome = Outcome.INCOMPLETE
            details.append(f"No agent answers for {name_ranks(abort.remaining.values())}; it is told when it returns.")
        if (outcome, " ".join(details)) != (abort.action.outcome, abort.action.detail):
            await self._note(abort, outcome, " ".join(details))
        return not abort.remaining

    async def _note(self, abort: _Abort, outcome: Outcome, detail: str) -> None:
        self.outcomes[outcome] += outcome is Outcome.STARTED or outcome is not abort.action.outcome
        abort.action = abort.action.with_changes(outcome=outcome, detail=detail)
        log.debug("abort for incident %s: %s. %s", abort.incident, outcome, detail)
        await self._incidents.note_action(abort.incident, abort.action)
