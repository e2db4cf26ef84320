"""The typed record reads and writes format 1, and loses nothing."""

import json
import random

import pytest

from stallwatch.incidents.record import BadRecord, IncidentRecord
from stallwatch.model.vocabulary import Cause
from tests.release.released import FROZEN

RELEASED = [json.loads(file.read_text()) for file in sorted(FROZEN.glob("state/*/*/incident.json"))]


@pytest.mark.parametrize("written", RELEASED, ids=lambda written: written["job"])
def test_a_released_record_is_written_back_as_it_was_read(written):
    assert IncidentRecord.from_json(written).to_json() == written


def test_the_keys_and_words_of_a_later_release_survive_a_change():
    written = {**RELEASED[0], "cause": "gremlins", "crew": {"name": ["\udc80"]}}
    written["culprits"] = [{**written["culprits"][0], "gpu": 3}]
    assert IncidentRecord.from_json(written).with_changes(dumps=9).to_json() == {**written, "dumps": 9}


def test_a_misspelt_field_is_an_error_and_not_a_new_key():
    with pytest.raises(TypeError, match="has no field resolvd_at"):
        IncidentRecord.from_json(RELEASED[0]).with_changes(resolvd_at=None)


def test_a_revision_keeps_the_incident_and_its_earlier_verdict():
    stall, mismatch = (
        IncidentRecord.from_json(next(x for x in RELEASED if x["job"] == job)) for job in ("stall", "mismatch")
    )
    revised = IncidentRecord.from_json(json.loads(json.dumps(stall.with_verdict_of(mismatch).to_json())))
    assert (revised.id, revised.detected_at) == (stall.id, stall.detected_at)
    assert (revised.cause, revised.sides, revised.quotes) == (Cause.MISMATCH, mismatch.sides, mismatch.quotes)
    assert [(x.cause, x.summary, x.culprits) for x in revised.revisions] == [("stalled", stall.summary, stall.culprits)]


def test_any_damage_is_refused_with_its_place_or_else_kept():
    chance, refused = random.Random(13), 0
    junk = [None, True, -1, 1 << 70, 0.5, "", "never", "2026-01-01T00:00:00", [], [1], {}, {"rank": "0"}]
    for _ in range(1000):
        written = json.loads(json.dumps(chance.choice(RELEASED)))
        key = chance.choice(sorted(written.keys() - {"format"}))
        inner = written[key][0] if isinstance(written[key], list) and written[key] else None
        holder, name = (inner, chance.choice(sorted(inner))) if isinstance(inner, dict) else (written, key)
        holder[name] = chance.choice(junk)
        try:
            assert IncidentRecord.from_json(written).to_json() == written
        except BadRecord as error:
            assert str(error).startswith(f"is damaged: {key}")
            refused += 1
    assert 0 < refused < 1000
