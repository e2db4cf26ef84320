"""Acts on an incident: tells whatever runs the job, and then ends its ranks.

Each action is recorded and announced before it is taken, and its outcome after. So the record says what is left to do,
and a new coordinator goes on where its predecessor stopped.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from stallwatch.coordinator.evidence.collector import ANSWER_S, ask_one, keys_of, watched_by_agent
from stallwatch.coordinator.incidents import IncidentManager
from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt, RankProcess
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.notify.job_log import JobLog
from stallwatch.coordinator.notify.notices import NOTICE_S
from stallwatch.coordinator.recovery.actuator import Actuator, Result
from stallwatch.incidents.record import ActionRecord, IncidentRecord, now
from stallwatch.model.cluster import Abort, Command
from stallwatch.model.ranks import name_ranks
from stallwatch.model.recovery import ENDS_RANKS, UNFINISHED, Action, ActionKind, Outcome
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Cause

log = logging.getLogger(__name__)

# The longest that an action waits for its announcement to reach the job's log. A second node can be tried by then.
ANNOUNCE_S = NOTICE_S + 2
RETRY_EVERY_S = 2.0
GIVE_UP_S = 86400.0
MAX_UNFINISHED = 4096


@dataclass(eq=False)
class _Ending:
    """A job that is being ended, and the ranks whose agents have not been told yet."""

    incident: str
    job_id: str
    action: ActionRecord
    order: Abort
    give_up_at: float
    remaining: dict[str, RankProcess]  # by key. They are kept here, as the registry forgets a job that has ended.
    had_ended: bool
    unreported: set[int] = field(default_factory=set)  # ranks that no agent has told us of
    not_permitted: set[int] = field(default_factory=set)


class Executor:
    """Carries out `abort` and `recover`. A node that was unreachable is told when it returns."""

    def __init__(
        self, registry: Registry, incidents: IncidentManager, job_log: JobLog, clock: Callable[[], float]
    ) -> None:
        self.actuators: list[Actuator] = []  # in the order in which they act
        self._registry, self._incidents, self._job_log, self._clock = registry, incidents, job_log, clock
        self._records = incidents.repository
        self._unfinished: list[_Ending] = []
        self._in_progress = 0

    async def end_job(self, job: JobAttempt, incident: str, policy: Policy) -> None:
        """Starts what the policy asks for, or continues what an earlier coordinator has started."""
        self._in_progress += 1
        try:
            await self._end_job(job, self._records.records[incident], policy)
        finally:
            self._in_progress -= 1

    async def finish(self, deadline_s: float) -> None:
        """Waits for the actions in progress. A requeue also ends a coordinator that runs inside the job."""
        until = self._clock() + deadline_s
        while self._in_progress and self._clock() < until:
            await asyncio.sleep(0.05)

    async def settle_abandoned(self, incident: str) -> None:
        """Completes the actions of an incident whose job has ended while no coordinator was running."""
        if (record := self._records.records.get(incident)) is None or not record.ending:
            return
        if record.ending.outcome not in UNFINISHED:
            return
        await self._tell_schedulers(incident, None)
        for action in self._records.records.get(incident, record).actions:
            if action.outcome in UNFINISHED and action.action in ENDS_RANKS:
                await self._note(incident, action, Result(Outcome.INCOMPLETE, "No agent reports the job any more."))
            elif action.outcome in UNFINISHED:
                why = "stallwatch was restarted and the job is gone, so it is not known whether this took effect."
                await self._note(incident, action, Result(Outcome.FAILED, why))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(RETRY_EVERY_S)
            await asyncio.gather(*map(self._retry, list(self._unfinished)))

    async def _end_job(self, job: JobAttempt, record: IncidentRecord, policy: Policy) -> None:
        # A record from an earlier release has no action.
        kind = ActionKind(record.action.value) if policy.recover and isinstance(record.action, Action) else None
        action = record.ending or await self._start(record.id, kind or ActionKind.ABORT)
        is_recovery = action.action is not ActionKind.ABORT
        # A recovery also concerns the launchers and the exit statuses of nodes whose ranks have ended.
        ranks = {x.basics.process: x for x in job.ranks.values() if is_recovery or not x.basics.ended}
        order = Abort((), str(action.action) if is_recovery else "", policy.recovery.grace)
        had_ended = record.ending is None and not job.has_live_ranks()
        ending = _Ending(record.id, job.id, action, order, self._clock() + GIVE_UP_S, ranks, had_ended)
        # After a crash, a rank that turns up may well be of the next attempt.
        if len(job.ranks) < job.world_size and record.cause is not Cause.EXITED:
            ending.unreported = set(range(job.world_size)) - job.ranks.keys()
        await self._job_log.flush(ANNOUNCE_S, job.id)
        if action.outcome in UNFINISHED:
            await self._tell_schedulers(record.id, job)
        elif not job.has_live_ranks():
            return
        if not await self._send(ending):
            self._unfinished = [*self._unfinished[1 - MAX_UNFINISHED :], ending]

    async def _tell_schedulers(self, incident: str, job: JobAttempt | None) -> None:
        """One that fails does not hold up the others, nor the end of the job."""
        for actuator in self.actuators:
            record = self._records.records.get(incident)
            if record is None or record.ending is None or record.ending.action is ActionKind.ABORT:
                return
            earlier = next((each for each in record.actions if each.action is actuator.kind), None)
            if (earlier and earlier.outcome not in UNFINISHED) or not actuator.applies(record, job):
                continue
            action = earlier or await self._start(incident, actuator.kind)
            try:
                result = await actuator.apply(self._records.records.get(incident, record), job)
            except Exception as error:
                log.exception("%s has failed for incident %s", actuator.kind, incident)
                result = Result(Outcome.FAILED, f"stallwatch had an internal error, {type(error).__name__}.")
            await self._note(incident, action, result)

    async def _retry(self, ending: _Ending) -> None:
        self._add_ranks_that_turned_up(ending)
        if watched_by_agent(self._processes_of(ending), self._clock()):
            await self._job_log.flush(ANNOUNCE_S, ending.job_id)  # the announcement may have waited for this node too
        record = self._records.records.get(ending.incident)
        is_wanted = record is not None and not record.resolved_at and self._clock() < ending.give_up_at
        if is_wanted and not ending.remaining:
            return
        if (not is_wanted or await self._send(ending)) and ending in self._unfinished:
            self._unfinished.remove(ending)

    async def _send(self, ending: _Ending) -> bool:
        """Tells every agent that can be reached. Returns whether all have been told."""

        async def tell(agent: AgentConnection, processes: list[RankProcess]) -> None:
            order = replace(ending.order, processes=keys_of(processes))
            if answer := await ask_one(agent, Command(abort=order), ANSWER_S):
                told = {ending.remaining.pop(key).identity.rank for key in order.processes}
                ending.not_permitted |= told.intersection(answer.not_permitted)

        known = self._processes_of(ending)
        await asyncio.gather(*(tell(*each) for each in watched_by_agent(known, self._clock()).items()))
        for process in [*known, *ending.remaining.values()]:
            if process.basics.ended:  # its agent may have left with it, as `stallwatch run` does
                ending.remaining.pop(process.basics.process, None)
        outcome, details = Outcome.DONE, ["Its ranks had already ended."] * ending.had_ended
        if ending.unreported:
            details.append(f"No agent has reported {name_ranks(ending.unreported)}.")
        if ending.not_permitted:
            outcome = Outcome.FAILED
            details.append(f"The agent is not permitted to send signals to {name_ranks(ending.not_permitted)}.")
        if ending.remaining:
            outcome = Outcome.INCOMPLETE
            ranks = name_ranks([process.identity.rank for process in ending.remaining.values()])
            details.append(f"No agent answers for {ranks}; it is told when it returns.")
        ending.action = await self._note(ending.incident, ending.action, Result(outcome, " ".join(details)))
        return not (ending.remaining or ending.unreported)

    def _add_ranks_that_turned_up(self, ending: _Ending) -> None:
        """A node that was away when this coordinator started may return after the rest of its job has ended."""
        record = self._records.records.get(ending.incident)
        if not (ending.unreported and record and record.began_at):
            return
        began_at = self._clock() - (time.time() - record.began_at.timestamp())
        for job in self._registry.attempts(ending.job_id):
            for rank in ending.unreported & job.ranks.keys():
                if job.ranks[rank].started_at < began_at:
                    ending.unreported.remove(rank)
                    ending.remaining[job.ranks[rank].basics.process] = job.ranks[rank]

    def _processes_of(self, ending: _Ending) -> list[RankProcess]:
        return list(filter(None, map(self._registry.processes.get, ending.remaining)))

    async def _start(self, incident: str, kind: ActionKind) -> ActionRecord:
        action = ActionRecord(action=kind, time=now(), outcome=Outcome.STARTED, detail="")
        await self._incidents.note_action(incident, action)
        return action

    async def _note(self, incident: str, action: ActionRecord, result: Result) -> ActionRecord:
        changed = action.with_changes(outcome=result.outcome, detail=printable(result.detail, 1000))
        if changed != action:
            log.debug("%s for incident %s: %s. %s", action.action, incident, changed.outcome, changed.detail)
            await self._incidents.note_action(incident, changed)
        return changed
