"""What the entries of a GPU backend seem to say, where the host is ahead of them or has stopped reporting."""

from dataclasses import replace

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.model.collectives import Call, Entry, Shape
from stallwatch.model.frames import Frame
from stallwatch.model.vocabulary import Phase
from tests.support.scenes import OWN_ERROR, group, live, rank

GPUS = group(3, "nccl2")
REDUCE = ["all_reduce"]
PIPELINE = """\
def train():
    for step in range(9):
        if rank > 0:
            recv()
        if rank < 2 and has_output():
            send()
        all_reduce()
"""


def exiting(number, **facts):
    """Its exit report was taken before the backend had marked its last collective as finished."""
    return rank(number, GPUS, 4, REDUCE, phase=Phase.EXITING, **facts)


def test_a_crashed_rank_that_is_slow_to_exit_is_shown_where_it_raised():
    crashed = exiting(1, failure=replace(OWN_ERROR, uncaught=True))
    verdict = diagnose(live(rank(0, GPUS, 5, REDUCE), crashed, rank(2, GPUS, 5, REDUCE)))
    assert (verdict.cause, verdict.reason, list(verdict.culprit_ranks)) == ("stalled", "exception", [1])
    assert "all_reduce #6" in verdict.summary


def test_ranks_that_have_finished_and_are_slow_to_exit_are_not_stuck():
    assert diagnose(live(*map(exiting, range(3)))) is None


def test_an_exiting_rank_still_waits_for_a_rank_that_has_not_called_its_collective():
    verdict = diagnose(live(exiting(0), rank(1, GPUS, 4), exiting(2)))
    assert (verdict.cause, list(verdict.culprit_ranks)) == ("stalled", [1])


def stage(number, transfers, finished_last):
    """Three whole steps, and then one in which rank 1 calls no send and only `finished_last` transfers finish."""
    entries = []
    for step in range(1, 5):
        for index, (name, peer, line) in enumerate(transfers):
            if (number, step, name) != (1, 4, "send"):
                call, frames = Call(name, (Shape((4,)),), (Shape((4,)),), "float32", peer), train_at(line)
                entries.append(Entry(0, len(entries) + 1, call, step < 4 or index < finished_last, frames=frames))
        entries.append(Entry(0, step, Call("all_reduce"), step < 4, frames=train_at(7)))
    return replace(rank(number, GPUS), entries=tuple(entries))


def train_at(line):
    return (Frame("/srv/train.py", line, "train"),)


@pytest.fixture
def skipped_send():
    ranks = stage(0, [("send", 1, 6)], 1), stage(1, [("recv", 0, 4), ("send", 2, 6)], 1), stage(2, [("recv", 1, 4)], 0)
    return diagnose(live(*ranks, sources={"/srv/train.py": PIPELINE}))


def test_a_rank_in_a_cycle_is_shown_in_the_operation_that_blocks_its_gpu(skipped_send):
    assert list(skipped_send.culprit_ranks) == [1]
    assert [(side.ranks, side.action.split()[0]) for side in skipped_send.sides] == [
        ((1,), "all_reduce"),
        ((2,), "recv"),
    ]


def test_a_stage_is_not_said_to_have_missed_a_branch_that_it_has_just_taken(skipped_send):
    assert skipped_send.quotes
    assert 3 not in [quote.place.line for quote in skipped_send.quotes]
