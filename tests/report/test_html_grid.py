from dataclasses import replace

import pytest

from stallwatch.model.collectives import UNKNOWN, Call, Entry, GroupState, Shape
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.verdict import Culprit, Verdict
from stallwatch.model.vocabulary import Cause
from tests.report.page import page_of
from tests.support.incidents import ALL_GATHER, ALL_REDUCE, evidence_of, group_of, incident_of, mismatch

PAIR = group_of(range(2))


def member(rank, *entries, issued=UNKNOWN, group=PAIR, connecting=False, **fields):
    return RankEvidence(rank, groups=(GroupState(group, issued, connecting),), entries=entries, **fields)


def done(position, call=ALL_REDUCE):
    return Entry(0, position, call, True)


def pending(position, call=ALL_REDUCE):
    return Entry(0, position, call, False)


def section(*ranks, verdict=None):
    evidence = evidence_of(*ranks)
    return page_of(incident_of(evidence, verdict), evidence).one("#collectives")


def grid(collectives):
    return {label: " ".join(cells).strip() for label, *cells in collectives.one(".grid").rows()}


def odd_rows(collectives):
    return [row.one(".who").text for row in collectives.one(".grid").all("tr") if row.all(".odd")]


def test_identical_ranks_fold_and_the_odd_cell_is_marked():
    collectives = page_of(*mismatch(1024, entries=6, culprit=517)).one("#collectives")
    assert grid(collectives) == {
        "collective": "1 2 3 ▾",
        "rank 517 culprit": "A✓ A✓ B…",
        "ranks 0-516, 518-1023 (1,023)": "A✓ A✓ A…",
    }
    assert odd_rows(collectives) == ["rank 517"]
    assert [row[:3] for row in collectives.one(".keys").rows()] == [
        ["A", "all_reduce", "4,096 \N{MULTIPLICATION SIGN} bfloat16"],
        ["B", "all_gather", "16 \N{MULTIPLICATION SIGN} float32 gathered"],
    ]


@pytest.mark.parametrize(
    ("peer", "cells"),
    [
        (member(1, done(1), done(2), issued=2), "A✓ A✓ \N{EN DASH}"),
        (member(1, pending(3), issued=3), "✓ ✓ A…"),  # a dump of unfinished entries only
        (member(1, issued=2), "· · \N{EN DASH}"),
        (member(1), "? ? ? nothing unfinished in this group"),
        (member(1, pending(1), generation=-1), "? ? ? has called init_process_group a different number of times"),
        (member(1, done(1), current=False), "A✓ ? ? its record may be out of date"),
        (member(1, issued=1, connecting=True), "~ \N{EN DASH} \N{EN DASH}"),
        (RankEvidence(1), "? ? ? has no record of this group"),
        (RankEvidence(7), "? ? ? no evidence"),
    ],
)
def test_not_issued_is_claimed_only_where_the_evidence_says_so(peer, cells):
    assert grid(section(member(0, done(1), done(2), pending(3)), peer))["rank 1"] == cells


def test_shapes_that_may_differ_share_a_letter():
    square = Call("all_reduce", (Shape((64, 64)),), dtype="bfloat16")
    collectives = section(member(0, pending(1)), member(1, pending(1, square)))
    assert grid(collectives)["ranks 0-1"] == "A…"
    assert not odd_rows(collectives)


def test_a_coalesced_operation_is_not_called_odd():
    assert not odd_rows(section(member(0, pending(1)), member(1, pending(1, Call("coalesced")))))


def test_sends_and_receives_take_no_place_among_the_collectives():
    collectives = section(
        member(0, done(1), pending(1, Call("send", peer=1)), pending(2, Call("send", peer=1))),
        member(1, done(1), pending(1, Call("recv"))),
    )
    assert grid(collectives) == {"collective": "1", "ranks 0-1": "A✓"}
    assert collectives.one(".transfers").rows() == [
        ["rank 0", "send to rank 1 (2 times)"],
        ["rank 1", "recv from an unknown rank"],
    ]


def test_the_window_follows_the_verdict_though_the_host_has_run_ahead():
    verdict = Verdict(Cause.STUCK, False, "", group=PAIR, position=500)
    ahead = member(0, *map(done, range(1, 500)), *map(pending, range(500, 900)))
    rows = grid(section(ahead, member(1, pending(3)), verdict=verdict))
    assert "499 500 ▾ 501" in rows["collective"]
    assert rows["rank 0"].endswith("A… has called up to #899")
    assert rows["rank 1"].endswith("last called #3; unfinished since #3")


def test_an_innocent_minority_is_not_marked_odd():
    group = group_of(range(3))
    ranks = [member(rank, pending(1, ALL_GATHER if rank else ALL_REDUCE), group=group) for rank in range(3)]
    verdict = Verdict(Cause.MISMATCH, True, "", (Culprit(1), Culprit(2)), group=group, position=1)
    assert odd_rows(section(*ranks, verdict=verdict)) == ["ranks 1-2"]


def test_two_opinions_mark_both_sides():
    verdict = Verdict(Cause.MISMATCH, True, "", (Culprit(0), Culprit(1)), undecided=True, group=PAIR, position=1)
    collectives = section(member(0, pending(1)), member(1, pending(1, ALL_GATHER)), verdict=verdict)
    assert odd_rows(collectives) == ["rank 0", "rank 1"]


def test_the_group_of_the_verdict_comes_first_and_the_rest_are_counted():
    incident, evidence = mismatch(1024, entries=6)
    last_node = evidence.ranks[1023].groups[1].group
    collectives = page_of(replace(incident, verdict=replace(incident.verdict, group=last_node)), evidence)
    groups = collectives.all(".group")
    assert groups[0].one("summary").text.startswith("tp (1017)")
    assert f"Not shown: {129 - len(groups)} more groups." in collectives.texts(".more")
