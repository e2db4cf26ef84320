"""The agent's work stays bounded, and off its event loop, however many ranks misbehave."""

import asyncio
import contextlib
import os
import subprocess
import threading
import time
from types import SimpleNamespace

import psutil
import pytest

from stallwatch.agent.core import Agent, no_workload
from stallwatch.agent.inspection import pyspy
from stallwatch.agent.inspection.errors import Unavailable
from stallwatch.agent.ranks import table
from stallwatch.agent.ranks.state import SILENT_AFTER_S
from stallwatch.model.cluster import Abort, Command
from stallwatch.model.evidence import Exit
from stallwatch.model.heartbeat import Heartbeat, Hello
from stallwatch.model.vocabulary import Awaits, Phase
from tests.support.coordinator import in_loop, until


@contextlib.asynccontextmanager
async def agent_with_ranks(count):
    """Each rank is a real process with one child. Yields the agent and its clock, which the test moves."""
    clock = SimpleNamespace(now=0.0)
    agent = Agent("node", lambda: clock.now)
    with contextlib.ExitStack() as stack:
        for number in range(count):
            process = stack.enter_context(subprocess.Popen(["sh", "-c", "cat; :"], stdin=subprocess.PIPE))
            await until(psutil.Process(process.pid).children)
            await agent.ranks.admit(Hello(process.pid, number, count, "job"), process.pid, os.geteuid(), no_workload)
        yield agent, clock


@in_loop
async def test_ranks_that_wait_for_their_loaders_share_one_scan_of_proc_off_the_event_loop(monkeypatch):
    scanning_threads, measured = [], []
    scandir = os.scandir

    def note_scan():
        scanning_threads.append(threading.current_thread())

    async with agent_with_ranks(8) as (agent, clock):
        for clock.now in (0.0, 2.0):
            for rank in agent.ranks:
                rank.on_heartbeat(Heartbeat(Phase.RUNNING, 1, awaits=Awaits.LOADER))
                rank.check_for_work = lambda children, frames: measured.append(set(children))
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", lambda path: (path == "/proc" and note_scan()) or scandir(path))
            await agent.watcher.tick(is_connected=True)
        assert measured == [{child.pid for child in psutil.Process(x.process.pid).children()} for x in agent.ranks]
    assert len(scanning_threads) == 1
    assert threading.current_thread() not in scanning_threads


@in_loop
async def test_py_spy_runs_once_at_a_time_for_a_frozen_rank_and_less_often_while_it_fails(monkeypatch):
    released, calls = threading.Event(), []

    def read_stack(pid):
        calls.append(pid)
        released.wait()
        raise Unavailable("py-spy did not answer in time")

    async def tick_at(now):
        clock.now = now
        await agent.watcher.tick(is_connected=True)

    def is_reading():
        return any(task.get_name() == "stack_reading" for task in asyncio.all_tasks())

    monkeypatch.setattr(pyspy, "read_stack", read_stack)
    async with agent_with_ranks(2) as (agent, clock):
        try:
            for second in range(1, 20):
                await tick_at(SILENT_AFTER_S + second)
        finally:
            released.set()
        await until(lambda: not is_reading())
        assert len(calls) == 2
        for second in range(30, 150):
            await tick_at(second)
            while is_reading():
                await asyncio.sleep(0)
    assert len(calls) == 2 * 9  # for each rank: the first, and then at 30, 31, 33, 37, 45, 61, 91 and 121 s


@in_loop
async def test_a_rank_refused_at_the_limit_is_counted_once_and_admitted_when_there_is_room(monkeypatch, caplog):
    monkeypatch.setattr(table, "MAX_RANKS_PER_USER", 1)
    late = Hello(os.getpid(), 1, 2, "late")
    async with agent_with_ranks(1) as (agent, _):
        for _ in range(3):
            with pytest.raises(table.NoRoom):
                await agent.attach(late, os.getpid(), os.geteuid())
        assert (agent.ranks.refused_count, caplog.text.count("rank 1 of job late is not watched")) == (1, 1)
        next(iter(agent.ranks)).on_exit(Exit(0, 0), time.monotonic())
        assert (await agent.ranks.admit(late, os.getpid(), os.geteuid(), no_workload))[0].identity.job == "late"


@in_loop
async def test_resend_reports_every_identity_again():
    async with agent_with_ranks(2) as (agent, _):
        agent.reporter.next_report()
        assert [status.identity for status in agent.reporter.next_report().ranks] == [None, None]
        await agent.commands.execute(Command(resend=True))
        assert [status.identity.rank for status in agent.reporter.next_report().ranks] == [0, 1]


@in_loop
async def test_an_abort_names_the_ranks_that_the_agent_may_not_signal():
    def forbid(number):
        raise PermissionError

    async with agent_with_ranks(2) as (agent, _):
        ours, theirs = agent.ranks
        theirs.process.send_signal = forbid
        answer = await agent.commands.execute(Command(abort=Abort((ours.process.key, theirs.process.key))))
        await until(lambda: not ours.process.is_alive())
        assert (answer.not_permitted, theirs.process.is_alive()) == ((1,), True)
        await agent.tasks.cancel()
