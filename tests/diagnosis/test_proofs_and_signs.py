"""What is called proven, and which signs single out a rank on NCCL. Each rule stands beside a case that lacks it."""

from dataclasses import replace
from signal import SIGABRT, SIGKILL, SIGTERM

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.model.collectives import Entry, GroupState, Root
from stallwatch.model.evidence import Exit, RankEvidence, Thread, Wait
from stallwatch.model.frames import Frame
from stallwatch.model.vocabulary import BackendError, WaitKind
from tests.support.scenes import at, blocked_in_transfer, group, live, rank, with_state

TWO, THREE, GPUS = group(2), group(3), group(3, "nccl2")
REDUCE = ["all_reduce"]
DISPATCH = (Frame("/site-packages/deep_ep/buffer.py", 9, "dispatch"), *at(5))


def waiting(number, world=GPUS, **facts):
    return rank(number, world, 5, REDUCE, **facts)


def receiving(number, **facts):
    return blocked_in_transfer(number, TWO, "recv", 1 - number, **facts)


def dead(number, signal, error=BackendError.NONE):
    return with_state(waiting(number, exit=Exit(-1, signal), current=False), error=error)


def broadcasting(number, root):
    return with_state(rank(number, GPUS, 0, ["broadcast"]), roots=(Root(1, "broadcast", root),))


def mismatched(world):
    return [waiting(0, world), waiting(1, world), rank(2, world, 5, ["broadcast"])]


CASES = {
    "a cycle of observed calls": ([receiving(0), receiving(1)], ("deadlock", [0, 1], True)),
    "one of its waits is a guess": (
        [receiving(0), replace(receiving(1), wait=replace(receiving(1).wait, observed=False))],
        ("deadlock", [0, 1], False),
    ),
    "any other thread could end it": (
        [receiving(0), receiving(1, threads=(Thread("timer", (), False),))],
        ("deadlock", [0, 1], False),
    ),
    "its peer has already posted the other half": (
        [receiving(0, earlier=[("send", 1)]), receiving(1)],
        ("deadlock", [0, 1], False),
    ),
    "the backend has counted transfers that the hook has not": (
        [receiving(0), with_state(receiving(1), all_transfers_seen=False)],
        ("deadlock", [0, 1], False),
    ),
    "a mismatch": (mismatched(GPUS), ("mismatch", [2], True)),
    "the same on an unknown backend": (mismatched(group(3, "xccl")), ("mismatch", [2], False)),
    "the same on a newer torch": (mismatched(replace(GPUS, untested_torch=True)), ("mismatch", [2], False)),
    "roots that the hook saw": ([broadcasting(0, 0), broadcasting(1, 0), broadcasting(2, 1)], ("mismatch", [2], True)),
    "roots that agree": ([broadcasting(number, 0) for number in range(3)], ("stuck", [], False)),
    "roots that only a variable's name tells": (
        [rank(n, THREE, 0, ["broadcast"], wait=Wait(WaitKind.COLLECTIVE, THREE, root=n // 2)) for n in range(3)],
        ("mismatch", [2], False),
    ),
    "a rank dies after issuing what its peers wait in": (
        [waiting(0), dead(1, SIGKILL), waiting(2)],
        ("exited", [1], True),
    ),
    "the watchdog aborts one that waited for a late rank": (
        [dead(0, SIGABRT, BackendError.TIMEOUT), rank(1, GPUS, 5), waiting(2)],
        ("stalled", [1], False),
    ),
    "one rank has a network error": (
        [waiting(0), with_state(waiting(1), error=BackendError.NETWORK), waiting(2)],
        ("stuck", [1], False),
    ),
    "all have one": ([with_state(waiting(n), error=BackendError.NETWORK) for n in range(3)], ("stuck", [], False)),
    "one watchdog has stopped": ([waiting(n, watchdog_silent=n == 1) for n in range(3)], ("stuck", [1], False)),
    "all have": ([waiting(n, watchdog_silent=True) for n in range(3)], ("stuck", [], False)),
    "one late rank waits in a library that no recorder sees": (
        [waiting(0), rank(1, GPUS, 5, stack=DISPATCH, gil_held=True), rank(2, GPUS, 5, stack=at(3))],
        ("stalled", [2], False),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    ranks, expected = CASES[name]
    verdict = diagnose(live(*ranks))
    assert (verdict.cause, list(verdict.culprit_ranks), verdict.proven) == expected, verdict.summary


@pytest.mark.parametrize(("stack", "undecided"), [(DISPATCH, True), (at(5), False)])
def test_late_ranks_that_all_sit_in_unrecorded_communication_are_not_accused(stack, undecided):
    verdict = diagnose(live(waiting(0), rank(1, GPUS, 5, stack=stack), rank(2, GPUS, 5, stack=stack)))
    assert (verdict.undecided, "PyTorch does not record" in verdict.summary) == (undecided, undecided)


@pytest.mark.parametrize(
    ("facts", "undecided"),
    [({}, True), ({"gil_held": True}, False), ({"stopped": True}, False), ({"current": True, "issued": 5}, False)],
)
def test_a_rank_is_not_accused_only_because_its_entries_could_not_be_read(facts, undecided):
    verdict = diagnose(live(waiting(0), waiting(1), rank(2, GPUS, **{"current": False, "stack": at(5), **facts})))
    assert (verdict.cause, verdict.culprit_ranks, verdict.undecided) == ("stalled", (2,), undecided)
    assert ("could not be read" in verdict.summary, "has not called" in verdict.summary) == (undecided, not undecided)


@pytest.mark.parametrize(
    ("world", "signal", "done", "line"),
    [(TWO, SIGABRT, False, 46), (TWO, SIGABRT, True, 16), (TWO, SIGKILL, False, 16), (GPUS, SIGABRT, False, 16)],
)
def test_only_a_rank_that_gloo_aborted_is_shown_at_its_unfinished_call(world, signal, done, line):
    aborted = rank(0, world, 1, exit=Exit(-1, signal, 0.1), stack=at(16), current=False)
    aborted = replace(aborted, entries=(aborted.entries[0]._replace(done=done, frames=at(46)),))
    verdict = diagnose(live(aborted, rank(1, world, exit=Exit(-1, SIGTERM), told_to_end=True, current=False)))
    assert (verdict.cause, [(x.rank, x.place.line) for x in verdict.culprits]) == ("exited", [(0, line)])


def in_two_groups(number, order):
    """Each letter is an all_reduce: `w` in a group of ranks 0-1, and `s` in another of the same. The last is open."""
    groups, call = (group(2, "nccl"), group(2, "nccl", "1")), rank(0, GPUS, 1).entries[0].call
    entries = [Entry("ws".index(x), order[: n + 1].count(x), call, n + 1 < len(order)) for n, x in enumerate(order)]
    return RankEvidence(number, groups=tuple(map(GroupState, groups)), entries=tuple(entries))


@pytest.mark.parametrize(
    ("past", "culprits"),
    [
        pytest.param("w" * 20, [1], id="an operation that was never seen"),
        pytest.param("sw" * 10 + "s", [1], id="a routine one, out of turn"),
        pytest.param("wws" + "w" * 20, [0, 1], id="a rare one, which the other may have skipped"),
    ],
)
def test_who_departed_from_the_usual_order(past, culprits):
    verdict = diagnose(live(in_two_groups(0, past + "w"), in_two_groups(1, past + "s")))
    assert (verdict.cause, list(verdict.culprit_ranks)) == ("deadlock", culprits)
