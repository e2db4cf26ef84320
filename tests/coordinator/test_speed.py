"""Slow jobs and stragglers, on a fake clock."""

import re
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.coordinator.speed import history
from stallwatch.coordinator.speed.history import History, Run
from stallwatch.coordinator.speed.rate import pattern_length
from stallwatch.coordinator.speed.view import steps_view
from stallwatch.model.frames import Frame
from stallwatch.model.steps import RankProfile, StepTotals, TimeSpent
from stallwatch.model.vocabulary import TimeUse
from tests.support.simulated_steps import SteppingJob, extra, on

YESTERDAY = datetime.now(timezone.utc) - timedelta(days=1)


def in_turn(rank, step, now):
    return step % 4 == rank


def only_slow_warning(job):
    ((_, message),) = job.slow
    return message


def percent(message):
    return int(re.search(r"(\d+)%", message)[1])


def pipeline(seed=0, microbatches=8, **options):
    job = SteppingJob(seed=seed, **options)
    job.microbatches = microbatches
    return job


@pytest.mark.parametrize("healthy_s", [0, 100])
@pytest.mark.parametrize(("ranks", "step_s", "transfer"), [(2, 0.1, 0.05), (8, 0.5, 0.25), (3, 2.0, 0.05)])
@pytest.mark.parametrize("backend", ["gloo", "nccl2"])
def test_a_rank_that_is_30_percent_slower_is_named_within_30_seconds(backend, ranks, step_s, transfer, healthy_s):
    job = SteppingJob(ranks, step_s=step_s, transfer=transfer, backend=backend)
    assert job.run(healthy_s).named == []
    assert job.run(30, extra(0.3 * step_s, when=on(1))).named == [1]
    assert "of its time at train.py:20 in augment, and the others 0%" in job.stragglers[0][2]
    assert job.detector.suspects.costs[1] == pytest.approx(0.3 / (1.3 + transfer), abs=0.06)


@pytest.mark.parametrize("seed", range(5))
def test_profiles_grow_with_a_long_step_that_turns_longer(seed):
    job = SteppingJob(3, seed=seed, step_s=2.0).run(100)
    assert job.run(30, extra(0.6, when=on(1))).named == [1]


@pytest.mark.parametrize("microbatches", [1, 8])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_slow_stage_among_equal_stages_is_named(stage, microbatches):
    job = pipeline(microbatches=microbatches).run(30, extra(0.06, when=on(stage)))
    assert job.named == [stage]
    assert "pipeline stage" in job.stragglers[0][2]


def test_stages_that_were_always_uneven_are_named_only_once_one_changes():
    def uneven(rank, step, now):
        return extra(0.07 * rank + 0.1 * (rank == 2 and now > 200))(rank, step, now)

    job = pipeline()
    assert job.run(195, uneven).named == []
    assert job.run(120, uneven).named == [2]


def test_a_far_heavier_last_stage_is_taken_to_be_meant():
    assert pipeline().run(200, extra(0.2, when=on(3))).named == []


def test_a_heavy_stage_is_compared_with_its_replicas():
    job = pipeline(ranks=8, subgroups=[(0, 1), (2, 3), (4, 5), (6, 7)])
    assert job.run(120, extra(0.1, when=on(4, 5))).named == []
    assert job.run(40, lambda rank, *_: extra(0.1 * (rank in (4, 5)) + 0.1 * (rank == 5))(rank, 0, 0)).named == [5]


def test_a_slow_gpu_is_named_where_timing_is_on():
    job = SteppingJob(backend="nccl2")
    job.is_timed = True
    assert job.run(30, extra(0.06, TimeUse.GPU, on(1))).named == [1]
    assert "Its GPU is slow" in job.stragglers[0][2]


def test_a_slow_host_is_not_taken_for_a_slow_gpu():
    job = SteppingJob(backend="nccl2")
    job.is_timed = True
    assert job.run(30, extra(0.06, when=on(1))).named == [1]
    assert "GPU" not in job.stragglers[0][2]


def test_without_timing_a_slow_gpu_names_nobody_and_says_how_to_find_it():
    job = SteppingJob(backend="nccl2").run(60)
    assert job.run(60, extra(0.1, TimeUse.GPU, on(1))).named == []
    assert "TORCH_NCCL_ENABLE_TIMING=1" in only_slow_warning(job)


