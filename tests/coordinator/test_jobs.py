import itertools

import pytest

from stallwatch.coordinator.evidence.dump_fetcher import parse_ranks
from stallwatch.coordinator.jobs.registry import AgentConnection, Registry
from stallwatch.model.cluster import RankIdentity, RankStatus

NOW = 1000.0


def status(process, rank, age_s, ended_s=None):
    identity = RankIdentity("id", "job", rank, 2, age_s=age_s)
    return RankStatus(process, identity, ended=ended_s is not None, ended_s=ended_s or 0.0)


def registry():
    return Registry(lambda: NOW, lambda job: None)


def processes(job):
    return sorted(seat.status.process for seat in job.seats.values())


def test_attempts_are_told_apart_in_whatever_order_they_are_reported():
    statuses = [status("a0", 0, 300, 200), status("a1", 1, 301, 199), status("b0", 0, 190, 100)]
    statuses += [status("b1", 1, 189, 101), status("c0", 0, 90), status("c1", 1, 91)]
    for order in itertools.permutations(statuses):
        jobs, node = registry(), AgentConnection("node", None, NOW)
        for each in order:
            jobs.update(node, each)
        assert sorted(map(processes, jobs.jobs)) == [["a0", "a1"], ["b0", "b1"], ["c0", "c1"]]
        assert processes(jobs.newest("id")) == ["c0", "c1"]


def test_the_dead_of_a_job_that_is_over_do_not_bring_it_back():
    jobs, dead = registry(), status("a0", 0, 300, 200)
    jobs.update(AgentConnection("node", None, NOW), dead)
    jobs.remove(jobs.jobs[0])
    jobs.update(AgentConnection("node", None, NOW), dead)
    assert not jobs.jobs


def test_a_node_cannot_speak_for_the_ranks_of_another_but_its_own_successor_can():
    jobs, first = registry(), AgentConnection("node", None, NOW)
    jobs.update(first, status("a0", 0, 10))
    jobs.update(AgentConnection("other", None, NOW), status("a0", 0, 10, ended_s=0))
    seat = jobs.jobs[0].seats[0]
    assert (seat.node, seat.status.ended) == (first, False)
    jobs.update(second := AgentConnection("node", None, NOW), status("a0", 0, 10))
    jobs.update(first, RankStatus("a0", failed=True))
    assert (seat.node, seat.status.failed, first.seats) == (second, False, {})


def test_ranks_to_fetch():
    assert parse_ranks("", 3) == {0, 1, 2}
    assert parse_ranks(" 5 - 7, 0,6-6,1-2", 8) == {0, 1, 2, 5, 6, 7}
    for text in ("8", "3-1", "-1", "1,,2", "a", "0-" + "9" * 5000, "\u0663", "1," * 2000 + "1"):
        with pytest.raises(ValueError, match="rank"):
            parse_ranks(text, 8)
