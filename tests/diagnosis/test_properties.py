import os
from dataclasses import replace

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.model.collectives import Shape
from stallwatch.model.evidence import Evidence
from stallwatch.model.hardware import Fault, Hardware
from stallwatch.model.vocabulary import Reason
from tests.support.simulator import Simulation

SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "40")))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_snapshot_of_a_healthy_job_proves_anything(seed):
    job = Simulation(seed)
    keep, ranks = job.chance.choice([5, 2000]), {}
    for moment, _ in enumerate(job.moves()):
        if moment % 31 == 0:
            # Snapshots are not simultaneous: some ranks' are from earlier moments.
            ranks.update({rank: job.snapshot(rank, keep) for rank in job.programs if job.chance.random() < 0.7})
            verdict = diagnose(Evidence(job.size, ranks, live=True, settled=True))
            assert verdict is None or not verdict.proven, verdict.summary
    assert all(len(job.done[rank]) == len(program) for rank, program in job.programs.items())
    assert diagnose(job.outcome()) is None


def stop_hosts(job):
    ranks = job.chance.sample(range(job.size), job.chance.choice([1, 1, 2]) if job.size > 2 else 1)
    job.host_stops_at = {rank: job.somewhere_late(rank) for rank in ranks}
    return set(ranks)


def kill_gpu(job):
    rank = job.chance.randrange(job.size)
    job.gpu_dies_at = {rank: job.somewhere_late(rank)}
    return {rank}


def change_a_call(job):
    rank = job.chance.randrange(job.size)
    index = job.somewhere_late(rank, lambda op: op.call.operation in ("all_reduce", "reduce_scatter"))
    op = job.programs[rank][index]
    change = job.chance.choice([{"operation": "broadcast"}, {"dtype": "int16"}, {"inputs": (Shape((7,)),)}])
    job.programs[rank][index] = replace(op, call=replace(op.call, **change))
    return {rank}


def swap_two_groups(job):
    rank = job.chance.randrange(job.size)
    program = job.programs[rank]
    index = job.somewhere_late(rank, lambda op: op.group.name == "0")
    if program[index - 1].blocks_stream:
        program[index - 1], program[index] = program[index], program[index - 1]
    else:
        program[index], program[index + 1] = program[index + 1], program[index]
    return {rank}


def is_named(verdict, guilty):
    """Whether the verdict names a culprit. Fails if that rank is innocent, or if no candidate is guilty."""
    if verdict.undecided:
        assert not verdict.culprits or guilty & set(verdict.culprit_ranks), (guilty, verdict.summary)
        return False
    assert set(verdict.culprit_ranks) <= guilty, (guilty, verdict.summary)
    return bool(verdict.culprits)


@pytest.mark.parametrize(("inject", "least_named"), [(stop_hosts, 0.9), (change_a_call, 0.5), (swap_two_groups, 0.5)])
def test_no_innocent_rank_is_named(inject, least_named):
    named = 0
    for seed in SEEDS:
        job = Simulation(seed)
        guilty = inject(job)
        verdict = diagnose(job.outcome())
        if all(len(job.done[rank]) == len(program) for rank, program in job.programs.items()):
            assert verdict is None, seed
        else:
            named += is_named(verdict, guilty)
    assert named >= least_named * len(SEEDS)


def stands_out(job, rank):
    """Whether the entries can tell a rank's dead GPU from the healthy ones that wait for it.

    They can only where its watchdog died too, before it reported collectives that the other members have finished.
    One such collective is not enough in a group of two, where either member could be at fault.
    """
    unreported = [job.programs[rank][index] for index in sorted(job.done[rank] - job.reported[rank])]
    groups = [op.group for op in unreported if not op.call.is_transfer]
    if len(set(groups)) < len(groups):
        return True
    return bool(unreported) and not unreported[0].call.is_transfer and len(unreported[0].group.members) > 2


def test_a_dead_gpu_is_named_exactly_where_the_entries_show_it():
    expectations = set()
    for seed in range(3 * len(SEEDS)):
        job = Simulation(seed)
        (dead,) = kill_gpu(job)
        cut_short = job.outcome()
        whole = Evidence(job.size, {rank: job.snapshot(rank) for rank in job.programs})
        expected = stands_out(job, dead)
        assert is_named(diagnose(whole), {dead}) == expected, seed
        assert is_named(diagnose(cut_short), {dead}) <= expected, seed
        expectations.add(expected)
    assert expectations == {True, False}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_dead_gpu_is_always_named_where_its_driver_reports_a_fault(seed):
    job = Simulation(seed)
    (dead,) = kill_gpu(job)
    ranks = dict(job.outcome().ranks)
    fault = Fault(Reason.GPU_FAULT, "fell off the bus, Xid 79", "reboot the node")
    ranks[dead] = replace(ranks[dead], hardware=Hardware(faults=(fault,)))
    verdict = diagnose(Evidence(job.size, ranks))
    assert (verdict.cause, verdict.reason, verdict.undecided) == ("stuck", "gpu_fault", False)
    assert verdict.culprit_ranks == (dead,)
