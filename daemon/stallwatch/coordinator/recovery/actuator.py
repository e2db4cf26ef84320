"""The interface for one way of telling a scheduler, or the operator, what should be done with a job."""

from collections.abc import Sequence
from typing import NamedTuple

from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.recovery import Action, ActionKind, Outcome


class Result(NamedTuple):
    """How an action turned out, with a sentence for people."""

    outcome: Outcome
    detail: str

    @classmethod
    def of_all(cls, results: Sequence["Result"]) -> "Result":
        is_done = all(each.outcome is Outcome.DONE for each in results)
        return cls(Outcome.DONE if is_done else Outcome.FAILED, " ".join(each.detail for each in results))


class Actuator:
    """One step that is taken before a job's ranks are ended. `job` is None if it has ended while we were down."""

    kind: ActionKind

    def applies(self, record: IncidentRecord, job: JobAttempt | None) -> bool:
        raise NotImplementedError

    async def apply(self, record: IncidentRecord, job: JobAttempt | None) -> Result:
        """Must end in limited time. It is called again if the coordinator was restarted, and must not act twice."""
        raise NotImplementedError


def needs_scheduler(record: IncidentRecord, job: JobAttempt | None) -> bool:
    """False where the job's launchers will restart it by themselves, which is quicker."""
    restarts = job is not None and all(process.identity.restarts_left > 0 for process in job.ranks.values())
    return not (restarts and record.action is Action.RETRY)
