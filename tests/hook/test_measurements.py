"""What the hook measures in a moving job, and that the job does not notice."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch.agent.ranks.measurements import collective_share
from stallwatch.hook import job_settings, sampler
from stallwatch.hook.cpu_waits import CpuWaits
from stallwatch.hook.stacks import walk
from stallwatch.hook.steps import StepCounter
from stallwatch.model.collectives import Call, Entry, Group
from stallwatch.model.ranks import Members
from stallwatch.model.vocabulary import ReplicaChecks, TimeUse


@pytest.mark.slow
def test_the_job_and_its_compiler_notice_nothing():
    seen = json.loads(subprocess.check_output([sys.executable, Path(__file__).parent / "jobs/measured.py"]))
    assert seen["measured"] == seen["bare"]  # weights, graphs, graph breaks, compiled frames, dispatched operations
    assert seen["bare"][0]["operations"] and all(seen["bare"][1]["compiler"])
    assert seen["interrupted"] and seen["problems"] == []
    assert seen["steps"] == 10 and seen["checks"] >= 2 and seen["gc_s"] > 0
    assert seen["batches"] == 2 and seen["loader_s"] >= 0.1  # and none of the prefetching thread's


def test_of_several_optimizers_one_is_counted_until_it_rests():
    class Optimizer:
        param_groups = ()

    now, generator, critic = [0.0], Optimizer(), Optimizer()
    counter = StepCounter(lambda: now[0])
    for optimizers in [(generator, critic, critic)] * 5 + [(critic,)] * 15:
        now[0] += 1
        for each in optimizers:
            counter.note_step(each)
    assert (counter.last.number, counter.last.took_s) == (5 + 6, 1.0)


@pytest.mark.parametrize(
    ("file", "function", "use"),
    [
        ("/srv/train.py", "save_checkpoint", TimeUse.CHECKPOINT),
        ("/site-packages/torch/serialization.py", "_save", TimeUse.CHECKPOINT),
        ("/site-packages/torch/serialization.py", "load", TimeUse.CODE),
        ("/site-packages/torch/utils/checkpoint.py", "checkpoint", TimeUse.CODE),
        ("/site-packages/torch/utils/data/dataloader.py", "__next__", TimeUse.LOADER),
    ],
)
def test_what_a_frame_is_for(file, function, use):
    names = {"look": lambda: sampler.host_use(list(walk(sys._getframe())))}
    exec(compile(f"def {function}(): return look()", file, "exec"), names)
    assert names[function]() is use


@pytest.mark.parametrize(
    ("line", "folder", "quota", "figure", "second"),
    [
        ("0::/job/step", "job", ("cpu.max", "50000 100000"), "throttled_usec", 10**6),
        ("0::/", "", ("cpu.max", "50000 100000"), "throttled_usec", 10**6),
        ("3:cpu,cpuacct:/pod", "cpu", ("cpu.cfs_quota_us", "50000"), "throttled_time", 10**9),
        ("0::/job", "job", ("cpu.max", "max 100000"), "throttled_usec", 0),
    ],
)
def test_throttling_counts_only_as_far_as_the_thread_waited(tmp_path, line, folder, quota, figure, second):
    group, task = tmp_path / "cgroups" / folder, tmp_path / "task/7"
    group.mkdir(parents=True)
    task.mkdir(parents=True)
    (tmp_path / "cgroup").write_text(f"{line}\n")
    (group / quota[0]).write_text(quota[1])
    waits = CpuWaits(tmp_path, tmp_path / "cgroups")
    waits.find_quotas()
    for waited_s, throttled_s in [(10, 10), (13, 11), (15, 20)]:
        (task / "schedstat").write_text(f"1 {waited_s * 10**9} 1")
        (group / "cpu.stat").write_text(f"nr_periods 5\n{figure} {throttled_s * second}\n")
        waits.update(7)
    assert (waits.waited_s, waits.throttled_s) == pytest.approx((5, 3 if second else 0))


def test_the_share_of_collectives_covers_only_the_profiles_time():
    groups, call = [Group("0", "nccl2", Members.of([0, 1]))], Call("all_reduce")
    entries = [Entry(0, n, call, True, n * 10**9, duration_ns=(1 if n < 7 else 6) * 10**8) for n in range(10)]
    assert collective_share([*entries, Entry(0, 10, call, False, 10**10)], groups, 3.0) == pytest.approx(0.6)
    assert collective_share([each._replace(duration_ns=0) for each in entries], groups, 3.0) == 0


@pytest.mark.parametrize(("text", "checks"), [(" GPU", "gpu"), ("No", "off"), ("1", "on"), ("cuda", "on")])
def test_the_switch_for_replicas(text, checks):
    settings = job_settings.read({"STALLWATCH_CHECK_REPLICAS": text})
    assert settings.check_replicas is ReplicaChecks(checks) and bool(settings.complaints) == (text == "cuda")
