"""Incidents and warnings on their way to the state folder, also when the disk is full or hangs."""

import asyncio
import errno
import json
import os
import stat
import time

import pytest
from typer.testing import CliRunner

from stallwatch.cli.app import app
from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.collector import CollectedDumps
from stallwatch.coordinator.jobs.attempt import JobAttempt
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.notify.listener import Listener
from stallwatch.incidents import files
from stallwatch.incidents.files import Store
from stallwatch.incidents.record import MissingCode, MissingDump
from stallwatch.model.cluster import RankIdentity
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.incident import JobWarning
from stallwatch.model.verdict import Culprit, Verdict
from stallwatch.model.vocabulary import Cause, WarningKind
from stallwatch.runtime.supervisor import Supervisor
from tests.scenarios.harness import PATIENCE_S
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.disk import hanging

JOB = JobAttempt(RankIdentity("id", "job", 0, 1), 0.0)
STALL = Verdict(Cause.STALLED, False, "Rank 0 is late.", (Culprit(0),))
EXIT = Verdict(Cause.EXITED, True, "Rank 0 has died.", (Culprit(0),))
EVIDENCE, DUMPS = Evidence(1, {0: RankEvidence(0)}), CollectedDumps({0: b"data"})


class Heard(Listener):
    def __init__(self):
        self.events = []

    def on_incident(self, record):
        self.events.append(record.cause)

    def on_saved(self, record, folder, problem):
        self.events.append(problem)


def coordinator_on(folder, **caps):
    coordinator = Coordinator(Store(folder, **caps), Policy(), Supervisor(), lambda: 0.0)
    coordinator.notifier.listeners.append(Heard())
    return coordinator


async def open_and_save(incidents, deadline_s=PATIENCE_S):
    name = (await incidents.open(JOB, STALL, -1.0)).id
    await incidents.save(name, STALL, EVIDENCE, DUMPS, deadline_s)
    return name


def stored(folder, name):
    return json.loads((folder / "incidents" / name / "incident.json").read_text())


