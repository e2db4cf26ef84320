"""Announces what concerns a job in that job's own log, through the agents of its nodes."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from stallwatch.coordinator.evidence.collector import ask_each, keys_of, watched_by_agent
from stallwatch.coordinator.jobs.attempt import JobAttempt, RankProcess
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.coordinator.notify.notices import Delivery
from stallwatch.coordinator.notify.text import TextListener
from stallwatch.incidents.record import ActionRecord, IncidentRecord
from stallwatch.model.cluster import Command, ShortVerdict
from stallwatch.model.recovery import UNFINISHED, Outcome
from stallwatch.report.terminal import short_verdict_text
from stallwatch.runtime.supervisor import Supervisor

TASK_NAME = "job_log"
SHORT_VERDICT_S = 2.0
MAX_QUEUED = 256  # for one job
MAX_GREETED = 4096


class JobLog(TextListener):
    """Sends each message to one node of the job, so that it is printed once. A job's messages keep their order."""

    def __init__(self, registry: Registry, supervisor: Supervisor, clock: Callable[[], float]) -> None:
        # Set where the coordinator's own standard error is the job's log, as under `stallwatch run`.
        self.write_own: Callable[[str], None] | None = None
        self._registry, self._supervisor, self._clock = registry, supervisor, clock
        self._queues: dict[str, deque[Callable[[], Awaitable[object]]]] = {}
        self._senders: dict[str, asyncio.Task[None]] = {}
        self._greeted: deque[str] = deque(maxlen=MAX_GREETED)
        supervisor.add_task(TASK_NAME)

    def greet(self, job: JobAttempt, text: str) -> None:
        """Says that the job is watched. Processes that form one job after another are told only the first time."""
        if (first := job.ranks[min(job.ranks)].basics.process) not in self._greeted:
            self._greeted.append(first)
            self.tell(job.id, text)

    def tell(self, job_id: str | None, text: str, key: str = "") -> None:
        if self.write_own:
            self.write_own(text)
        elif job_id:
            known = self._ranks_of(job_id)  # the job may be forgotten before the message's turn comes
            delivery = Delivery(text, key or secrets.token_hex(8), lambda: self._ranks_of(job_id) or known, self._clock)
            self._queue(job_id, delivery.run)

    def on_adopted(self, record: IncidentRecord) -> None:
        """A coordinator that stopped in the middle of an incident may not have told the job yet."""
        ending = record.ending if record.ending and record.ending.outcome in UNFINISHED else None
        if record.unfinished or ending:
            self.on_incident(record)
        if ending:
            super().on_action(record, ending.with_changes(outcome=Outcome.STARTED, detail=""))

    def on_incident(self, record: IncidentRecord) -> None:
        super().on_incident(record)
        self._share(record, short_verdict_text(record))

    def on_action(self, record: IncidentRecord, action: ActionRecord) -> None:
        if action == record.ending and action.outcome is Outcome.STARTED:
            self._share(record, short_verdict_text(record))
        super().on_action(record, action)

    def on_resolved(self, record: IncidentRecord) -> None:
        super().on_resolved(record)
        self._share(record, "")

    async def flush(self, deadline_s: float, job_id: str | None = None) -> None:
        """Waits until the messages for one job, or for all, have been sent."""
        if senders := [task for each, task in self._senders.items() if job_id in (None, each)]:
            await asyncio.wait(senders, timeout=deadline_s)

    def stop(self) -> None:
        for task in self._senders.values():
            task.cancel()

    def _ranks_of(self, job_id: str) -> list[RankProcess]:
        return [job.ranks[x] for job in reversed(self._registry.attempts(job_id)) for x in sorted(job.ranks)]

    def _share(self, record: IncidentRecord, text: str) -> None:
        """Every node gets the short verdict, because each has a launcher that prints a summary."""
        if job := self._attempt_of(record):
            culprits = () if record.undecided and len(record.culprits) == job.world_size else record.culprit_ranks
            blamed, commands = set(culprits), []
            for agent, processes in watched_by_agent(job.ranks.values(), self._clock()).items():
                named = keys_of(each for each in processes if each.identity.rank in blamed)
                commands.append((agent, Command(short_verdict=ShortVerdict(keys_of(processes), text, named))))
            self._queue(job.id, partial(ask_each, commands, SHORT_VERDICT_S))

    def _attempt_of(self, record: IncidentRecord) -> JobAttempt | None:
        """The latest attempt that had started when the fault happened. The launcher may have started another since."""
        attempts = self._registry.attempts(record.job_id or "")
        began_at = self._clock() - (time.time() - record.began_at.timestamp() if record.began_at else 0.0)
        return next((job for job in reversed(attempts) if job.first_start <= began_at), next(iter(attempts), None))

    def _queue(self, job_id: str, send: Callable[[], Awaitable[object]]) -> None:
        self._queues.setdefault(job_id, deque(maxlen=MAX_QUEUED)).append(send)
        if job_id not in self._senders:
            self._senders[job_id] = asyncio.create_task(self._send_queued(job_id))

    async def _send_queued(self, job_id: str) -> None:
        try:
            while self._queues[job_id]:
                await self._queues[job_id].popleft()()
        except Exception as error:
            self._supervisor.note_failure(TASK_NAME, error)
        finally:
            del self._queues[job_id], self._senders[job_id]
