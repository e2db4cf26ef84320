import asyncio
import errno
import json
import os

from stallwatch.coordinator.incidents import Incidents, Listener
from stallwatch.coordinator.jobs.registry import JobAttempt, JobSummary
from stallwatch.incidents import files
from stallwatch.incidents.files import Store
from stallwatch.model.cluster import Dump, RankIdentity
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.incident import JobWarning
from stallwatch.model.verdict import Culprit, Verdict
from stallwatch.model.vocabulary import Cause, WarningKind
from stallwatch.runtime.clock import MAX_GAP_S, AwakeClock

DAY = 86400


def filled(store, days):
    names = [files.new_id(day * DAY) for day in days]
    for name, day in zip(names, days, strict=True):
        store.write(files.INCIDENTS, name, "dumps/trace_0", b"x" * 100)
        os.utime(store.folder(files.INCIDENTS, name), (day * DAY, day * DAY))
    return names


def test_the_oldest_go_past_the_size_cap_but_not_an_open_one(tmp_path):
    store = Store(tmp_path, max_bytes=250)
    names = filled(store, [1, 2, 3, 4])
    assert store.prune(5 * DAY, keep=frozenset(names[:1])) == names[1:3]


def test_old_ones_go_and_the_users_own_files_stay(tmp_path):
    store = Store(tmp_path, max_age_s=2.5 * DAY)
    names = filled(store, [1, 4])
    (tmp_path / "incidents/notes").mkdir()
    os.utime(tmp_path / "incidents/notes", (0, 0))
    assert store.prune(5 * DAY) == names[:1]
    assert (tmp_path / "incidents/notes").exists()


class Heard(Listener):
    def __init__(self):
        self.events = []

    def on_incident(self, document):
        self.events.append(document["cause"])

    def on_saved(self, document, folder, problem):
        self.events.append(problem)


class OneDump:
    async def dumps(self, name, wanted, force):
        return {0: Dump(0, b"data")}


def open_one(store):
    async def scene():
        job = JobAttempt(RankIdentity("id", "job", 0, 1), 0.0)
        verdict = Verdict(Cause.STALLED, False, "late", (Culprit(0),))
        await incidents.open(job, JobSummary(), 1.0, verdict, Evidence(1, {0: RankEvidence(0)}), OneDump(), {0})

    incidents, heard = Incidents(store, lambda: 0.0), Heard()
    incidents.listeners.append(heard)
    asyncio.run(scene())
    return incidents, heard.events


def test_a_full_disk_costs_the_evidence_but_not_the_alert(tmp_path, monkeypatch):
    def no_space(path, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pathlib.Path.replace", no_space)
    incidents, events = open_one(Store(tmp_path))
    assert events == ["stalled", "No space left on device"]
    assert incidents.incident_counts == {"stalled": 1}
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_flood_of_warnings_is_counted_but_not_all_written(tmp_path):
    incidents = Incidents(Store(tmp_path), lambda: 0.0)
    for job in ["flood"] * 500 + ["other"]:
        incidents.warn(JobWarning(WarningKind.GPU, "hot", job, job))
    incidents._journal.shutdown()
    lines = [json.loads(line) for line in (tmp_path / "warnings.jsonl").read_text().splitlines()]
    assert (len(lines), lines[-1]["job"], lines[-1]["rank"], incidents.warning_counts["gpu"]) == (
        121,
        "other",
        None,
        501,
    )


def test_time_spent_suspended_is_not_counted():
    clock = AwakeClock(iter([0, 1, 3601, 3602]).__next__)
    assert [clock(), clock(), clock()] == [1, 1 + MAX_GAP_S, 2 + MAX_GAP_S]
