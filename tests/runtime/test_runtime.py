"""Supervised tasks, workers for blocking calls, and the clock."""

import asyncio
import subprocess
import sys
import threading

import pytest

from stallwatch.runtime.clock import MAX_GAP_S, AwakeClock
from stallwatch.runtime.supervisor import HEALTHY_AFTER_S, Supervisor
from stallwatch.runtime.worker import Worker, WorkerBusy
from tests.scenarios.harness import PATIENCE_S
from tests.support.coordinator import in_loop, until


def values(supervisor):
    return {(x.name, x.labels["task"]): x.value for family in supervisor.collect() for x in family.samples}


@pytest.mark.parametrize("raises", [True, False])
@in_loop
async def test_a_task_that_ends_is_logged_restarted_and_unhealthy_for_a_while(caplog, raises):
    now, starts = [0.0], []

    async def flaky():
        starts.append(now[0])
        if len(starts) > 1:
            await asyncio.Event().wait()
        elif raises:
            raise KeyError("a job's secret")

    supervisor = Supervisor(lambda: now[0], first_restart_s=0)
    async with supervisor.running(flaky=flaky, steady=asyncio.Event().wait):
        await until(lambda: len(starts) == 2)
        assert list(supervisor.problems()) == ["flaky"]
        assert "secret" not in supervisor.problems()["flaky"]
        assert "the task flaky failed" in caplog.text
        assert [values(supervisor)["stallwatch_task_up", name] for name in ("flaky", "steady")] == [0, 1]
        now[0] = HEALTHY_AFTER_S
        assert (supervisor.problems(), values(supervisor)["stallwatch_task_failures_total", "flaky"]) == ({}, 1)


@in_loop
async def test_a_blocked_worker_is_unhealthy_refuses_more_than_its_limit_and_recovers():
    now, started, released, done = [0.0], threading.Event(), threading.Event(), []
    supervisor = Supervisor()
    disk = supervisor.add_worker(Worker("disk", max_queued=2, clock=lambda: now[0]))
    disk.submit(lambda: (started.set(), released.wait()))
    await until(started.is_set)
    with pytest.raises(WorkerBusy):
        await disk.run(lambda: done.append("past its deadline"), deadline_s=0)
    await asyncio.sleep(0)
    for number in range(2):
        disk.submit(lambda number=number: done.append(number))
    with pytest.raises(WorkerBusy):
        disk.submit(lambda: done.append("past the limit"))
    assert not supervisor.problems()
    now[0] = disk.hung_after_s
    assert (list(supervisor.problems()), values(supervisor)["stallwatch_task_up", "disk"]) == (["disk"], 0)
    released.set()
    await until(lambda: len(done) == 2)
    with pytest.raises(ZeroDivisionError):
        await disk.run(lambda: 1 / 0)
    assert (done, supervisor.problems()) == ([0, 1], {})


def test_a_blocked_worker_does_not_keep_its_process_alive():
    code = "import threading, stallwatch.runtime.worker as w; w.Worker('disk').submit(threading.Event().wait)"
    assert subprocess.run([sys.executable, "-c", code], timeout=PATIENCE_S).returncode == 0


def test_time_spent_suspended_is_not_counted():
    clock = AwakeClock(iter([0, 1, 3601, 3602]).__next__)
    assert [clock(), clock(), clock()] == [1, 1 + MAX_GAP_S, 2 + MAX_GAP_S]
