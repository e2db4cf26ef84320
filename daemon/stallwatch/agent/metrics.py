"""The agent's metrics. They are built for each scrape, so that the series of a finished job go away."""

from collections.abc import Iterator

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from stallwatch.agent.core import Agent
from stallwatch.agent.uplink.reporter import Uplink

_RANK_GAUGES = {
    "up": "1 while the rank's hook sends heartbeats, 0 while its process runs but sends none.",
    "collectives": "How many collectives the rank has called: the sum of its sequence numbers in all its groups.",
    "still_seconds": "Time since the rank last made progress, that is, started or finished a distributed operation.",
    "idle_seconds": "Time since the rank last made progress or showed another sign of work, such as computing or I/O.",
    "waiting": "1 while the rank has an unfinished operation or is inside a torch.distributed call.",
    "hook_problems": "How many parts of the rank's hook have failed, or cannot work with its version of torch.",
}


def collect(agent: Agent, uplink: Uplink) -> Iterator[Metric]:
    gauges = {
        name: GaugeMetricFamily(f"stallwatch_rank_{name}", text, labels=["job_name", "job_id", "rank"])
        for name, text in _RANK_GAUGES.items()
    }
    info = GaugeMetricFamily(
        "stallwatch_rank_info",
        "Always 1. Its labels say where a live rank runs.",
        labels=["job_name", "job_id", "rank", "job_namespace", "workload", "rank_pod", "rank_node"],
    )
    # A restarted rank can overlap with its old process. Only the newer one gets the series.
    ranks = {
        (x.identity.job, x.identity.job_id, str(x.identity.rank)): x for x in agent.ranks.running() if not x.withdrawn
    }
    for labels, rank in ranks.items():
        status = rank.status()
        values = not status.silent, status.collectives, status.still_s, status.idle_s, status.waiting
        for name, value in zip(gauges, (*values, len(rank.heartbeat.problems)), strict=True):
            gauges[name].add_metric(labels, value)
        pod = rank.identity.workload
        info.add_metric([*labels, rank.identity.namespace, *((pod.owner, pod.pod) if pod else ("", "")), agent.name], 1)
    yield from (*gauges.values(), info)
    yield GaugeMetricFamily("stallwatch_agent_ranks", "Live ranks on this node.", len(ranks))
    yield CounterMetricFamily(
        "stallwatch_agent_ranks_refused",
        "Ranks that had to wait unwatched because the agent was at its limit of ranks for the node or for one user.",
        agent.ranks.refused_count,
    )
    yield GaugeMetricFamily("stallwatch_agent_connected", "1 while the coordinator is reachable.", uplink.connected)
    yield from agent.extension_runner.collect()
