"""A job whose ranks are folded must look to the coordinator as it would if they were not."""

import random
from contextlib import closing
from dataclasses import asdict, replace

import pytest

from stallwatch.agent.uplink.folder import RANKS_PER_CHECK, RankFolder
from stallwatch.coordinator.jobs.attempt import AgentConnection
from stallwatch.coordinator.jobs.registry import Registry
from stallwatch.diagnosis import diagnose
from stallwatch.model.cluster import Answer, FromAgent, NodeReport, RankIdentity, RankStatus
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import LoaderPass
from stallwatch.model.folding import LARGE_JOB, reports_waits_at_once
from stallwatch.model.hardware import Hardware
from stallwatch.model.heartbeat import SequenceCounter
from stallwatch.model.ranks import Members
from stallwatch.model.replicas import RankChecks, WeightCheck
from stallwatch.model.vocabulary import Phase
from stallwatch.wire import codec, folding, saved
from tests.diagnosis.test_properties import change_a_call, kill_gpu, stop_hosts, swap_two_groups
from tests.recordings.replay import Replay, events_of
from tests.scenarios.table import scenarios_on
from tests.support.simulator import Simulation

SIZE = 2 * LARGE_JOB
FLAGS = ("silent", "stopped", "told_to_end", "failed", "ended", "withdrawn", "recovers_itself")
RECORDED = [(x, each) for x in ("gloo", "nccl", "nccl2") for each in scenarios_on(x) if each.is_recorded and each.cause]


def sent(**parts):
    return codec.decode(FromAgent, codec.encode(FromAgent(**parts)))


def through_folds(evidence, per_node):
    ranks = list(evidence.ranks.values())
    answers = (Answer(evidence=tuple(ranks[at : at + per_node])) for at in range(0, len(ranks), per_node))
    folds = [fold for answer in answers for fold in sent(answer=folding.fold_evidence(answer)).answer.folded_evidence]
    return replace(evidence, ranks={each.rank: each for each in folding.unfold_evidence(folds)})


def without_times(rank):
    return replace(rank, entries=tuple(x._replace(created_ns=0, duration_ns=0) for x in rank.entries))


def assert_folding_changes_nothing(evidence, per_node):
    folded = through_folds(evidence, per_node)
    assert folded.ranks == {number: without_times(rank) for number, rank in evidence.ranks.items()}
    assert diagnose(folded) == diagnose(evidence)
    return folded


@pytest.mark.parametrize("fault", [stop_hosts, kill_gpu, change_a_call, swap_two_groups])
@pytest.mark.parametrize("seed", range(8))
def test_random_layouts_get_the_same_verdict(seed, fault):
    job = Simulation(seed)
    fault(job)
    evidence, chance = job.outcome(), job.chance
    ranks = {
        number: replace(
            rank,
            host=f"node-{number // 3}",
            still_s=chance.random(),
            cpu_s=chance.random(),
            loaders=(LoaderPass("train.py:7", 1, 50, age_s=chance.random()),),
            hardware=chance.choice([None, Hardware(f"GPU-{number}", number, busy=chance.random() < 0.5)]),
        )
        for number, rank in evidence.ranks.items()
    }
    assert_folding_changes_nothing(replace(evidence, ranks=ranks, live=True, settled=True), chance.choice([1, 4, 8]))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "scenario"), RECORDED, ids=str)
def test_recorded_faults_get_the_same_verdict(backend, scenario):
    with closing(Replay(scenario.ranks)) as job:
        for event in events_of(backend, scenario.name):
            job.play(*event)
        evidence = job.evidence(settled=True)
    light = {number: replace(rank, entries=rank.entries[-200:]) for number, rank in evidence.ranks.items()}
    assert_folding_changes_nothing(replace(evidence, ranks=light), per_node=8)


