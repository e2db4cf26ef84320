import os
from dataclasses import replace

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.model.collectives import Shape
from stallwatch.model.evidence import Evidence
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


@pytest.mark.parametrize(
    ("inject", "least_named"), [(stop_hosts, 0.9), (change_a_call, 0.5), (swap_two_groups, 0.5), (kill_gpu, 0)]
)
def test_no_innocent_rank_is_named(inject, least_named):
    named = 0
    for seed in SEEDS:
        job = Simulation(seed)
        guilty = inject(job)
        verdict = diagnose(job.outcome())
        if all(len(job.done[rank]) == len(program) for rank, program in job.programs.items()):
            assert verdict is None, seed
        elif verdict.undecided:
            assert not verdict.culprits or guilty & set(verdict.culprit_ranks), (seed, verdict.summary)
        else:
            assert set(verdict.culprit_ranks) <= guilty, (seed, guilty, verdict.summary)
            named += bool(verdict.culprits)
    assert named >= least_named * len(SEEDS)
