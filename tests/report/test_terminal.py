import pytest

from stallwatch.incidents.record import ActionRecord, IncidentRecord
from stallwatch.report.terminal import (
    action_text,
    evidence_text,
    history_text,
    resolved_text,
    revision_text,
    verdict_text,
    warning_text,
)
from tests.support.incidents import mismatch
from tests.support.saved import FIRST, HISTORY


def record_with(**keys):
    fixed = {"id": FIRST, "job": "train", "timeout_left_s": 1740.0, **HISTORY}
    return IncidentRecord.from_json(IncidentRecord.of(mismatch()[0]).to_json() | fixed | keys)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (
            {"proven": True, "reason": "branch"},
            "cannot continue (mismatch, reason: branch; proven 60 s after progress stopped; "
            "PyTorch would time out in 29 min)",
        ),
        (
            {"proven": False, "cause": "stalled", "reason": "unknown", "timeout_left_s": None},
            "is not moving (stalled; no progress for 60 s)",
        ),
        (
            {"proven": True, "cause": "a_later_word", "reason": None, "began_at": None, "timeout_left_s": None},
            "cannot continue (a_later_word; proven)",
        ),
    ],
)
def test_the_first_line_of_a_verdict(keys, said):
    assert verdict_text(record_with(revisions=[], **keys)).splitlines()[0] == f"stallwatch: job train {said}"


def test_a_revision_is_the_new_verdict_with_its_own_time_and_the_one_it_replaces():
    record = record_with(proven=True, reason="branch")
    *verdict, replaced = revision_text(record).splitlines()
    assert verdict == verdict_text(record).splitlines()
    assert verdict[0].endswith("cannot continue (mismatch, reason: branch; proven 90 s after progress stopped)")
    assert replaced == (
        f"  This replaces the earlier verdict on incident {FIRST}, "
        '"Rank 1 is waiting for its data loader." (stalled, reason: dataloader)'
    )


@pytest.mark.parametrize(
    ("action", "outcome", "detail", "said"),
    [
        ("abort", "started", "", "ending job train, because on_incident is abort (incident ID)"),
        ("abort", "done", "", "ended job train (incident ID)"),
        ("abort", "incomplete", "No answer.", "could not yet end every rank of job train (incident ID). No answer."),
        ("abort", "failed", "Not permitted.", "could not end job train (incident ID). Not permitted."),
        ("restart", "done", "", "action restart on job train: done (incident ID)"),
    ],
)
def test_each_outcome_of_an_action(action, outcome, detail, said):
    taken = ActionRecord(action=action, outcome=outcome, detail=detail, time="2026-12-25T05:13:04.000Z")
    assert action_text(record_with(id="ID"), taken) == f"stallwatch: {said}"


def test_the_history_is_in_order_of_time():
    lines = history_text(record_with(ended_at="2026-12-25T05:13:03.500Z")).splitlines()
    assert [line.split(" UTC  ")[1][:15] for line in lines[1:]] == [
        "detected",
        "diagnosed again",
        "the job ended",
        "could not yet e",
    ]


def test_the_evidence_says_what_is_missing_and_how_to_get_it():
    record = record_with(dumps_on_nodes=True, missing_dumps=[{"rank": n, "reason": "why"} for n in range(10)])
    text = evidence_text(record, "folder", "the disk is full")
    for said in ("no dump from rank 7: why", "no dump from 2 more ranks", f"incidents fetch {FIRST}", "disk is full"):
        assert said in text
    assert "fetch" not in evidence_text(record_with(dumps_on_nodes=True, status="snapshot"), "folder")


def test_a_jobs_text_cannot_add_a_line_or_control_the_terminal():
    def texts(name):
        record = record_with(job=name, id=name, summary=name, revisions=[HISTORY["revisions"][0] | {"summary": name}])
        return [
            *(render(record) for render in (verdict_text, revision_text, resolved_text, history_text)),
            action_text(record, record.actions[0].with_changes(detail=name)),
            evidence_text(record, name, name),
            warning_text("gpu", name, name),
        ]

    assert texts("{a}\n\x1b[2J") == texts(r"{a}\n\x1b[2J")
