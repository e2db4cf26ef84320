"""Positions in a group whose two backends share one counter."""

import random

import pytest

from stallwatch.recorder.numbering import Numbering, number_apart
from tests.support.dumps import entry

BACKENDS = ("gloo", "nccl2")


def positions_read(seed, buffer, read_every):
    """For each entry of each reading: the position that it is given, and its true one."""
    chance, known = random.Random(seed), Numbering({}, {})
    history, gloo_share = {backend: [] for backend in BACKENDS}, chance.choice([0.05, 0.5])
    for number in range(1, 201):
        backend = "gloo" if chance.random() < gloo_share else "nccl2"
        history[backend].append(entry(number, f"{backend}:all_reduce", record_id=len(history[backend])))
        if number % read_every == 0:
            dumps = {name: {"entries": [dict(x) for x in entries[-buffer:]]} for name, entries in history.items()}
            known = number_apart(dumps, {"0"}, {}, known)
            yield from (
                (x["collective_seq_id"], x["record_id"] + 1) for dump in dumps.values() for x in dump["entries"]
            )


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize(("buffer", "read_every"), [(500, 100), (10, 10)], ids=["never wraps", "read in time"])
def test_every_position_is_known_while_no_entry_goes_unread(seed, buffer, read_every):
    given, true = zip(*positions_read(seed, buffer, read_every), strict=True)
    assert given == true


def test_after_entries_went_unread_a_position_is_right_or_left_out():
    pairs = [pair for seed in range(100) for pair in positions_read(seed, 20, 50)]
    assert all(given in (0, true) for given, true in pairs)
    assert any(given == true > 100 for given, true in pairs), "the other backend's count should give some"
    assert any(given == 0 for given, _ in pairs)
