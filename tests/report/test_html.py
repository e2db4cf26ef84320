import re
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stallwatch.model.evidence import Evidence, Failure, LoaderPass, RankEvidence, Thread
from stallwatch.model.frames import Frame
from stallwatch.model.hardware import Hardware, Series
from stallwatch.model.verdict import Culprit, Verdict, WaitsFor
from stallwatch.model.vocabulary import Cause, Reason
from stallwatch.report.html import render_report
from tests.report.page import page_of
from tests.support.incidents import TORCH, TRAIN, everything, evidence_of, incident_of, mismatch

MARKUP = "\"'></title></style><img src=x>&lt;{{7*7}}"
FIELDS = (
    "id job namespace status summary note advice claim quoted action arguments what why gap host file function "
    "source before Error message worker site world nccl op dtype pipe temperature GPU- reboot heat"
)


def page_with(*ranks, verdict=None, **fields):
    evidence = evidence_of(*ranks, **fields)
    return page_of(incident_of(evidence, verdict), evidence)


def structure(page):
    return [(element.tag, sorted(element.attributes)) for element in page.descendants()]


def test_the_verdict_comes_first_in_plain_words():
    verdict = page_of(*mismatch()).one("section")
    assert verdict.one("h1").text == "Rank 0 made a different call"
    assert verdict.one(".tags").texts(".tag") == ["cause: mismatch", "reason: branch", "proven"]
    assert verdict.one(".sides").rows() == [
        ["rank 0 culprit", "all_gather", "float32[2]", "train.py:3 in compute"],
        ["ranks 1-7 (7)", "all_reduce", "bfloat16[4096]", "train.py:7 in <module>"],
    ]
    assert verdict.texts(".here") == ["8 if rank == 0 and step % 6 == 0:", "3 dist.all_gather(parts, state)"]
    assert verdict.one(".advice").text == "What to do. Make every rank take the branch."


def test_the_culprits_traceback_comes_before_other_evidence():
    text = page_of(*everything()).one("#verdict").text
    assert text.index("Error: message") < text.index("action") < text.index("claim")
    assert "not proven" in text
    assert "Approximate" in text


@pytest.mark.parametrize("cause", Cause)
def test_an_undecided_verdict_calls_nobody_a_culprit(cause):
    incident, evidence = everything()
    verdict = replace(incident.verdict, cause=cause, undecided=True)
    page = page_of(replace(incident, verdict=verdict), evidence)
    assert "culprit" not in page.one("body").text
    assert "0" not in page.one("h1").text
    assert "undecided" in page.one(".tags").texts(".tag")


def test_no_fault_is_qualified_by_what_is_missing():
    page = page_with(RankEvidence(0, gaps=("py-spy is not installed",)), world_size=4)
    assert page.one("h1").text == "No fault was found"
    assert "1 of 4 ranks" in page.one(".summary").text
    assert page.one("#missing").rows() == [["rank 0", "py-spy is not installed"], ["ranks 1-3", "No dump was read."]]


def test_without_any_evidence_there_is_still_a_page():
    evidence = Evidence(0, {})
    verdict = Verdict(Cause.LOST, False, "Gone.", (Culprit(3),))
    page = page_of(incident_of(evidence, verdict, began_at=1e300, detected_at=float("nan")), evidence)
    assert page.texts("h1") == ["Lost contact with rank 3"]
    assert not page.all("h2")


def test_markup_from_the_job_shows_as_text():
    page = page_of(*everything(MARKUP))
    assert structure(page) == structure(page_of(*everything()))
    text = page.one("body").text
    assert [field for field in FIELDS.split() if field + MARKUP[:14] not in text] == []
    assert f"job{MARKUP}" in page.one("title").text


@settings(max_examples=30, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.text(st.sampled_from("<>&\"'\0\x1b\r\n\x0c\u202e\ud800\udcff") | st.characters(), max_size=20))
def test_any_text_gives_a_printable_page_with_no_foreign_element(text):
    page = page_of(*everything(text))
    assert page.raw_text.replace("\n", "").isprintable()
    assert {tag for tag, _ in structure(page)} <= {tag for tag, _ in structure(page_of(*everything()))}


def test_every_link_leads_within_the_page():
    page = page_of(*everything())
    assert [link.attributes["href"] for link in page.one("nav").all("a")] == [
        f"#{section.attributes['id']}" for section in page.all("section")[1:]
    ]
    assert not re.search(r"https?:|@import|<script|src=", render_report(*everything()))


def test_1024_ranks_stay_under_5_mb_even_when_all_differ_and_every_text_is_long():
    assert len(render_report(*everything('"' * 2500, 1024)).encode()) < 5_000_000


def test_size_does_not_grow_with_the_job():
    small, large = (len(render_report(*everything(world_size=size))) for size in (256, 4096))
    assert large < small * 1.05


def test_stacks_are_grouped_by_ranks_with_the_culprit_first():
    stacks = page_of(*mismatch(culprit=5)).one("#stacks").all(".stack")
    assert [stack.one("summary").text for stack in stacks] == [
        "rank 5 culprit now at train.py:3 in compute",
        "ranks 0-4, 6-7 (7) now at train.py:7 in <module>",
    ]
    assert [own.one("code").text for own in stacks[0].all(".own")] == [
        f"{TRAIN}:9 in <module>",
        f"{TRAIN}:3 in compute",
    ]


