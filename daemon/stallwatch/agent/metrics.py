"""The node's metrics, built at scrape time so that a finished job's series go away."""

from collections.abc import Iterator

from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from stallwatch.agent.core import Agent, Uplink

_RANK_GAUGES = {
    "up": "1 while the rank's hook sends heartbeats, 0 while its process lives without them.",
    "collectives": "The sum of the rank's sequence numbers over its groups.",
    "still_seconds": "Time since any counter of the rank moved.",
    "idle_seconds": "Time since the rank showed a sign of work.",
    "waiting": "1 while the rank has an operation outstanding or sits in a torch.distributed call.",
    "hook_problems": "How many things have failed inside the rank's hook, or cannot work with its torch.",
}


def collect(agent: Agent, uplink: Uplink) -> Iterator[Metric]:
    gauges = {
        name: GaugeMetricFamily(f"stallwatch_rank_{name}", text, labels=["job_name", "job_id", "rank"])
        for name, text in _RANK_GAUGES.items()
    }
    info = GaugeMetricFamily(
        "stallwatch_rank_info",
        "Where a live rank runs.",
        labels=["job_name", "job_id", "rank", "job_namespace", "workload", "rank_pod", "rank_node"],
    )
    # One series for each seat, even while a restarted rank overlaps with its predecessor.
    seats = {
        (x.identity.job, x.identity.job_id, str(x.identity.rank)): x
        for x in agent.ranks.values()
        if not x.exit and not x.withdrawn
    }
    for labels, rank in seats.items():
        status = rank.status()
        values = not status.silent, status.collectives, status.still_s, status.idle_s, status.waiting
        for name, value in zip(gauges, (*values, len(rank.beat.problems)), strict=True):
            gauges[name].add_metric(labels, value)
        pod = rank.identity.workload
        info.add_metric([*labels, rank.identity.namespace, *((pod.owner, pod.pod) if pod else ("", "")), agent.name], 1)
    yield from (*gauges.values(), info)
    yield GaugeMetricFamily("stallwatch_agent_ranks", "Live ranks on this node.", len(seats))
    yield GaugeMetricFamily("stallwatch_agent_connected", "1 while the coordinator is reachable.", uplink.connected)
    success = GaugeMetricFamily(
        "stallwatch_agent_extension_success", "0 once an extension has failed.", labels=["extension"]
    )
    for extension in agent.extensions:
        metrics: list[Metric] = []
        with agent.isolating(extension):
            metrics = list(extension.collect())
        yield from metrics
        success.add_metric([extension.name], extension.name not in agent.failed_extensions)
    yield success
