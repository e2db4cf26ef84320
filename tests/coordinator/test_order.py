"""Collectives in another order on some rank. Each case is real code, run with a stand-in that notes its stack."""

import sys
import textwrap

import pytest

from stallwatch.coordinator.replicas.order import find_swaps
from stallwatch.hook.stacks import stack_of, walk
from stallwatch.model.collectives import Call, Entry, Group, GroupState
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.ranks import Members

FILE = "/srv/train.py"
HELPERS = """
def loss():
    all_reduce("loss")
def accuracy():
    all_reduce("accuracy")
def mean(name):
    all_reduce(name)
def share(source):
    if rank == source:
        loss()
    else:
        accuracy()
for step in range(12):
"""


def swaps(body, ranks=3, has_source=True):
    source = HELPERS + textwrap.indent(textwrap.dedent(body), "    ")
    groups, evidence = (GroupState(Group("0", "gloo", Members.of(range(ranks)))),), {}
    for rank in range(ranks):
        entries = []

        def recorder(operation, entries=entries):
            def record(*_):
                frames = tuple(each for each in stack_of(walk(sys._getframe())) if each.file == FILE)
                entries.append(Entry(0, len(entries) + 1, Call(operation), True, frames=frames))

            return record

        names = {name: recorder(name) for name in ("all_reduce", "broadcast", "barrier")}
        exec(compile(source, FILE, "exec"), {"rank": rank, "world": ranks, **names})
        evidence[rank] = RankEvidence(rank, groups=groups, entries=tuple(entries[rank:]))
    return find_swaps(evidence, {FILE: source} if has_source else {})


SWAPPED = {
    "a list": "for metric in [accuracy, loss] if rank == 1 else [loss, accuracy]:\n    metric()",
    "a list made before": "metrics = [accuracy, loss] if rank == 1 else [loss, accuracy]\n[x() for x in metrics]",
    "two arms": """
        all_reduce("gradients")
        if rank == 1:
            all_reduce("accuracy")
            all_reduce("loss")
        else:
            all_reduce("loss")
            all_reduce("accuracy")""",
    "a shared helper": """
        if rank == 1:
            mean("accuracy")
            mean("loss")
        else:
            mean("loss")
            mean("accuracy")""",
}
HEALTHY = {
    "both arms": "share(0)",
    "a root that changes with the step": "share(step % world)",
    "every rank in turn": "for source in range(world):\n    share(source)",
    "two calls with other roots": "share(0)\nshare(1)",
    "rank 1 against the rest": "if (step + (rank == 1)) % 2:\n    loss()\nelse:\n    accuracy()",
    "a conditional expression": "loss() if (step + (rank == 1)) % 2 else accuracy()",
    "rank 0 first": "if rank:\n    barrier('wait')\nif not rank:\n    barrier('done')",
    "the same order from two arms": "if rank:\n    loss()\n    accuracy()\nelse:\n    loss()\n    accuracy()",
}


@pytest.mark.parametrize("body", SWAPPED.values(), ids=SWAPPED)
def test_the_odd_rank_and_both_lines_are_found(body):
    (swap,) = swaps(body)
    assert (swap.ranks, swap.others, swap.has_majority) == ((1,), (0, 2), True)
    assert swap.own != swap.theirs


def test_of_two_ranks_neither_is_the_odd_one():
    assert [each.has_majority for each in swaps(SWAPPED["a list"], ranks=2)] == [False]


def test_without_the_source_a_branch_cannot_be_ruled_out():
    assert swaps(SWAPPED["a list"], has_source=False) == []


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("body", HEALTHY.values(), ids=HEALTHY)
def test_different_lines_alone_are_no_fault(body, ranks):
    assert swaps(body, ranks) == []
