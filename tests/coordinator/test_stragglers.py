import re
from dataclasses import replace
from statistics import median

import pytest

from stallwatch.coordinator.detectors.stragglers import StragglerFinder
from stallwatch.model.cluster import RankStatus, WaitShare
from stallwatch.model.frames import Frame
from tests.support.simulated_waits import SimulatedJob, slow

STAGES = [(0, 1), (2, 3), (4, 5), (6, 7)]  # two replicas of a pipeline of four stages
PIPELINES = [(0, 2, 4, 6), (1, 3, 5, 7)]


@pytest.mark.parametrize(
    ("ranks", "step_s", "jobs", "share_in_a_minute"),
    [(2, 0.1, 100, 0.85), (4, 0.1, 40, 0.9), (8, 0.5, 40, 0.95), (8, 1.0, 40, 0.95), (100, 0.5, 10, 0.9)],
)
def test_a_rank_that_is_30_percent_slower_is_named_once_and_mostly_within_a_minute(
    ranks, step_s, jobs, share_in_a_minute
):
    seconds, costs = [], []
    for seed in range(jobs):
        job = SimulatedJob(ranks, seed, step_s)
        assert job.run(200, slow(1, by_s=0.3 * step_s)) == [1], seed
        seconds.append(job.warnings[0][0])
        costs.append(job.finder.current.get(1, 0.0))
    assert sum(each <= 60 for each in seconds) >= share_in_a_minute * jobs
    assert max(seconds) <= 150
    assert median(costs) == pytest.approx(0.3 / 1.3, abs=0.05)


def test_a_rank_that_turns_slow_later_is_named_too_but_less_quickly():
    def seconds_to_name(seed, healthy_s):
        job = SimulatedJob(4, seed)
        assert job.run(healthy_s) == []
        assert job.run(150, slow(1)) == [1]
        return job.warnings[0][0] - healthy_s

    at_the_start, later = (median(seconds_to_name(seed, healthy_s) for seed in range(20)) for healthy_s in (0, 400))
    assert at_the_start < later <= 70


def test_the_message_gives_the_cost_the_place_and_the_gpu():
    job = SimulatedJob(4)
    job.slowdown[2] = "thermal slowdown"
    job.run(60, slow(2, by_s=0.1))
    ((_, _, message),) = job.warnings
    cost = re.match(r"rank 2 is slower than the other ranks and costs about (\d+)% of the job's time", message)[1]
    assert 35 <= int(cost) <= 60
    assert "data.py:20 in augment" in message and "train.py" not in message
    assert message.endswith("Its GPU is throttled: thermal slowdown.")


def test_on_nccl_the_cost_is_an_upper_bound():
    job = SimulatedJob(4, backend="nccl")
    job.run(60, slow(2, by_s=0.1))
    assert "costs up to" in job.warnings[0][2]


def test_it_clears_on_recovery_and_a_relapse_is_folded():
    job = SimulatedJob(4)
    assert job.run(300) == []
    assert job.run(120, slow(3, by_s=0.05)) == [3]
    job.run(70)
    assert job.finder.current == {}
    assert job.run(120, slow(3, by_s=0.05)) == []
    assert list(job.finder.current) == [3]


@pytest.mark.parametrize(("ranks", "slowed"), [(4, [1, 2]), (64, list(range(8, 16)))])
def test_several_stragglers_are_all_named(ranks, slowed):
    assert SimulatedJob(ranks).run(120, slow(*slowed, by_s=0.05)) == slowed


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("step_s", "noise", "transfer"), [(0.3, 0.3, 0.05), (0.385, 0.005, 0.3), (3, 0.5, 0.05)])
def test_noise_is_no_straggler(seed, step_s, noise, transfer):
    assert SimulatedJob(4, seed, step_s, noise, transfer).run(600) == []


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("pause_s", [5, 20, 300])
@pytest.mark.parametrize("at", [0, 15, 100])
def test_one_long_pause_is_no_straggler(ranks, pause_s, at):
    pauses = [pause_s]
    job = SimulatedJob(ranks)
    assert job.run(at + pause_s + 60, lambda rank, now: pauses.pop() if pauses and rank == 0 and now >= at else 0) == []


