"""Verdicts on waits outside the collectives and on earlier causes, each beside the evidence that looks most like it."""

import random
from dataclasses import replace

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.model import last_call
from stallwatch.model.blockers import Blocker, BlockerKind
from stallwatch.model.evidence import Evidence, Exit, FailedChild, RankEvidence, Wait
from stallwatch.model.frames import Frame
from stallwatch.model.vocabulary import WaitKind
from tests.support.scenes import OWN_ERROR, at, blocked_in_transfer, group, live, rank

TWO, THREE = group(2), group(3)
QUEUE, LOCK = Blocker(BlockerKind.QUEUE), Blocker(BlockerKind.FILE_LOCK, "/data/cache.lock")


def late(**facts):
    return diagnose(live(rank(0, TWO, 1, ["all_reduce"]), rank(1, TWO, 1, stack=at(5), still_s=60, **facts)))


def test_each_kind_of_wait_has_its_own_advice():
    kinds = set(BlockerKind) - {BlockerKind.UNKNOWN}
    assert len({late(blocker=Blocker(kind)).advice for kind in kinds} | {late().advice}) == len(kinds) + 1


@pytest.mark.parametrize(
    ("host", "is_shared", "cause", "culprit"),
    [("node", False, "deadlock", 0), ("other", True, "deadlock", 0), ("other", False, "stalled", 1)],
)
def test_the_holder_of_a_lock_is_blamed_only_if_it_is_the_same_file(host, is_shared, cause, culprit):
    holder = rank(0, TWO, 1, ["barrier"], held_locks=(LOCK.name,))
    verdict = diagnose(live(holder, rank(1, TWO, 1, host=host, blocker=replace(LOCK, is_shared=is_shared))))
    assert (verdict.cause, verdict.culprit_ranks, verdict.proven) == (cause, (culprit,), False)


def test_a_wait_for_a_lock_is_followed_to_what_its_holder_waits_for():
    holder = rank(2, THREE, 1, held_locks=(LOCK.name,), blocker=Blocker(BlockerKind.SOCKET, "10.0.0.7:443", quiet_s=70))
    verdict = diagnose(live(rank(0, THREE, 1, ["barrier"]), rank(1, THREE, 1, blocker=LOCK), holder))
    assert (verdict.culprit_ranks, verdict.reason) == ((2,), "io")
    assert "10.0.0.7:443, where nothing has arrived for 70 s" in verdict.summary


@pytest.mark.parametrize(
    ("age_s", "is_awaited", "line"),
    [(61, False, 9), (3000, True, 9), (3000, False, 5)],
    ids=["just then", "its queue", "unrelated"],
)
def test_a_dead_thread_is_the_cause_only_if_the_rank_waits_for_it(age_s, is_awaited, line):
    failure = replace(OWN_ERROR, thread="prefetch", age_s=age_s, is_awaited=is_awaited)
    assert late(blocker=QUEUE, earlier_failures=(failure,)).culprits[0].place.line == line


@pytest.mark.parametrize(("kills", "words"), [(1, "Memory ran out"), (0, "has not acted")])
def test_a_killed_worker_is_named_and_the_cgroup_says_whether_memory_ran_out(kills, words):
    child = FailedChild("pid 7", Exit(-1, 9, 59))
    verdict = late(blocker=QUEUE, failed_child=child, oom_kills=kills, knows_oom_kills=True)
    assert (verdict.reason, words in verdict.notes[0]) == ("child", True)


@pytest.mark.parametrize(("launched", "culprits"), [(2, (0, 1)), (0, ())])
def test_a_world_size_that_the_launcher_contradicts_is_blamed_on_the_call(launched, culprits):
    ranks = {n: RankEvidence(n, wait=Wait(WaitKind.INIT), stack=at(3), launched_world_size=launched) for n in (0, 1)}
    assert diagnose(Evidence(3, ranks, live=True)).culprit_ranks == culprits


def test_in_an_idle_job_ranks_that_only_poll_are_not_blamed():
    blockers = (Blocker(BlockerKind.SOCKET, "10.0.0.7:443"), Blocker(BlockerKind.SLEEP), Blocker(BlockerKind.STORE))
    ranks = [rank(n, THREE, 1, blocker=blocker) for n, blocker in enumerate(blockers)]
    verdict = diagnose(live(*ranks, idle=True))
    assert (verdict.culprit_ranks, verdict.idle, diagnose(live(*ranks))) == ((0,), True, None)


def in_recv(number, peer, still_s):
    return blocked_in_transfer(number, group(4), "recv", peer, still_s=still_s)


@pytest.mark.parametrize(("peer", "is_partial"), [(0, False), (2, True)])
def test_ranks_that_wait_for_a_moving_rank_through_others_are_no_hung_part(peer, is_partial):
    ranks = rank(0, group(4)), in_recv(1, peer, 300), in_recv(2, 1, 300), rank(3, group(4))
    verdict = diagnose(live(*ranks, settled=False, part_still_s=150, part_settled=True))
    assert (verdict.partial, verdict.proven) == (is_partial, is_partial)


@pytest.mark.parametrize("backend", ["gloo", "nccl", "nccl2"])
@pytest.mark.parametrize(("still_s", "is_partial"), [(0, False), (300, True)])
def test_a_collective_that_a_moving_rank_has_just_joined_is_no_hung_part(backend, still_s, is_partial):
    three = group(3, backend)
    ranks = [rank(n, three, 1, ["all_reduce"], still_s=300 if n else still_s) for n in range(3)]
    apart = RankEvidence(3)
    assert diagnose(live(*ranks, apart, part_still_s=150, part_settled=True)).partial == is_partial


def test_the_passing_waits_of_moving_ranks_prove_nothing_because_a_stopped_part_has_settled():
    ranks = in_recv(0, 1, 0), in_recv(1, 0, 0), in_recv(2, 1, 300), in_recv(3, 2, 300)
    assert not diagnose(live(*ranks, settled=False, part_still_s=150, part_settled=True)).proven


def test_a_note_says_where_the_stacks_part_inside_a_framework():
    def calling(number, operation, line, function):
        file = "/venv/site-packages/trainers/loop.py"
        frames = (Frame(file, 200, function), Frame(file, line, "fit"), *at(9))
        each = rank(number, THREE, 0, [operation])
        return replace(each, entries=(each.entries[0]._replace(frames=frames),))

    verdict = diagnose(
        live(calling(0, "all_gather", 40, "evaluate"), *(calling(n, "all_reduce", 30, "step") for n in (1, 2)))
    )
    assert verdict.notes == (
        "The stacks part in fit (trainers/loop.py). Rank 0 went from line 40 into evaluate, and ranks 1-2 from line 30 "
        "into step.",
    )


def test_a_last_call_is_read_back_and_damage_to_it_raises_nothing():
    text = last_call.describe("0", 3, "all_reduce", "float32", at(7))
    record = last_call.HEADER.pack(5, len(text), 1, 4, *[0] * 7) + text
    found = last_call.parse(record)
    assert (found.position, found.call.arguments, found.frames) == (5, "float32[4]", at(7))
    chance = random.Random(0)
    for _ in range(2000):
        damaged = bytearray(record[: chance.choice([len(record), chance.randrange(1, len(record))])])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        found = last_call.parse(bytes(damaged))
        assert found is None or (found.position > 0 and found.call.arguments)
