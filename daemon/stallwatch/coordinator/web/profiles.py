"""Takes a profile of a job because a user has asked for one, and saves it with its report."""

import asyncio
import json
import math

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.monitor.driver import SAVING_S, JobMonitor
from stallwatch.coordinator.speed.detector import job_profile
from stallwatch.coordinator.speed.view import profile_view
from stallwatch.incidents.files import PROFILE, PROFILES, REPORT
from stallwatch.model.incident import Document
from stallwatch.model.steps import MAX_PROFILE_S, MIN_PROFILE_S
from stallwatch.report.html import render_profile

USUAL_S = 5.0


async def take_profile(coordinator: Coordinator, monitor: JobMonitor, seconds: float) -> Document | None:
    """With 0 seconds, it takes about five, in whole steps. Returns None if no rank has answered."""
    job, detectors = monitor.job, monitor.detectors
    step_s = max(detectors.speed.rate.step_s(), 0.001)
    seconds = min(max(seconds or step_s * math.ceil(USUAL_S / step_s), MIN_PROFILE_S), MAX_PROFILE_S)
    ranks = await detectors.measurer.profile(seconds)
    statuses = {rank: process.status for rank, process in job.ranks.items()}
    profile = job_profile(ranks, statuses, detectors.speed.rate, coordinator.now())
    if profile is None:
        return None
    view = await asyncio.to_thread(profile_view, profile, statuses, job.world_size)
    document = {"job": job.name, "job_id": job.id, **view}
    repository = coordinator.incidents.repository
    name = await repository.reserve(PROFILES)

    def save() -> None:
        repository.store.write(PROFILES, name, PROFILE, json.dumps(document).encode())
        repository.store.write(PROFILES, name, REPORT, render_profile(document).encode())

    try:
        await coordinator.speed_disk.run(save, SAVING_S)
    except OSError as error:
        return {**document, "report": None, "problem": repository.note_write_failure(error)}
    return {**document, "report": str(repository.store.folder(PROFILES, name).absolute() / REPORT), "problem": None}
