"""The metrics of the health checks, built at scrape time."""

from collections.abc import Iterable
from itertools import accumulate

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from stallwatch.agent.health.job import NO_RANK, JobChecks
from stallwatch.agent.health.tally import LATENCY_BOUNDS_S
from stallwatch.model.checks import Result

_JOB = ("job_name", "job_id")
_PROBE = (*_JOB, "rank", "probe")
_BOUNDS = (*map(str, LATENCY_BOUNDS_S), "+Inf")


def check_metrics(jobs: Iterable[JobChecks]) -> list[Metric]:
    healthy = GaugeMetricFamily("stallwatch_checks_healthy", "1 while all of a job's health checks pass.", labels=_JOB)
    runs = CounterMetricFamily("stallwatch_probe_runs", "Runs of a probe, by result.", labels=(*_PROBE, "result"))
    ratio = GaugeMetricFamily("stallwatch_probe_pass_ratio", "Share of the latest 100 runs that passed.", labels=_PROBE)
    latency = HistogramMetricFamily("stallwatch_probe_duration_seconds", "Time that a run took.", labels=_PROBE)
    for job in jobs:
        healthy.add_metric((job.name, job.id), job.health()["healthy"])
        for name, probe in job.probes.items():
            for rank, tally in probe.ranks.items():
                labels = (job.name, job.id, "" if rank == NO_RANK else str(rank), name)
                for result in Result:  # zeros too: increase() misses the first failure of a series born at 1
                    runs.add_metric((*labels, result.value), tally.results[result])
                runs.add_metric((*labels, "unjudged"), tally.unjudged)
                if (pass_rate := tally.window.pass_rate) is not None:
                    ratio.add_metric(labels, pass_rate)
                latency.add_metric(labels, list(zip(_BOUNDS, accumulate(tally.latencies), strict=True)), tally.seconds)
    return [family for family in (healthy, runs, ratio, latency) if family.samples]