def test_a_straggler_is_forgotten_once_it_recovers():
    job = SteppingJob().run(40, extra(0.1, when=on(1)))
    assert list(job.detector.suspects.costs) == [1]
    assert job.run(150).detector.suspects.costs == {}


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize(("ranks", "step_s", "noise"), [(4, 0.05, 0.05), (2, 0.3, 0.4), (4, 3.0, 0.4), (3, 5, 0.1)])
def test_a_steady_job_is_quiet_however_noisy_its_steps(ranks, step_s, noise, has_optimizer):
    job = SteppingJob(ranks, 1, step_s, noise)
    job.has_optimizer = has_optimizer
    job.run(200 * step_s + 200)
    assert (job.slow, job.stragglers) == ([], [])


@pytest.mark.slow
def test_a_few_very_uneven_steps_are_no_past_to_compare_with():
    jobs = (SteppingJob(2, seed, step_s=2.0, noise=0.5).run(300) for seed in range(60))
    assert [job.slow + job.stragglers for job in jobs] == [[]] * 60


def test_a_healthy_job_is_rarely_profiled():
    assert SteppingJob().run(600).profiled_s < 0.06 * 600


QUIET = {
    "slow first steps": extra(0.3, when=lambda rank, step, now: rank == 0 and now < 14),
    "one long pause": extra(60, when=lambda rank, step, now: rank == 0 and step == 400),
    "an evaluation every minute": extra(15, when=lambda rank, step, now: step % 250 == 249),
    "a short checkpoint every minute": extra(3, TimeUse.CHECKPOINT, lambda rank, step, now: step % 250 == 249),
    "a short slow stretch": extra(0.2, when=lambda rank, step, now: 100 < now < 112),
    "collection on all ranks at once": extra(0.1, TimeUse.GC, lambda rank, step, now: step % 5 == 0),
    "a loader that takes a tenth": extra(0.02, TimeUse.LOADER),
    "a loss of a tenth": extra(0.022, when=lambda rank, step, now: now > 100),
    "a small lag": extra(0.01, when=on(1)),
    "one idle rank": extra(0.3, when=on(1, 2, 3)),
}


@pytest.mark.parametrize("fault", QUIET.values(), ids=QUIET)
def test_what_only_looks_slow_is_quiet(fault):
    job = SteppingJob().run(400, fault)
    assert (job.slow, job.stragglers) == ([], [])


def test_short_waits_for_a_loader_on_a_busy_node_are_not_the_loaders_fault():
    job = SteppingJob()
    job.cpu_waiting = 0.1
    assert job.run(200, extra(0.05, TimeUse.LOADER, in_turn)).slow == []


def test_a_declared_pause_does_not_count():
    job = SteppingJob().run(60)
    job.paused = "eval"
    job.run(120, extra(0.5, TimeUse.LOADER, on(0)))
    assert (job.slow, job.stragglers) == ([], [])


def test_steps_that_take_more_batches_may_take_longer():
    job = SteppingJob().run(60)
    job.batches_per_step = 2
    assert job.run(120, extra(0.2)).slow == []


@pytest.mark.parametrize(
    ("use", "when", "says"),
    [
        (TimeUse.CODE, on(0, 1, 2, 3), "goes to train.py:20 in augment."),
        (TimeUse.CODE, on(2), "goes to train.py:20 in augment, on rank 2."),
        (TimeUse.COMMUNICATION, on(0, 1, 2, 3), "goes to communication."),
    ],
)
def test_a_job_that_turns_slower_says_where_the_time_goes(use, when, says):
    job = SteppingJob().run(30).run(45, extra(0.07, use, when))
    message = only_slow_warning(job)
    assert says in message and 20 <= percent(message) <= 27
    assert list(job.detector.costs) == [use]
    assert job.run(60).detector.costs == {}


def test_a_job_that_creeps_or_stalls_now_and_then_is_slow_too():
    creeping = SteppingJob().run(900, lambda rank, step, now: extra(now / 6000)(rank, step, now))
    assert "train.py:20 in augment" in creeping.slow[0][1]
    fitful = SteppingJob().run(300).run(240, extra(9, when=lambda rank, step, now: step % 90 == 0))
    assert "has lost" in only_slow_warning(fitful)


