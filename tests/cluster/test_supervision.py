"""The coordinator's own troubles show in /healthz and the metrics, and stop no diagnosis."""

import asyncio
import logging

from stallwatch.coordinator import core
from stallwatch.coordinator.jobs import registry
from stallwatch.coordinator.monitor import driver
from stallwatch.coordinator.monitor.machine import JobMachine
from stallwatch.runtime.worker import Worker
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.disk import hanging
from tests.support.simulated_nodes import Job, joined


@in_loop
async def test_a_hung_disk_stops_no_verdict_and_no_abort_and_shows_in_health(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "SAVING_S", 0.1)
    jobs = [Job(f"job{number}", nodes=1, per_node=3) for number in range(40)]  # more than any default pool has threads
    async with coordinator_in(tmp_path, on_incident="abort") as rig, joined(*(rig.nodes(job)[0] for job in jobs)):
        await asyncio.gather(*map(rig.monitor_of, jobs))
        with hanging(monkeypatch):
            for job in jobs:
                job.strike("mismatch", 1)
            await until(lambda: all(any(x.abort for x in job.members[0].commands) for job in jobs))
            assert [each.culprit_ranks for each in rig.records] == [(1,)] * 40
            assert (await rig.ask("/metrics"))[1].count("stallwatch_incident_open{") == 40
            with monkeypatch.context() as later:
                real = Worker.blocked_s
                later.setattr(Worker, "blocked_s", property(lambda worker: real.fget(worker) and 3600.0))
                status, text = await rig.ask("/healthz")
                assert (status, "disk_records: one call has been blocked" in text) == (503, True)
                assert 'stallwatch_task_up{task="disk_records"} 0.0' in (await rig.ask("/metrics"))[1]
                assert (await rig.ask("/healthz?liveness"))[0] == 200
        await until(lambda: len(list(tmp_path.glob("state/incidents/*/incident.json"))) == 40)
        assert await rig.ask("/healthz") == (200, "ok\n")


@in_loop
async def test_an_incident_shows_as_soon_as_it_is_announced_and_never_waits_for_pruning(tmp_path, monkeypatch):
    job = Job()
    with hanging(monkeypatch, "prune"):
        async with coordinator_in(tmp_path, on_incident="abort") as rig, joined(*rig.nodes(job)):
            monitor = await rig.monitor_of(job)
            for node in job.members:
                node.sends_dumps.clear()
            job.strike("mismatch", 1)
            await until(lambda: job.members[0].kept)
            assert monitor.machine.public_state == "incident"
            assert "stallwatch_incident_open{" in (await rig.ask("/metrics"))[1]
            for node in job.members:
                node.sends_dumps.set()
            await until(lambda: any(command.abort for command in job.members[0].commands))


@in_loop
async def test_a_monitor_that_fails_shows_in_health_and_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(driver, "AFTER_FAILURE_S", 0.1)
    job = Job()
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        with monkeypatch.context() as broken:
            broken.setattr(JobMachine, "handle", lambda *arguments: 1 / 0)
            await until(lambda: "the task job_monitor failed on job simulated" in caplog.text)
        status, text = await rig.ask("/healthz")
        assert (status, text.startswith("job_monitor: it failed with ZeroDivisionError")) == (503, True)
        job.strike("mismatch", 2)
        assert (await rig.incident_of(job))["cause"] == "mismatch"


@in_loop
async def test_a_background_task_that_dies_takes_no_monitor_with_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("stallwatch.incidents.files.Store.prune", lambda *arguments: 1 / 0)
    job = Job()
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        await until(lambda: "the task pruning failed" in caplog.text)
        assert 'stallwatch_task_up{task="pruning"} 0.0' in (await rig.ask("/metrics"))[1]
        await rig.monitor_of(job)
        job.strike("mismatch", 2)
        assert (await rig.incident_of(job))["cause"] == "mismatch"


@in_loop
async def test_a_job_past_the_limit_is_logged_counted_and_watched_once_there_is_room(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(registry, "MAX_JOBS", 1)
    monkeypatch.setattr(core, "READMIT_EVERY_S", 0.1)
    first, second = Job("first", nodes=1), Job("second", nodes=1)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(first)):
        await rig.monitor_of(first)
        async with joined(*rig.nodes(second)):
            await until(lambda: "not watching rank 0 of job second on second-0" in caplog.text)
            assert "stallwatch_coordinator_refused_ranks_total 2.0" in (await rig.ask("/metrics"))[1]
            first.end()
            await rig.monitor_of(second)


@in_loop
async def test_the_debug_log_and_the_api_say_why_a_stall_is_not_reported(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "stallwatch")
    job = Job()
    async with coordinator_in(tmp_path, stall_after=3600) as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        job.strike("stalled", 3)
        await until(lambda: "Not reported: the last sign of work was" in caplog.text)
        assert "job simulated: PROGRESSING -> SUSPECT" in caplog.text
        assert "Not reported: " in (await rig.ask("/api/jobs"))[1]