def test_ranks_that_are_alike_share_their_entries_across_nodes_and_are_saved_whole():
    one = next(iter(Simulation(0).outcome().ranks.values()))
    evidence = replace(Simulation(0).outcome(), ranks={x: replace(one, rank=x, still_s=x / 8) for x in range(600)})
    folded = through_folds(evidence, per_node=8)
    assert len({id(rank.entries) for rank in folded.ranks.values()}) == 1
    assert saved.unpack(saved.pack(folded)).ranks == evidence.ranks


def test_damaged_or_swollen_folds_are_refused():
    ranks = tuple(Simulation(0).outcome().ranks.values())
    fold = folding.fold_evidence(Answer(evidence=ranks)).folded_evidence[0]
    many = 1 + (4 << 20) // len(fold.shared)
    swollen = {name: getattr(fold, name) * many for name in ("ranks", "groups", "times")}
    for change in ({"shared": b"\xff"}, {"shared": b""}, {"times": ()}, {"hardware": (Hardware(),) * 99}, swollen):
        with pytest.raises(codec.BadMessage):
            folding.unfold_evidence([replace(fold, **change)])


class Cluster:
    """A registry, and the folder of each connection if it has any."""

    def __init__(self, folds):
        self.now, self.folds, self.agents, self.folders = 0.0, folds, {}, {}
        self.registry = Registry(lambda: self.now, lambda job: None)

    def connect(self, node):
        if node in self.agents:
            self.agents[node].connected = False
        self.agents[node], self.folders[node] = AgentConnection(node, None, self.now), RankFolder()

    def send(self, node, statuses, is_answer=False):
        report, folder = NodeReport(tuple(statuses)), self.folders[node]
        if self.folds and is_answer:
            answer = folder.answer(Answer(statuses=report.ranks), with_evidence=False)
            report = NodeReport(answer.statuses, folded=answer.folded_statuses)
        elif self.folds:
            report = folder.report(report)
        report = sent(report=report).report
        for status in report.ranks:
            self.registry.update(self.agents[node], status)
        for folded in report.folded:
            self.registry.update_folded(self.agents[node], folded)

    def seen(self):
        """All that the rest of the coordinator can learn."""
        facts = {}
        for job in self.registry.jobs:
            summary = {name: x for name, x in vars_of(job.summary(self.now)).items() if not callable(x)}
            whole = job.collectives_range(), job.recovers_itself(), job.has_crashed(), job.has_live_ranks()
            ranks = {n: (x.status, x.heard_at, x.is_waiting, x.presence(self.now)) for n, x in job.ranks.items()}
            facts[job.id, job.known_since] = summary, whole, ranks
        return facts


def vars_of(summary):
    return asdict(replace(summary, progress_of=int, recovers_itself=bool, has_crashed=bool))


