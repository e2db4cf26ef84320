"""Jobs whose ranks are folded, on the real link."""

import json
import re

import pytest

from stallwatch.agent.uplink import remote
from stallwatch.coordinator import rpc
from stallwatch.coordinator.detectors import core as detectors
from stallwatch.coordinator.evidence import collector
from stallwatch.coordinator.monitor.machine import SHOW_SUSPECT_AFTER_S
from stallwatch.model.cluster import ToAgent
from stallwatch.model.folding import LARGE_JOB
from stallwatch.model.vocabulary import Presence
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, joined

CULPRIT = 300
FACTS = ("cause", "reason", "proven", "undecided", "culprits", "sides", "quotes")


def large_job():
    return Job(nodes=5, per_node=LARGE_JOB // 4, stall_after=0.5)


async def verdict_on(folder, cause, folding_nodes):
    job = large_job()
    async with coordinator_in(folder) as rig, joined(*rig.nodes(job)):
        monitor = await rig.monitor_of(job)
        await until(lambda: len(monitor.job.folds) == folding_nodes and all(x.reports > 2 for x in job.members))
        job.strike(cause, CULPRIT)
        incident = await rig.incident_of(job)
        await until(lambda: monitor.job.recent_summary(rig.coordinator.now()).longest_still_s >= SHOW_SUSPECT_AFTER_S)
        metrics = (await rig.ask("/metrics"))[1]
    assert [culprit["rank"] for culprit in incident["culprits"]] == [CULPRIT]
    lags = [line for line in metrics.splitlines() if line.startswith("stallwatch_rank_sequence_lag{")]
    assert (f'rank="{CULPRIT}"' in lags[0] and lags[0].endswith(" 1.0")) == (cause == "stalled")
    # The position is that of the step at which the fault happened to strike.
    return json.loads(re.sub(r"#[\d,]+", "#N", json.dumps({name: incident[name] for name in FACTS})))


@pytest.mark.parametrize("cause", ["mismatch", "stalled"])
@in_loop
async def test_the_verdict_is_the_same_with_a_coordinator_that_reads_no_folds(tmp_path, monkeypatch, cause):
    folded = await verdict_on(tmp_path / "new", cause, folding_nodes=5)
    monkeypatch.setattr(rpc, "ToAgent", lambda *parts, reads_folds=False, **named: ToAgent(*parts, **named))
    assert await verdict_on(tmp_path / "old", cause, folding_nodes=0) == folded


@in_loop
async def test_agents_that_fold_and_older_ones_share_a_job(tmp_path, monkeypatch):
    folders = iter([None, None])
    monkeypatch.setattr(remote, "RankFolder", lambda usual=remote.RankFolder: next(folders, usual()))
    assert (await verdict_on(tmp_path, "mismatch", folding_nodes=3))["proven"]


@in_loop
async def test_a_very_large_job_is_sampled_in_parts_and_profiled_around_its_suspects(tmp_path, monkeypatch):
    monkeypatch.setattr(collector, "MAX_SAMPLED_RANKS", LARGE_JOB // 4)
    monkeypatch.setattr(detectors, "MAX_PROFILED_RANKS", LARGE_JOB)
    job = large_job()
    async with coordinator_in(tmp_path, sample_every=0) as rig, joined(*rig.nodes(job)):
        monitor = await rig.monitor_of(job)
        for count in range(1, job.nodes + 1):
            await monitor._collector.sample()
            assert sum(any(command.sample for command in node.commands) for node in job.members) == count
        suspect = job.size - 2
        monitor.detectors.stragglers._suspects = [suspect]
        chosen = set(monitor.detectors._ranks_to_profile())
        assert {0, suspect} <= chosen < set(range(job.size))
        assert len(chosen.intersection(job.members[-1].ranks)) > 16


@pytest.mark.parametrize(("reads_folds", "period_s"), [(True, 20), (False, 8)])
@in_loop
async def test_the_nodes_of_a_large_cluster_report_seldom_and_are_not_lost_for_it(
    tmp_path, monkeypatch, reads_folds, period_s
):
    monkeypatch.setattr(rpc.remote, "report_gap_s", lambda nodes: 5.0)
    monkeypatch.setattr(rpc, "ToAgent", lambda *parts, **named: ToAgent(*parts, **named | {"reads_folds": reads_folds}))
    job = Job(nodes=1, per_node=2)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        attempt, link = (await rig.monitor_of(job)).job, job.members[0].link
        assert link.report_gap_s + link.report_every_s == period_s
        rank = attempt.ranks[0]
        for silence_s, presence, reachable in ((29, Presence.WATCHED, 2), (31, Presence.LOST, 0)):
            now = rank.heard_at + silence_s
            assert (rank.presence(now), attempt.summary(now).reachable) == (presence, reachable)
