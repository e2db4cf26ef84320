import itertools

import pytest

from stallwatch.coordinator.evidence.dump_fetcher import parse_ranks
from stallwatch.coordinator.jobs.attempt import AgentConnection
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.model.cluster import RankIdentity, RankStatus

NOW = 1000.0


def status(process, rank, age_s, ended_s=None):
    identity = RankIdentity("id", "job", rank, 2, age_s=age_s)
    return RankStatus(process, identity, ended=ended_s is not None, ended_s=ended_s or 0.0)


def registry():
    return Registry(lambda: NOW, lambda job: None)


def processes(job):
    return sorted(process.status.process for process in job.ranks.values())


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
    process = jobs.jobs[0].ranks[0]
    assert (process.agent, process.status.ended) == (first, False)
    jobs.update(second := AgentConnection("node", None, NOW), status("a0", 0, 10))
    jobs.update(first, RankStatus("a0", failed=True))
    assert (process.agent, process.status.failed, first.processes) == (second, False, {})


def test_ranks_to_fetch():
    assert parse_ranks("", 3) == {0, 1, 2}
    assert parse_ranks(" 5 - 7, 0,6-6,1-2", 8) == {0, 1, 2, 5, 6, 7}
    for text in ("8", "3-1", "-1", "1,,2", "a", "0-" + "9" * 5000, "\u0663", "1," * 2000 + "1"):
        with pytest.raises(ValueError, match="rank"):
            parse_ranks(text, 8)


@pytest.mark.parametrize("saw_the_old_attempt", [True, False])
def test_a_node_that_returns_with_ranks_of_an_old_attempt_does_not_replace_the_live_job(saw_the_old_attempt):
    jobs, node = registry(), AgentConnection("node", None, NOW)
    old, new = [status("a0", 0, 900), status("a1", 1, 901)], [status("b0", 0, 60), status("b1", 1, 61)]
    for each in old * saw_the_old_attempt + new:
        jobs.update(node, each)
    if saw_the_old_attempt:
        jobs.remove(jobs.jobs[0])
    for each in old:
        jobs.update(node, each)
    assert sorted(map(processes, jobs.jobs)) == [["a0", "a1"], ["b0", "b1"]]
    assert processes(jobs.newest("id")) == ["b0", "b1"]


def test_a_rank_of_an_old_attempt_does_not_take_a_free_number_in_the_new_one():
    jobs, node = registry(), AgentConnection("node", None, NOW)
    for each in (status("a0", 0, 900), status("a1", 1, 901), status("b0", 0, 5)):
        jobs.update(node, each)
    jobs.remove(jobs.jobs[0])
    for each in (status("a1", 1, 901), status("b1", 1, 4)):
        jobs.update(node, each)
    assert processes(jobs.newest("id")) == ["b0", "b1"]


def test_a_spare_process_that_is_older_than_the_attempt_that_it_replaces_is_found_once_that_has_ended():
    jobs, node = registry(), AgentConnection("node", None, NOW)
    for each in (status("a0", 0, 60), status("spare", 0, 900)):
        jobs.update(node, each)
    jobs.remove(jobs.jobs[0])
    assert processes(jobs.newest("id")) == ["spare"]


def test_a_scrape_reuses_the_summary_of_a_large_job_but_not_for_long():
    jobs, node = registry(), AgentConnection("node", None, NOW)
    for rank in range(2000):
        jobs.update(node, RankStatus(str(rank), RankIdentity("id", "job", rank, 2000)))
    summary = jobs.newest("id").summary(NOW)
    assert [jobs.newest("id").recent_summary(NOW + age_s) is summary for age_s in (1, 3)] == [True, False]


def test_the_time_between_two_reports_does_not_count_as_idle():
    jobs, node = registry(), AgentConnection("node", None, NOW)
    for rank, idle_s in enumerate((4, 9)):
        jobs.update(node, RankStatus(str(rank), RankIdentity("id", "job", rank, 2), still_s=9, idle_s=idle_s))
    summary = jobs.newest("id").summary(NOW + 10)
    assert (summary.still_s, summary.idle_s) == (19, 4)
