"""Pruning the state folder."""

import os

from stallwatch.incidents import files
from stallwatch.incidents.files import COORDINATOR_KINDS, Store

DAY = 86400


def filled(store, days, kind=files.INCIDENTS):
    names = [files.new_id(day * DAY) for day in days]
    for name, day in zip(names, days, strict=True):
        store.write(kind, name, "dumps/trace_0", b"x" * 100)
        os.utime(store.folder(kind, name), (day * DAY, day * DAY))
    return names


def test_the_oldest_go_past_the_size_cap_but_not_an_open_one(tmp_path):
    store = Store(tmp_path, max_bytes=250)
    names = filled(store, [1, 2, 3, 4])
    assert store.prune(5 * DAY, frozenset(names[:1]), COORDINATOR_KINDS) == names[1:3]


def test_old_ones_go_and_the_users_own_files_stay(tmp_path):
    store = Store(tmp_path, max_age_s=2.5 * DAY)
    names = filled(store, [1, 4])
    (tmp_path / "incidents/notes").mkdir()
    os.utime(tmp_path / "incidents/notes", (0, 0))
    assert store.prune(5 * DAY, frozenset(), COORDINATOR_KINDS) == names[:1]
    assert (tmp_path / "incidents/notes").exists()
