"""A short run of benchmarks/replay.py: recordings with longer waits and jitter, through a job's state machine."""

import asyncio
import contextlib
import dataclasses
import random

from benchmarks import replay
from benchmarks.replayed.playback import Player
from benchmarks.replayed.recording import Recording
from tests.scenarios.table import BY_NAME


def test_healthy_jobs_get_no_incident_and_the_faulty_ones_between_them_do():
    result = asyncio.run(replay.replay(hours=1, seed=0, hours_per_fault=0.4))
    assert (result.false_alarms, result.missed) == ([], [])
    assert result.faults and result.counts["inspections that gave a verdict"]


def test_a_long_wait_is_healthy_only_while_the_late_rank_works():
    async def verdict(works):
        job = Recording("gloo", BY_NAME["work_on_the_training_thread"])
        wait = next(each for each in job.waits if each.working == {1})
        job.waits = [dataclasses.replace(wait, longest_s=200, working=wait.working if works else frozenset())]
        async with contextlib.aclosing(Player()) as player:
            return await player.play(job, random.Random(0))

    assert asyncio.run(verdict(works=True)) is None
    assert asyncio.run(verdict(works=False)).cause == "stalled"
