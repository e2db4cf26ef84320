import random

import pytest
from markdown_it import MarkdownIt

from stallwatch.incidents.record import IncidentRecord
from stallwatch.report.markdown import MAX_CHARACTERS, render_markdown
from tests.support.incidents import everything, evidence_of, incident_of, mismatch

MARKUP = [
    "```",
    "````",
    "`",
    "~~~",
    "\n",
    "\r",
    "\u2028",
    "# ",
    "<img src=x>",
    "![a](b)",
    "@all",
    "|",
    "\x1b",
    "\ud800",
]


def markdown_of(incident, evidence, folder="folder"):
    return render_markdown(IncidentRecord.of(incident), folder, (incident, evidence))


def sections(markdown):
    tokens = MarkdownIt().parse(markdown)
    return {tokens[at - 2].content: token.content for at, token in enumerate(tokens) if token.type == "fence"}


def outline(markdown):
    return [
        (token.type, token.content if token.type != "fence" else token.info) for token in MarkdownIt().parse(markdown)
    ]


def test_a_mismatch_reads_from_the_verdict_to_the_guard():
    markdown = markdown_of(*mismatch())
    assert markdown.startswith("# stallwatch incident: mismatch\n")
    found = sections(markdown)
    assert "Culprit: rank 0 on node-0, at /srv/train.py:3" in found["Verdict"]
    assert found["Source"].count(">    8 |     if rank == 0 and step % 6 == 0:") == 1
    rows = [line.split() for line in found["Collectives"].splitlines()]
    assert [row[-1] for row in rows[1:4]] == ["10", "B*", "A*"]
    assert rows[5][:2] == ["B", "all_gather"]
    assert "/srv/train.py:3 in compute\n      dist.all_gather(parts, state)" in found["Stacks"]
    assert "GPUs" not in found


def test_every_kind_of_evidence_is_there():
    found = sections(markdown_of(*everything()))
    assert "rank 0: waiting for rank 1 (what)" in found["Who waits for whom"]
    assert "was killed by SIGKILL" in found["Ranks"]
    assert "rank 0 (culprit) raised Error" in found["Stacks"]
    assert "pass 1: 9 batches, ran out" in found["Data loaders"]
    assert "its GPU fell off bus 0; reboot" in found["GPUs"]
    assert "temperature: 65 C (30 to 65 over 5 min)" in found["GPUs"]
    assert "no dump from rank 4: why" in found["Evidence"]
    assert "rank 1: gap1" in found["Evidence"]


def test_candidates_are_not_called_culprits():
    incident, evidence = mismatch(2)
    markdown = render_markdown(IncidentRecord.of(incident).with_changes(undecided=True), "folder", (incident, evidence))
    assert "rank 0 (candidate)" in markdown
    assert "culprit" not in markdown.lower()


def test_no_verdict_and_no_evidence_still_give_markdown():
    evidence = evidence_of(world_size=2)
    assert "no fault was found" in sections(markdown_of(incident_of(evidence), evidence))["Verdict"]


@pytest.mark.parametrize("seed", range(25))
def test_a_jobs_text_never_leaves_its_code_block(seed):
    text = "".join(random.Random(seed).choices(MARKUP, k=12))
    markdown = markdown_of(*everything(text), folder=text)
    assert outline(markdown) == outline(markdown_of(*everything()))
    assert all(line.isprintable() and ("```" not in line or line == "```") for line in markdown.split("\n"))


def test_an_edited_cause_stays_out_of_the_title():
    record = IncidentRecord.of(mismatch()[0]).with_changes(cause="[x](y)")
    assert render_markdown(record, "folder").startswith("# stallwatch incident\n")


@pytest.mark.parametrize("text", ["x" * 5000, "\0" * 300, "```" * 100], ids=["long", "control", "fences"])
def test_its_size_does_not_depend_on_the_job(text):
    markdown = markdown_of(*everything(text, world_size=100))
    assert len(markdown) <= MAX_CHARACTERS
    assert "(cut here" in markdown
    assert outline(markdown) == outline(markdown_of(*everything()))