@pytest.mark.parametrize(
    ("fault", "says", "share"),
    [
        (extra(0.1, TimeUse.LOADER), "the data loader at train.py:20", 32),
        (extra(0.1, TimeUse.GC), "garbage collection", 32),
        (extra(0.1, TimeUse.THROTTLING), "CPU throttling", 32),
        (extra(9, TimeUse.CHECKPOINT, lambda rank, step, now: rank == 0 and step % 100 == 99), "checkpoints", 30),
        (extra(0.07, TimeUse.GC, in_turn), "garbage collection .* in turn", 25),
        (extra(0.07, TimeUse.LOADER, in_turn), "the data loader .* in turn", 25),
        (extra(0.15, TimeUse.CODE, in_turn), "train.py:20 in augment .* in turn", 42),
    ],
)
def test_an_avoidable_cause_is_reported_once_although_the_job_was_never_quicker(fault, says, share):
    job = SteppingJob().run(300, fault)
    message = only_slow_warning(job)
    assert re.search(says, message) and percent(message) == pytest.approx(share, abs=5)
    assert job.named == []
    assert job.run(400).detector.costs == {}


def test_without_an_optimizer_another_loop_is_not_a_slowdown():
    job = SteppingJob()
    job.has_optimizer = False
    assert "called a collective every" in only_slow_warning(job.run(100).run(120, extra(0.1)))
    job = SteppingJob()
    job.has_optimizer = False
    job.run(100).compute = Frame("/srv/train.py", 50, "evaluate")
    assert job.run(120, extra(0.1)).slow == []


@pytest.mark.parametrize(("world_size", "setup", "warns"), [(4, 0, True), (8, 0, False), (4, 7, False)])
def test_a_run_is_compared_with_earlier_runs_of_the_same_setup(world_size, setup, warns):
    job = SteppingJob()
    job.detector.earlier_runs = (Run(started_at=YESTERDAY, world_size=world_size, step_s=0.15, setup=setup),)
    assert ["150 ms in its earlier runs" in message for _, message in job.run(200).slow] == [True] * warns
    view = steps_view(job.detector)
    assert view["step_s"] == pytest.approx(0.216, abs=0.005) and view["earlier_runs"][0]["same_setup"] == warns


def test_the_history_keeps_the_latest_runs_of_each_name_and_owner(tmp_path, caplog):
    kept = History(tmp_path)
    runs = [Run(started_at=YESTERDAY + timedelta(minutes=n), world_size=2, step_s=n + 1) for n in range(25)]
    for number, run in enumerate([*runs, runs[-1]]):
        kept.write(f"../train-{4000 + number}", "me", run)
    assert kept.read("../train-5000", "me") == tuple(runs[-history.MAX_RUNS :])
    assert kept.read("../train-5000", "you") == kept.read("other", "me") == ()
    (file,) = tmp_path.rglob("*.json")
    file.write_text("{")
    assert kept.read("../train", "me") == () and "damaged" in caplog.text


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(0, 2), max_size=20), st.lists(st.integers(5, 9), max_size=5), st.integers(0, 20))
def test_the_pattern_of_a_step_is_found_wherever_the_entries_end(layers, start_up, cut):
    step = [*layers, 3]
    assert pattern_length([*start_up, *step * 6, *step[: cut % len(step)]]) == len(step)


def test_calls_that_do_not_repeat_have_no_pattern():
    assert pattern_length([]) == pattern_length(list(range(50))) == 0


NUMBERS = st.sampled_from([0.0, -1.0, 1e-300, 0.5, 9.0, 1e300])
COUNTS = st.sampled_from([0, -1, 1, 9, 500, 2**62])
SPENT = st.lists(st.builds(TimeSpent, st.sampled_from(TimeUse), NUMBERS, step=COUNTS), max_size=2).map(tuple)
TOTALS = st.builds(StepTotals, NUMBERS, COUNTS, NUMBERS, NUMBERS, COUNTS, NUMBERS, NUMBERS, NUMBERS, NUMBERS)
PROFILES = st.builds(RankProfile, seconds=NUMBERS, spent=SPENT, last_step=COUNTS, step_s=NUMBERS, delays=SPENT)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(TOTALS, PROFILES), min_size=10, max_size=20))
def test_figures_that_make_no_sense_raise_nothing(reports):
    job = SteppingJob(2)
    for number, (totals, profile) in enumerate(reports):
        statuses = {rank: replace(each, totals=totals) for rank, each in job.statuses().items()}
        job.detector.observe(2.0 * number, statuses)
        assert 0 <= job.detector.wanted_s(2.0 * number) <= 60
        job.detector.add_profile(2.0 * number, dict.fromkeys(statuses, profile), statuses, has_moved=True)
        steps_view(job.detector)
