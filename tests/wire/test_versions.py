"""What a peer of the first version is told."""

from stallwatch.model.cluster import Answer, NodeReport
from stallwatch.model.collectives import GroupState
from stallwatch.model.evidence import RankEvidence, Wait
from stallwatch.model.heartbeat import FromHook, Heartbeat
from stallwatch.model.incident import JobWarning
from stallwatch.model.vocabulary import Phase, WaitKind, WarningKind
from stallwatch.wire.versions import FIRST, PROTOCOL, for_peer, from_peer
from tests.support.scenes import group, rank


def test_a_new_word_is_replaced_or_its_holder_left_out():
    message = FromHook(heartbeat=Heartbeat(Phase.UNKNOWN, 3, wait=Wait(WaitKind.DESTROY, group(2))))
    assert for_peer(message, PROTOCOL) is message
    assert for_peer(message, FIRST) == for_peer(message, 0) == FromHook(heartbeat=Heartbeat(Phase.RUNNING, 3))
    known = JobWarning(WarningKind.NO_PROGRESS, "quiet")
    assert for_peer(NodeReport((), (JobWarning(WarningKind.UNKNOWN, "?"), known)), FIRST).warnings == (known,)


def test_an_older_agents_positions_are_not_compared_where_two_backends_share_them():
    alone = rank(0, group(2, "nccl2"), 2)
    mixed = RankEvidence(1, groups=(*alone.groups, GroupState(group(2))), entries=alone.entries)

    def positions(protocol):
        return [
            [x.position for x in each.entries] for each in from_peer(Answer(evidence=(alone, mixed)), protocol).evidence
        ]

    assert positions(FIRST) == [[1, 2], [0, 0]]
    assert positions(PROTOCOL) == [[1, 2], [1, 2]]
