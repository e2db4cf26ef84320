"""When an attempt counts as training again, and the step times that are kept of it."""

import pytest

from stallwatch.coordinator.jobs.progress import MAX_POINTS, StepTimes, TrainingStart
from stallwatch.model.cluster import RankStatus
from stallwatch.model.heartbeat import SequenceCounter
from stallwatch.model.steps import StepTotals


@pytest.mark.parametrize(
    ("collectives_at", "first_step_at", "expected"),
    [
        (range(3, 60), None, 3),
        ([3, *range(40, 60)], None, 40),  # a barrier, and then the checkpoint is loaded
        (range(3, 60), 30, 30),  # weights are broadcast first
        (range(5, 60, 20), None, 5),
        ([3], None, None),
    ],
)
def test_training_starts_after_the_checkpoint_is_loaded(collectives_at, first_step_at, expected):
    start = TrainingStart()
    for now in range(60):
        steps = int(first_step_at is not None and now >= first_step_at)
        counter = SequenceCounter(sum(at <= now for at in collectives_at))
        if not start.is_final:
            start.observe(now, [RankStatus("p", counters=(counter,), totals=StepTotals(now, steps, now * steps))])
    assert start.at == expected


def test_step_times_cover_a_long_attempt_with_few_points():
    times = StepTimes()
    for second in range(50_000):
        times.observe(second, second, 1.0)
    assert len(times.points) <= MAX_POINTS
    assert (times.points[0][0], times.points[-1][0]) == (0, pytest.approx(50_000, rel=0.05))