def test_a_long_start_up_does_not_slow_the_finding():
    job = SimulatedJob(2)
    assert job.run(20, lambda rank, now: 20) == []
    assert job.run(50, slow(1, by_s=0.1)) == [1]


def test_the_hooks_heartbeats_do_not_fall_in_step_with_training():
    jobs = (SimulatedJob(4, seed, step_s=0.385, noise=0.005, transfer=0.3, rare=seed % 2) for seed in range(10))
    assert [job.run(600) for job in jobs] == [[]] * 10


def test_slow_first_steps_are_no_straggler():
    assert SimulatedJob(4).run(200, lambda rank, now: 0.3 * (rank == 0 and now < 15)) == []


def test_a_small_lag_is_not_worth_a_warning():
    assert SimulatedJob(8, noise=0.01).run(600, slow(1, by_s=0.004)) == []


def test_a_declared_pause_does_not_count():
    job = SimulatedJob(4)
    job.paused[0] = "eval"
    assert job.run(200, slow(0, by_s=0.1)) == []


def test_a_heavy_pipeline_stage_is_no_straggler_but_a_slow_rank_in_it_is():
    job = SimulatedJob(8, subgroups=STAGES + PIPELINES)
    assert job.run(600, slow(6, 7, by_s=0.1)) == []
    assert job.run(200, lambda rank, now: 0.1 * (rank in (6, 7)) + 0.1 * (rank == 7)) == [7]


def test_one_idle_rank_does_not_make_stragglers_of_the_rest():
    assert SimulatedJob(4).run(600, slow(1, 2, 3, by_s=0.2)) == []


def test_a_rank_whose_peers_go_unmeasured_is_not_judged():
    job = SimulatedJob(4, subgroups=[(0, 3)])  # a pipeline whose ends share an embedding
    measured = job.statuses
    job.statuses = lambda: {
        rank: replace(each, pace=WaitShare()) if rank in (1, 2) else each for rank, each in measured().items()
    }
    assert job.run(200, slow(3, by_s=0.1)) == []


def test_a_rank_that_leaves_or_is_replaced_is_forgotten():
    job = SimulatedJob(4)
    job.run(60, slow(1, by_s=0.1))
    statuses = {rank: replace(each, process="new", pace=WaitShare()) for rank, each in job.statuses().items()}
    assert (job.finder.observe(70, statuses), job.finder.current) == ([], {})
    job.run(60, slow(2, by_s=0.1))
    assert list(job.finder.current) == [2]
    assert (job.finder.observe(200, {}), job.finder.current) == ([], {})


def test_totals_that_make_no_sense_are_ignored():
    job, finder = SimulatedJob(2), StragglerFinder()
    for look in range(100):
        paces = {
            0: WaitShare(look * 4, look * 9),
            1: WaitShare(2**62 - look, -look),
            2: None,
            3: WaitShare(look << 50, look << 49),
        }
        statuses = {
            rank: RankStatus(str(rank), groups=job.groups[0], progress=look, pace=paces[rank]) for rank in paces
        }
        assert finder.observe(2.0 * look, statuses) == []


def test_a_users_file_name_stays_text():
    job = SimulatedJob(2)
    measured, place = job.statuses, Frame("a\x1b[2J\n.py", 1, "f")
    job.statuses = lambda: {
        rank: replace(each, pace=replace(each.pace, place=place)) for rank, each in measured().items()
    }
    assert job.run(60, slow(1, by_s=0.1)) == [1]
    assert job.warnings[0][2].isprintable() and "most of its time at a\\x1b" in job.warnings[0][2]


@pytest.mark.parametrize("seed", range(5))
def test_rare_heartbeats_still_find_a_straggler_and_spare_equal_ranks(seed):
    job = SimulatedJob(8, seed, rare=True)
    assert job.run(1800) == []
    assert job.run(900, slow(1)) == [1]
