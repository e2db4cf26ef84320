"""The coordinator's side of the actions in Slurm: each picks an agent of the job, and has it do the work."""

from collections.abc import Callable

from stallwatch.coordinator.evidence.collector import ask_one, keys_of, watched_by_agent
from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt, RankProcess
from stallwatch.coordinator.recovery.actuator import Actuator, Result, needs_scheduler
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.cluster import Command, SlurmRequest
from stallwatch.model.recovery import Action, ActionKind, Outcome
from stallwatch.schedulers.slurm.control import REQUEST_S

MAX_AGENTS_TRIED = 3
_Agents = list[tuple[AgentConnection, list[RankProcess]]]


class _SlurmActuator(Actuator):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock

    def applies(self, record: IncidentRecord, job: JobAttempt | None) -> bool:
        return bool(self._agents(record, job))

    async def apply(self, record: IncidentRecord, job: JobAttempt | None) -> Result:
        for each in self._agents(record, job)[:MAX_AGENTS_TRIED]:
            if result := await self._ask(record, *each):
                return result
        return Result(Outcome.FAILED, "No agent of the job answers.")

    def _agents(self, record: IncidentRecord, job: JobAttempt | None) -> _Agents:
        """Those that offer this action, with the healthy nodes first."""
        in_slurm = [x for x in job.ranks.values() if x.identity.slurm_job] if job else []
        agents = [x for x in watched_by_agent(in_slurm, self._clock()).items() if self.kind in x[0].state.slurm_actions]
        return sorted(agents, key=lambda each: each[0].name in record.faulty_nodes)

    async def _ask(self, record: IncidentRecord, agent: AgentConnection, ranks: list[RankProcess]) -> Result | None:
        note = f"stallwatch: {record.action} after incident {record.id} ({record.cause})"
        request = SlurmRequest(keys_of(ranks), self.kind.value, note, record.faulty_nodes)
        answer = await ask_one(agent, Command(slurm=request), REQUEST_S + 2)
        return Result(Outcome.DONE if answer.succeeded else Outcome.FAILED, answer.detail) if answer else None


class SlurmNote(_SlurmActuator):
    """Puts the incident and its action into the job's comment."""

    kind = ActionKind.SLURM_NOTE


class SlurmRequeue(_SlurmActuator):
    """Requeues the job, without its faulty nodes."""

    kind = ActionKind.SLURM_REQUEUE

    def applies(self, record: IncidentRecord, job: JobAttempt | None) -> bool:
        return record.action is not Action.STOP and needs_scheduler(record, job) and super().applies(record, job)


class SlurmDrain(_SlurmActuator):
    """Drains the faulty nodes. Each is drained by its own agent, and only if that finds it unfit."""

    kind = ActionKind.SLURM_DRAIN

    async def apply(self, record: IncidentRecord, job: JobAttempt | None) -> Result:
        results = [
            await self._ask(record, agent, ranks) or Result(Outcome.FAILED, f"{agent.name} does not answer.")
            for agent, ranks in self._agents(record, job)
        ]
        return Result.of_all(results or [Result(Outcome.FAILED, "No agent of the faulty nodes answers.")])

    def _agents(self, record: IncidentRecord, job: JobAttempt | None) -> _Agents:
        agents = super()._agents(record, job)
        return [each for each in agents if each[0].name in record.faulty_nodes and each[0].state.fitness.faults]
