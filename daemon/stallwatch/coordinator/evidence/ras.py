"""Asks one rank of a job for NCCL's RAS status, once there is a verdict and only if the job has allowed it."""

import asyncio
from typing import NamedTuple

from stallwatch.coordinator.evidence.collector import ask_one
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.model.cluster import Command
from stallwatch.model.ras import RAS_DEADLINE_S
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Presence
from stallwatch.recorder.ras import notes_on

FILE = "nccl-ras.json"
_TRANSIT_S = 4.0


class RasEvidence(NamedTuple):
    """Notes for the incident, and NCCL's answer if it is usable."""

    notes: list[str]
    data: bytes = b""


async def ask_ras(job: JobAttempt, now: float) -> RasEvidence | None:
    """None if the job has not allowed it, or has no rank left that could ask."""
    able = (
        process
        for _, process in sorted(job.ranks.items())
        if process.identity.nccl_ras
        and process.presence(now) is Presence.WATCHED
        and not (process.status.ended or process.status.silent)
    )
    if (asker := next(able, None)) is None:
        return None
    answer = await ask_one(asker.agent, Command(ask_ras=asker.status.process), RAS_DEADLINE_S + _TRANSIT_S)
    if not (answer and answer.ras):
        return _failed("the agent did not answer")
    if answer.ras.problem:
        return _failed(answer.ras.problem)
    try:
        return RasEvidence(await asyncio.to_thread(notes_on, answer.ras.data), answer.ras.data)
    except ValueError as error:
        return _failed(str(error))


def _failed(problem: str) -> RasEvidence:
    return RasEvidence([f"There is nothing from NCCL RAS: {printable(problem, 200)}."])
