"""The index follows the folders, and sums outlive pruning."""

import json
import shutil
import time
from functools import partial

import pytest

from stallwatch.incidents import index, pruned
from stallwatch.incidents.files import COORDINATOR_KINDS, Store
from stallwatch.incidents.index import Index
from stallwatch.incidents.sums import By, summarise
from tests.support.history import DAY, store


@pytest.fixture(autouse=True)
def always_saved(monkeypatch):
    monkeypatch.setattr(index, "SAVE_AFTER", 1)


def jobs_in(state):
    return [row.job for row in Index(state).refresh().rows]


def prune_all(state):
    folder = Store(state, max_age_s=DAY)
    remove = partial(pruned.remove_keeping_row, folder)
    return folder.prune(time.time() + 2 * DAY, frozenset(), COORDINATOR_KINDS, remove)


def test_only_what_others_have_added_or_changed_is_read_again(tmp_path, monkeypatch):
    _, changed, deleted = (store(tmp_path, 1000 - n, job=job) for n, job in enumerate("abc"))
    assert jobs_in(tmp_path) == ["a", "b", "c"]
    file = tmp_path / "incidents" / changed / "incident.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "job": "new"}))
    shutil.rmtree(tmp_path / "incidents" / deleted)
    added, read, read_incident = store(tmp_path, 100, job="d"), [], index.read_incident
    monkeypatch.setattr(index, "read_incident", lambda at, file: read.append(at.name) or read_incident(at, file))
    assert (jobs_in(tmp_path), read) == (["a", "new", "d"], [changed, added])


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x.replace(b"sft", b"xyz")])
def test_a_damaged_index_is_rebuilt(tmp_path, damage):
    store(tmp_path)
    jobs_in(tmp_path)
    whole = (file := tmp_path / "index/incidents").read_bytes()
    file.write_bytes(damage(whole))
    assert (jobs_in(tmp_path), file.read_bytes()) == (["sft"], whole)


def test_sums_are_the_same_after_pruning_and_without_the_index(tmp_path):
    for day in range(3):
        store(tmp_path, (day + 1) * DAY, team="vision", restarted_at=100, resumed_at=130)
    before = [summarise(Index(tmp_path).refresh().rows, by) for by in By]
    assert (len(prune_all(tmp_path)), list((tmp_path / "incidents").iterdir())) == (3, [])
    shutil.rmtree(tmp_path / "index")
    assert [summarise(Index(tmp_path).refresh().rows, by) for by in By] == before


def test_a_record_stays_until_its_row_is_written(tmp_path):
    store(tmp_path)
    (tmp_path / "pruned").touch()
    assert (prune_all(tmp_path), jobs_in(tmp_path)) == ([], ["sft"])


def test_a_damaged_line_is_reported_and_a_repeated_one_counts_once(tmp_path):
    store(tmp_path)
    prune_all(tmp_path)
    (file,) = (tmp_path / "pruned").iterdir()
    file.write_bytes(file.read_bytes() * 2 + b'[]\n{"id": 1}\n{"id')
    for _ in range(2):
        rows, (problem,) = Index(tmp_path).refresh()
        assert (len(rows), problem.problem) == (1, f"{file} is damaged in 3 of its lines")


def test_the_oldest_days_go_at_the_size_limit(tmp_path, monkeypatch):
    for day, job in enumerate(("new", "old"), 1):
        store(tmp_path, day * DAY, job=job)
    prune_all(tmp_path)
    monkeypatch.setattr(pruned, "MAX_BYTES", 1)
    pruned.drop_oldest_days(Store(tmp_path))
    monkeypatch.undo()
    assert jobs_in(tmp_path) == ["new"]