@in_loop
async def test_a_full_disk_costs_the_evidence_but_not_the_alert_and_the_record_follows_later(tmp_path, monkeypatch):
    def no_space(path, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    coordinator = coordinator_on(tmp_path)
    with monkeypatch.context() as full:
        full.setattr("pathlib.Path.replace", no_space)
        name = await open_and_save(coordinator.incidents)
        await coordinator.incidents.flush(PATIENCE_S)
    assert coordinator.notifier.listeners[-1].events == ["stalled", "No space left on device"]
    assert coordinator.incidents.counts == {"stalled": 1}
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    await coordinator.incidents.retention.prune()
    await until((tmp_path / "incidents" / name / "incident.json").exists)
    assert [each["code"] for each in stored(tmp_path, name)["missing_dumps"]] == ["write_failed"]


@in_loop
async def test_a_refused_record_is_written_soon_after_space_returns_with_no_further_event(tmp_path, monkeypatch):
    refusals = []

    def no_space(*_):
        refusals.append(None)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("stallwatch.incidents.retention.MIN_GAP_S", 0.01)
    incidents = coordinator_on(tmp_path).incidents
    with monkeypatch.context() as full:
        full.setattr("os.mkdir", no_space)
        name = await open_and_save(incidents)
        upkeep = asyncio.create_task(incidents.retention.run())
        await until(lambda: len(refusals) > 30)
    await until((tmp_path / "incidents" / name / "incident.json").exists)
    upkeep.cancel()
    assert stored(tmp_path, name)["cause"] == "stalled"
    assert incidents.repository.write_failures < 15, "retries are not counted"


@in_loop
async def test_the_last_incident_is_the_newest_after_the_clock_has_gone_back(tmp_path, monkeypatch):
    earlier, real_time = coordinator_on(tmp_path).incidents, time.time
    names = [await open_and_save(earlier)]
    await earlier.flush(PATIENCE_S)
    monkeypatch.setattr("time.time", lambda: real_time() - 7200)
    restarted = coordinator_on(tmp_path).incidents
    names += [await open_and_save(restarted) for _ in range(3)]
    await restarted.flush(PATIENCE_S)
    assert names == sorted(names)
    shown = CliRunner().invoke(app, ["incidents", "--state-dir", str(tmp_path), "--json", "show", "last"])
    assert json.loads(shown.stdout)["id"] == names[-1]


@in_loop
async def test_other_users_can_read_nothing_in_the_state_folder(tmp_path):
    (tmp_path / "warnings.jsonl.1").touch(0o644)  # from an earlier release
    incidents = coordinator_on(tmp_path).incidents
    await open_and_save(incidents)
    incidents.repository.append_warning(b"{}\n")
    await incidents.flush(PATIENCE_S)
    modes = {path.name: path.stat().st_mode for path in tmp_path.rglob("*")}
    assert {"warnings.jsonl", "incident.json", "trace_0"} <= modes.keys()
    assert [name for name, mode in modes.items() if mode & stat.S_IRWXO] == []


@pytest.mark.parametrize(("file", "key"), [("pending.json", "notes"), ("incident.json", "culprits")])
@in_loop
async def test_a_record_with_a_null_stops_neither_the_start_nor_the_pages(tmp_path, caplog, file, key):
    state = tmp_path / "state"
    earlier = coordinator_on(state).incidents
    name = await open_and_save(earlier)
    await earlier.flush(PATIENCE_S)
    document, folder = stored(state, name), state / "incidents" / name
    (folder / "incident.json").unlink()
    (folder / file).write_text(json.dumps({**document, key: None}))
    async with coordinator_in(tmp_path) as rig:
        await until(lambda: f"{file} is damaged: {key}: should be a list" in caplog.text)
        assert [(await rig.ask(path))[0] for path in ("/incidents", f"/incidents/{name}")] == [200, 404]


@in_loop
async def test_a_state_folder_that_is_a_file_costs_no_alert(tmp_path):
    (tmp_path / "incidents").touch()
    coordinator = coordinator_on(tmp_path)
    await open_and_save(coordinator.incidents)
    assert coordinator.notifier.listeners[-1].events[0] == "stalled"
    assert coordinator.incidents.repository.write_failures > 0


@in_loop
async def test_a_hung_disk_queues_little_and_gets_the_latest_record_when_it_returns(tmp_path, monkeypatch):
    coordinator = coordinator_on(tmp_path)
    repository = coordinator.incidents.repository
    name = await open_and_save(coordinator.incidents)
    with hanging(monkeypatch) as calls:
        for dumps in range(3000):
            repository.update(repository.records[name].with_changes(dumps=dumps))
        await until(lambda: calls)
        assert repository.write_failures == 0
        for job in range(3000):
            coordinator.warnings.add(JobWarning(WarningKind.GPU, "hot", job_id=str(job)))
        assert repository.write_failures >= 3000 - 1024
    await until(lambda: stored(tmp_path, name)["dumps"] == 2999)
    assert calls.count("write") <= 2


@in_loop
async def test_an_id_that_another_process_has_taken_is_not_used(tmp_path, monkeypatch):
    ids = iter(f"20260101T000000Z-{suffix}" for suffix in ("aaaa", "aaaa", "bbbb", "bbbb", "cccc"))
    monkeypatch.setattr(files, "new_id", lambda unix_s: next(ids))
    first, second = coordinator_on(tmp_path).incidents, coordinator_on(tmp_path).incidents
    names = [await open_and_save(incidents) for incidents in (first, second, second)]
    assert [name[-4:] for name in names] == ["aaaa", "bbbb", "cccc"]


@in_loop
async def test_a_revision_keeps_the_earlier_report_and_the_dump_of_a_rank_that_has_died(tmp_path):
    incidents = coordinator_on(tmp_path).incidents
    name = await open_and_save(incidents)
    await incidents.revise(name, JOB, EXIT)
    gone = CollectedDumps(missing={0: MissingDump(rank=0, reason="it has ended", code=MissingCode.UNAVAILABLE)})
    await incidents.save(name, EXIT, EVIDENCE, gone, PATIENCE_S)
    await until(lambda: stored(tmp_path, name)["cause"] == "exited")
    folder, record = tmp_path / "incidents" / name, stored(tmp_path, name)
    assert (record["dumps"], record["missing_dumps"], record["revisions"][0]["cause"]) == (1, [], "stalled")
    assert STALL.summary in (folder / "report-1.html").read_text()
    assert EXIT.summary in (folder / "report.html").read_text()
    assert (folder / "evidence-1.binpb").exists()


@in_loop
async def test_the_coordinator_prunes_neither_an_open_incident_nor_an_agents_dumps(tmp_path):
    incidents = coordinator_on(tmp_path, max_age_s=3600).incidents
    still_open, closed = await open_and_save(incidents), await open_and_save(incidents)
    incidents.close(closed, JOB)
    await until(lambda: "ended_at" in stored(tmp_path, closed))
    Store(tmp_path).write(files.NODE_DUMPS, closed, "trace_0", b"data")
    for folder in tmp_path.glob("*/*"):
        os.utime(folder, (0, 0))
    await incidents.retention.prune()
    assert sorted(tmp_path.glob("*/*")) == [tmp_path / "incidents" / still_open, tmp_path / "node-dumps" / closed]
    assert list(incidents.repository.records) == [still_open]


@in_loop
async def test_a_damaged_record_is_named_in_the_log_and_hides_no_other(tmp_path, caplog):
    earlier = coordinator_on(tmp_path).incidents
    good, bad = await open_and_save(earlier), await open_and_save(earlier)
    await until(lambda: len(list(tmp_path.glob("incidents/*/incident.json"))) == 2)
    (tmp_path / "incidents" / bad / "incident.json").write_text(json.dumps({**stored(tmp_path, bad), "culprits": 7}))
    incidents = coordinator_on(tmp_path).incidents
    await incidents.load()
    assert list(incidents.repository.records) == [good]
    assert f"{bad}/incident.json is damaged: culprits: should be a list" in caplog.text


@in_loop
async def test_a_flood_of_warnings_is_counted_but_not_all_written(tmp_path):
    warnings, file = coordinator_on(tmp_path).warnings, tmp_path / "warnings.jsonl"
    for job in ["flood"] * 500 + ["other"]:
        warnings.add(JobWarning(WarningKind.GPU, "hot", job, job))
    await until(lambda: file.exists() and "other" in file.read_text())
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert (len(lines), lines[-1]["job"], lines[-1]["rank"], warnings.counts["gpu"]) == (121, "other", None, 501)
