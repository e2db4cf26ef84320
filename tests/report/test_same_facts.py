"""Each part of a report gives the same line and the same state for the same thing."""

from dataclasses import replace

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.model.collectives import Entry, GroupState
from stallwatch.model.evidence import Exit, Failure, RankEvidence
from stallwatch.model.frames import Frame
from tests.report.page import page_of
from tests.support.dumps import load_folder
from tests.support.incidents import ALL_REDUCE, REDUCING, TRAIN, evidence_of, group_of, incident_of, mismatch
from tests.support.shared import real_dumps

GLOO = replace(group_of(range(2)), backend="gloo")
RAISED = (Frame(TRAIN, 2, "compute"), Frame(TRAIN, 9, "<module>"))


def rank(number, calls, **fields):
    entries = tuple(Entry(0, at + 1, ALL_REDUCE, True, at + 1, REDUCING) for at in range(calls))
    return RankEvidence(number, groups=(GroupState(GLOO, calls),), entries=entries, **fields)


def page_for(*ranks):
    evidence = evidence_of(*ranks, live=True)
    return page_of(incident_of(evidence, diagnose(evidence)), evidence)


def test_a_crash_is_on_one_line_and_the_collective_that_it_broke_has_failed():
    victim = rank(0, 6, failure=Failure("RuntimeError", "closed by peer", REDUCING, from_peer=True), exit=Exit(1))
    page = page_for(victim, rank(1, 5, failure=Failure("KeyError", "x", RAISED), exit=Exit(1), stack=REDUCING[-1:]))
    for part in (page.one(".sides").one("tr"), page.one("#ranks").all("tr")[1], page.one(".stack").one("summary")):
        assert ("rank 1" in part.text, "train.py:2 in compute" in part.text) == (True, True)
    assert [row[5:7] for row in page.one(".grid").rows()[1:]] == [["A✓", "\N{EN DASH}"], ["A✓", "A✗"]]


def test_a_rank_that_is_only_ahead_or_raises_by_itself_has_no_failed_collective():
    assert not page_for(rank(0, 6), rank(1, 5)).one(".grid").all(".failed")
    assert not page_for(rank(0, 6, failure=Failure("KeyError", "x", REDUCING)), rank(1, 6)).one(".grid").all(".failed")


def test_an_excerpt_is_shown_once_and_backticks_are_code():
    incident, evidence = mismatch()
    quote = replace(incident.verdict.quotes[0], place=incident.verdict.culprits[0].place)
    verdict = replace(incident.verdict, quotes=(quote,), advice="Call `<b>pause()` first.")
    page = page_of(replace(incident, verdict=verdict), evidence)
    assert (len(page.one("#verdict").all(".listing")), page.one(".advice").texts("code")) == (1, ["<b>pause()"])


@pytest.mark.real_dumps
def test_each_late_rank_is_shown_with_its_own_group():
    evidence = load_folder(real_dumps("nvrx_lock_gil_2nd")).evidence
    verdict = diagnose(evidence)
    actions = {side.ranks: side.action for side in verdict.sides}
    assert (actions[10,], "(74)" in actions[15,]) == ("has not called it", True)
    assert page_of(incident_of(evidence, verdict), evidence).one(".grid").all(".presumed-late")
