"""The metrics of a job's steps, of what slows it down, and of its replicas."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from stallwatch.coordinator.detectors.core import Detectors
from stallwatch.model.ranks import rank_ranges

_STEP_GAUGES = {
    "steps": "Steps so far, of the job's optimizer or else of its repeating pattern of collectives.",
    "step_seconds": "The time of one step, over about the last 15 seconds.",
    "usual_step_seconds": "The typical time of one step earlier in this run.",
}


def speed_metrics(
    jobs: Sequence[tuple[list[str], Detectors]], gauge: Callable[..., GaugeMetricFamily]
) -> Iterator[Metric]:
    """`jobs` has each job's labels. `gauge` makes a family that has those, given its name, text and further labels."""
    steps = [gauge(f"job_{name}", text) for name, text in _STEP_GAUGES.items()]
    lost = gauge("job_slow_cost_ratio", "The share of the job's time that is lost, while it is slow.", "time_goes_to")
    diverged = gauge("job_diverged", "1 once the job's replicas have been seen to diverge.", "sign", "culprits")
    for labels, detectors in jobs:
        speed, rate = detectors.speed, detectors.speed.rate
        for family, value in zip(steps, (rate.steps, rate.step_s(), speed.past.usual_s * rate.per_step), strict=True):
            if value:
                family.add_metric(labels, value)
        for use, share in speed.costs.items():
            lost.add_metric([*labels, use.value], share)
        ranks_by_sign: dict[str, list[int]] = defaultdict(list)
        for found in detectors.replicas.found:
            ranks_by_sign[found.sign.value] += found.ranks
        for sign, ranks in ranks_by_sign.items():
            diverged.add_metric([*labels, sign, rank_ranges(ranks)], 1)
    yield from (*steps, lost, diverged)
