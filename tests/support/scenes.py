"""Short ways to write down evidence."""

from dataclasses import replace

from stallwatch.model.collectives import UNKNOWN, Call, Entry, Group, GroupState, Shape, TransferCount
from stallwatch.model.evidence import Evidence, Failure, RankEvidence, Transfer, Wait
from stallwatch.model.frames import Frame
from stallwatch.model.ranks import Members
from stallwatch.model.vocabulary import WaitKind

PEER_ERROR = Failure("RuntimeError", "Connection closed by peer", from_peer=True)
OWN_ERROR = Failure("ValueError", "bad sample", (Frame("/srv/train.py", 9, "load"),))


def group(size, backend="gloo", name="0"):
    return Group(name, backend, Members.of(range(size) if isinstance(size, int) else size), timeout_s=600)


def at(*lines):
    """Innermost first."""
    return tuple(Frame("/srv/train.py", line, f"f{depth}") for depth, line in enumerate(reversed(lines)))[::-1]


def rank(number, world, done=0, then=(), issued=UNKNOWN, connecting=False, **facts):
    """A rank that has finished `done` all_reduces in `world`, and has the operations in `then` outstanding."""
    calls = [Call(name, (Shape((4,)),), (Shape((4,)),), "float32") for name in ["all_reduce"] * done + list(then)]
    entries = tuple(Entry(0, index + 1, call, index < done) for index, call in enumerate(calls))
    if then and world.on_host:
        facts.setdefault("wait", Wait(WaitKind.COLLECTIVE, world))
    facts.setdefault("host", "node")
    return RankEvidence(number, groups=(GroupState(world, issued, connecting),), entries=entries, **facts)


def in_transfer(world, operation, peer, tag=0):
    return Wait(WaitKind.TRANSFER, world, (Transfer(operation, peer, tag),))


def with_state(evidence, **facts):
    return replace(evidence, groups=(replace(evidence.groups[0], **facts),))


def blocked_in_transfer(number, world, operation, peer, tag=0, earlier=(), **facts):
    """As today's hook reports it: the call is observed, and every transfer is counted."""
    counts = (TransferCount(operation, peer, tag, 1), *(TransferCount(*each, tag, 1) for each in earlier))
    wait = replace(in_transfer(world, operation, peer, tag), observed=True)
    return with_state(rank(number, world, wait=wait, **facts), transfers=counts, all_transfers_seen=True)


def live(*ranks, settled=True, **facts):
    size = max((len(state.group.members) for each in ranks for state in each.groups), default=len(ranks))
    return Evidence(size, {each.rank: each for each in ranks}, live=True, settled=settled, **facts)
