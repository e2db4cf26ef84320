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
    healthy = GaugeMetricFamily(
        "stallwatch_checks_healthy",
        "1 while all of the job's health checks on this node pass, and `/checks/health/JOB` answers 200.",
        labels=_JOB,
    )
    runs = CounterMetricFamily(
        "stallwatch_probe_runs",
        f"Runs of a probe. `result` is one of {', '.join(f'`{result.value}`' for result in Result)}, or `unjudged` if "
        "the agent could not validate the output, which is not a failure.",
        labels=(*_PROBE, "result"),
    )
    ratio = GaugeMetricFamily(
        "stallwatch_probe_pass_ratio",
        "The share of the probe's latest 100 runs on this rank that passed.",
        labels=_PROBE,
    )
    latency = HistogramMetricFamily(
        "stallwatch_probe_duration_seconds", "How long the probe's runs took.", labels=_PROBE
    )
    for job in jobs:
        healthy.add_metric((job.name, job.id), job.health()["healthy"])
        for name, probe in job.probes.items():
            for rank, tally in probe.ranks.items():
                labels = (job.name, job.id, "" if rank == NO_RANK else str(rank), name)
                # Zeros are exported too, because PromQL's increase() misses the first count of a new series.
                for result in Result:
                    runs.add_metric((*labels, result.value), tally.results[result])
                runs.add_metric((*labels, "unjudged"), tally.unjudged)
                if (pass_rate := tally.window.pass_rate) is not None:
                    ratio.add_metric(labels, pass_rate)
                latency.add_metric(labels, list(zip(_BOUNDS, accumulate(tally.latencies), strict=True)), tally.seconds)
    return [family for family in (healthy, runs, ratio, latency) if family.samples]
