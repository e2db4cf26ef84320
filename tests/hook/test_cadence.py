"""When a hook sends heartbeats, and what the agent makes of rare ones. All on a fake clock."""

import random
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from stallwatch.agent.ranks.state import SILENT_AFTER_S, Rank
from stallwatch.hook.cadence import LOOK_EVERY_S, MAX_USUAL_PAUSE_S, Cadence
from stallwatch.hook.checkpoints import CheckpointTime
from stallwatch.model.cluster import STILL_AFTER_S, RankIdentity
from stallwatch.model.heartbeat import HEARTBEAT_S, Heartbeat, RecorderStatus, SequenceCounter
from stallwatch.model.thread_usage import ThreadUsage
from stallwatch.model.vocabulary import Phase
from tests.support.scenes import group

GROUP = replace(group(2, "nccl"), timeout_s=600.0)


def heartbeats(issued_by, until, may_be_rare=True, seed=0):
    """The time and the heartbeat, for a rank that has issued `issued_by(now)` collectives. One is always open."""
    cadence, now, seen = Cadence(0.0), 0.0, None
    cadence.may_be_rare = may_be_rare
    cadence._random.seed(seed)
    while now < until:
        before, seen = seen, issued_by(now)
        cadence.note_look(now, seen != before)
        if now >= cadence.send_at:
            timing = cadence.note_heartbeat(now)
            state = (GROUP,), (SequenceCounter(seen),), (RecorderStatus("nccl", 0, seen, seen - 1),)
            beat = Heartbeat(Phase.RUNNING, 1, True, *state)
            yield now, replace(beat, still_s=timing.still_s, next_in_s=timing.next_in_s, is_extra=timing.is_extra)
        assert cadence.look_at() > now
        now = cadence.look_at()


def steps(step_s, stop_at=1e9):
    return lambda now: int(min(now, stop_at) / step_s)


def watched(beats, cpu_share=0.0):
    """The agent's rank, a few times a second."""
    clock = SimpleNamespace(now=0.0)
    usage = {"main_thread_usage": lambda now: ThreadUsage(now, cpu_share * now, 0)}
    rank = Rank(
        SimpleNamespace(key="key", age_s=0.0, is_stopped=bool, **usage),
        RankIdentity("id", "job", 0, 2),
        lambda: clock.now,
    )
    for at, beat in beats:
        while clock.now + 0.4 < at:
            clock.now += 0.4
            rank.check_for_work({}, None)
            yield clock.now, rank
        clock.now = at
        rank.on_heartbeat(beat)
        yield at, rank


@pytest.mark.parametrize("step_s", [0.01, 0.2, 0.7, 2.0, 3.5])
def test_a_moving_rank_sends_a_heartbeat_about_every_four_seconds(step_s):
    late = [beat for at, beat in heartbeats(steps(step_s), 1100) if at > 100]
    assert 230 < len(late) < 270
    assert not any(beat.is_extra or beat.still_s for beat in late)


@pytest.mark.parametrize("seed", range(20))
def test_a_stop_is_told_at_once_and_then_twice_a_second(seed):
    stop_at = random.Random(seed).uniform(1, 300)
    beats = list(heartbeats(steps(0.05, stop_at), stop_at + 20, seed=seed))
    stopped = [at for at, beat in beats if beat.still_s]
    assert stopped[0] - stop_at <= LOOK_EVERY_S + STILL_AFTER_S + 1e-6
    assert max(late - early for early, late in pairwise(stopped)) <= HEARTBEAT_S + 1e-6
    status = next(rank.status() for at, rank in watched(beats) if at >= stopped[0])
    assert status.waiting and STILL_AFTER_S - 1e-6 <= status.still_s <= stopped[0] - stop_at + 0.05


@pytest.mark.parametrize("step_s", [1.0, 3.0, 30.0])
def test_a_stop_after_long_steps_is_told_once_it_is_longer_than_they_are(step_s):
    told_at = next(at for at, beat in heartbeats(steps(step_s, 300), 400) if at > 300 and beat.still_s)
    assert told_at - 300 <= min(1.5 * (step_s + LOOK_EVERY_S), MAX_USUAL_PAUSE_S) + LOOK_EVERY_S


def test_a_rank_that_moves_again_says_so_at_once():
    beats = heartbeats(lambda now: int(20 * (now if now > 130 else min(now, 100))), 140)
    at, beat = next(each for each in beats if each[0] > 130 + LOOK_EVERY_S or each[1].counters[0].issued > 2000)
    assert at <= 130 + LOOK_EVERY_S and not beat.still_s


def test_regular_heartbeats_are_a_fair_sample_of_time():
    """The rank rests for a tenth of its time, and most of its heartbeats are sent then."""
    beats = [x for x in heartbeats(lambda now: int(20 * min(now, now // 300 * 300 + 270)), 30_000) if x[0] > 100]
    resting = [at % 300 > 270 for at, beat in beats if not beat.is_extra]
    assert sum(resting) / len(resting) == pytest.approx(0.1, abs=0.01)
    assert sum(at % 300 > 270 for at, _ in beats) / len(beats) > 0.3
    *_, (_, rank) = watched(beats)
    assert rank.status().pace.beats == pytest.approx(len(resting), abs=2)


def test_an_older_agent_gets_two_regular_heartbeats_a_second():
    beats = list(heartbeats(steps(0.05, 200), 300, may_be_rare=False))
    assert max(late - early for (early, _), (late, _) in pairwise(beats)) <= 1.5 * HEARTBEAT_S + 1e-6
    assert not any(beat.is_extra for _, beat in beats)


@pytest.mark.parametrize("step_s", [0.05, 3.5])
def test_between_rare_heartbeats_a_rank_is_neither_silent_nor_idle(step_s):
    """On a GPU, some work is unfinished in nearly every heartbeat. It must not seem to be stuck until the next."""
    statuses = [rank.status() for at, rank in watched(heartbeats(steps(step_s), 400)) if at > 100]
    assert not any(status.silent or status.idle_s for status in statuses)
    assert max(status.waited_s for status in statuses) < step_s


@pytest.mark.parametrize(("next_in_s", "silent_after_s"), [(0.0, SILENT_AFTER_S), (4.0, 6.0), (1e9, 10.5)])
def test_a_rank_is_silent_once_it_has_missed_the_heartbeat_that_it_announced(next_in_s, silent_after_s):
    beats = [(0.0, Heartbeat(next_in_s=next_in_s)), (60.0, Heartbeat())]
    assert next(at for at, rank in watched(beats) if rank.is_silent) == pytest.approx(silent_after_s + 0.2, abs=0.25)


def save_checkpoint():
    return [sys._getframe()]


@pytest.mark.parametrize(("every_s", "takes_s"), [(0.7, 0.1), (30.0, 9.0), (200.0, 40.0)])
def test_the_time_of_checkpoints_is_measured_closely_although_heartbeats_are_rare(every_s, takes_s):
    checkpoints, saving = CheckpointTime(0.0), save_checkpoint()
    checkpoints._random.seed(0)
    for look in range(8000):
        now = look * LOOK_EVERY_S + 0.01
        if now >= checkpoints.sample_at or not look % 16:
            checkpoints.sample(now, saving if now % every_s < takes_s else [])
    assert checkpoints.seconds / now == pytest.approx(takes_s / every_s, abs=0.015)