def random_status(chance, rank, generation, is_new):
    """Times are multiples of a power of two, so that sums do not depend on their order."""
    has_groups, job = is_new or chance.random() < 0.02, "ab"[rank % 4 == 3]
    return RankStatus(
        f"process-{rank}",
        RankIdentity(job, job, rank, SIZE, age_s=500.0) if is_new else None,
        groups_changed=has_groups,
        groups=(Group(str(chance.randrange(3)), "nccl", Members.of(range(SIZE))),) * has_groups,
        counters=(SequenceCounter(chance.randrange(100)),),
        phase=Phase.STARTING if chance.random() < 0.02 else Phase.RUNNING,
        generation=generation,
        progress=chance.randrange(100),
        waiting=chance.random() < 0.5,
        timeout_s=chance.choice([0.0, 64.0, 512.0]),
        **{name: chance.choice([0, 1, 2, 16, 40]) / 8 for name in ("still_s", "idle_s", "waited_s")},
        **{name: True for name in FLAGS if chance.random() < 0.004},
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_reports_give_the_same_summaries_and_statuses(seed):
    chance, clusters = random.Random(seed), (Cluster(False), Cluster(True))
    known, generations, most_folds = set(), [1, 1, 1], 0
    for _ in range(60):
        node, pause_s = chance.randrange(3), chance.choice([0, 0.25, 1, 1, 8])
        is_new = node not in known or chance.random() < 0.05
        is_answer = not is_new and chance.random() < 0.2
        generations[node] += chance.random() < 0.05
        ranks = chance.sample(range(4 * node, 4 * node + 4), chance.choice([1, 4]) if is_answer else 4)
        statuses = [random_status(chance, rank, generations[node], is_new) for rank in ranks]
        known.add(node)
        for cluster in clusters:
            cluster.now += pause_s
            if is_new:
                cluster.connect(f"node-{node}")
            cluster.send(f"node-{node}", statuses, is_answer)
        assert clusters[1].seen() == clusters[0].seen()
        most_folds = max(most_folds, sum(len(job.folds) for job in clusters[1].registry.jobs))
    assert most_folds >= 3
    for job in list(clusters[1].registry.jobs):
        clusters[1].registry.remove(job)
    assert not any(agent.folds or agent.processes for agent in clusters[1].agents.values())


def folded_cluster():
    cluster = Cluster(True)
    cluster.connect("node")
    cluster.send("node", [RankStatus("p", RankIdentity("id", "job", 0, SIZE))])
    cluster.send("node", [RankStatus("p", progress=1)])
    return cluster, cluster.registry.processes["p"]


def test_a_moving_fold_is_not_read_and_does_not_wake_the_monitor_but_a_stopped_one_does():
    cluster, process = folded_cluster()
    process.job.changed.clear()
    cluster.send("node", [RankStatus("p", progress=2)])
    assert (process.job.summary(0.0).progress, process.basics.progress, process.job.changed.is_set()) == (2, 1, False)
    cluster.send("node", [RankStatus("p", progress=2, still_s=0.5)])
    assert process.job.changed.is_set()


def test_a_fold_cannot_speak_for_another_node_and_damage_in_it_leaves_the_earlier_status():
    cluster, process = folded_cluster()
    fold = folding.fold_statuses([RankStatus("p", progress=9)])
    cluster.registry.update_folded(other := AgentConnection("other", None, 0.0), fold)
    assert (process.status.progress, other.folds) == (1, {})
    cluster.registry.update_folded(process.agent, replace(fold, statuses=b"\xff"))
    assert process.status.progress == 1


def test_a_small_job_is_sent_as_it_is():
    folder = RankFolder()
    folder.report(NodeReport((RankStatus("p", RankIdentity("id", "job", 0, LARGE_JOB)),)))
    report = NodeReport((RankStatus("p"),), weight_checks=(RankChecks("p", (WeightCheck(1, 3),)),))
    assert folder.report(report) is report
    assert all(reports_waits_at_once(rank, LARGE_JOB) for rank in range(LARGE_JOB))


@pytest.mark.parametrize("size", [LARGE_JOB + 1, 16_384, 131_072])
def test_some_ranks_on_every_gpu_of_a_node_report_their_waits_at_once(size):
    prompt = [rank for rank in range(size) if reports_waits_at_once(rank, size)]
    assert 100 <= len(prompt) <= 160
    assert {rank % 8 for rank in prompt} == set(range(8))


def test_nodes_keep_the_weight_checks_of_the_same_steps_whenever_they_joined():
    def kept(first_step):
        folder, status = RankFolder(), RankStatus("p", RankIdentity("id", "job", 0, 4 * RANKS_PER_CHECK))
        checks = tuple(WeightCheck(1, step) for step in range(first_step, 200, 8))
        report = folder.report(NodeReport((status,), weight_checks=(RankChecks("p", checks),)))
        return [check.step for check in report.weight_checks[0].checks]

    assert kept(0) == [0, 32, 64, 96, 128, 160, 192]
    assert kept(40) == [64, 96, 128, 160, 192]