def test_a_dump_is_not_passed_off_as_a_live_stack():
    _, evidence = mismatch()
    page = page_with(replace(evidence.ranks[0], stack=()))
    assert "oldest unfinished operation called at train.py:3" in page.one(".stack").text


@pytest.mark.parametrize("source", ["a\nb\nc\n", "\ufeffa\r\nb\r\nc", "a\rb\rc"])
def test_line_ends_and_byte_order_marks_do_not_show(source):
    page = page_with(RankEvidence(0, stack=(Frame(TRAIN, 2, "f"),)), sources={TRAIN: source})
    assert page.one(".listing").texts("div") == ["1a", "2b", "3c"]


@pytest.mark.parametrize("line", [-1, 0, 4])
def test_a_line_outside_its_file_quotes_nothing(line):
    page = page_with(RankEvidence(0, stack=(Frame(TRAIN, line, "f"),)), sources={TRAIN: "a\x0cb\nc\nd"})
    assert not page.all(".listing")


def test_a_deep_stack_is_cut_but_keeps_the_users_frame():
    stack = (*TORCH * 100, Frame(TRAIN, 1, "mine"), *TORCH * 100)
    traceback = page_with(RankEvidence(0, stack=stack)).one(".traceback")
    assert traceback.texts(".own") == [f"{TRAIN}:1 in mine"]
    left_out = sum(map(int, re.findall(r"(\d+) frames left out", traceback.text)))
    assert len(traceback.all("code")) + left_out == len(stack)
    assert left_out > 900


def test_a_stuck_loader_worker_is_unfolded():
    worker = Thread("DataLoader worker 1", (Frame(TRAIN, 1, "__getitem__"),))
    verdict = Verdict(Cause.STALLED, False, "", (Culprit(0),), reason=Reason.DATALOADER)
    stack = page_with(RankEvidence(0, threads=(worker,)), verdict=verdict).one(".stack")
    assert "DataLoader worker 1 train.py:1 in __getitem__" in stack.one("summary").text
    assert "open" in stack.attributes


def test_errors_about_a_peer_fold_though_their_messages_differ():
    ranks = [RankEvidence(rank, failure=Failure("RuntimeError", f"port {rank}", from_peer=True)) for rank in range(3)]
    assert page_with(*ranks).texts("summary") == ["ranks 0-2 RuntimeError because another rank is gone or late"]


def test_a_pass_that_ran_out_shows_though_its_rank_has_begun_the_next():
    old = LoaderPass("train.py:6", 1, 12, True)
    ahead = RankEvidence(0, loaders=(old, LoaderPass("train.py:6", 2, 9, True), LoaderPass("train.py:6", 3, 1)))
    rows = page_with(ahead, RankEvidence(1, loaders=(old, LoaderPass("train.py:6", 2, 10)))).one("#loaders").rows()
    assert [[cell for cell in row[1:] if cell] for row in rows[1:]] == [
        ["2", "rank 0", "9", "ran out of data"],
        ["2", "rank 1", "10", "has not run out"],
        ["3", "rank 0", "1", "has not run out"],
    ]


def test_victims_at_second_hand_are_drawn_further_from_the_culprit():
    among_victims = WaitsFor((0, 1, 2), (0, 1, 2, 3), "c")
    waits = (WaitsFor((0,), (2,), "a"), WaitsFor((1,), (3,), "a"), WaitsFor((2, 3), (4,), "b"), among_victims)
    section = page_with(verdict=Verdict(Cause.STALLED, False, "", (Culprit(4),), waits=waits)).one("#waits")
    across = {node.one("title").text: node.attributes["transform"] for node in section.all(".node")}
    assert sorted(across, key=lambda name: int(re.findall(r"\d+", across[name])[0])) == [
        "rank 4",
        "ranks 2-3",
        "ranks 0-1",
    ]
    assert len(section.all(".arrow")) == 2


@pytest.mark.parametrize("blamed", [(0,), (0, 2), (0, 1, 2, 3)])
def test_a_deadlock_is_drawn_as_a_whole_cycle(blamed):
    ring = tuple(WaitsFor((rank,), ((rank + 1) % 4,), "send") for rank in range(4))
    section = page_with(verdict=Verdict(Cause.DEADLOCK, True, "", tuple(map(Culprit, blamed)), waits=ring))
    assert len(section.all(".node")) == len(section.all(".arrow")) == 4


def test_the_timeline_gives_the_delay_and_the_time_left():
    timeline = page_of(*mismatch()).one("#timeline")
    assert timeline.one(".moments").texts("b")[1:] == [
        "Diagnosed, 1.2 s later",
        "PyTorch's timeout is due, 10 min after that",
    ]
    assert timeline.one(".chart").texts(".remark") == ["last: all_gather #10", "last: all_reduce #10"]


def test_a_plot_keeps_a_single_spike_and_drops_readings_that_are_no_numbers():
    values = [0.0] * 5000
    values[1234], values[7] = 90.0, float("nan")
    history = (Series("temperature", "C", tuple(range(5000, 0, -1)), tuple(values)), Series("power", "W", (), ()))
    (plot,) = page_with(RankEvidence(0, hardware=Hardware(history=history))).all("figure")
    heights = [float(point.split(",")[1]) for point in plot.one("polyline").attributes["points"].split()]
    assert heights.count(0) == 1
    assert len(heights) < 250
    assert "0 to 90 C" in plot.text
