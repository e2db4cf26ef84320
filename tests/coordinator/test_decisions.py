"""Which action a verdict gets, and which verdicts are the same bug."""

import random
from dataclasses import replace

import pytest
from pydantic import ValidationError

from stallwatch.coordinator.recovery.node_health import blamed_nodes
from stallwatch.coordinator.recovery.policy import decide
from stallwatch.diagnosis import diagnose
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.evidence import Exit, Failure
from stallwatch.model.frames import Frame
from stallwatch.model.hardware import Fault, Hardware
from stallwatch.model.incident import Incident
from stallwatch.model.vocabulary import Presence, Reason
from stallwatch.settings.recovery import RecoverySettings
from tests.support.scenes import OWN_ERROR, PEER_ERROR, blocked_in_transfer, group, live, rank

DEAD_GPU = Hardware(faults=(Fault(Reason.GPU_FAULT, "fell off the bus, Xid 79", "reboot the node"),))
CONTAINED = Hardware(faults=(Fault(Reason.GPU_FAULT, "Xid 94", "restart the job", ends_with_process=True),))


def record_of(*ranks, settled=True, collectives=100, **counters):
    record = IncidentRecord.of(Incident("id", "job", len(ranks), diagnose(live(*ranks, settled=settled))))
    return record.with_changes(collectives=collectives, loop_counters=counters)


def stall(size=3, late=1, line=20, done=5, folder="/srv", progress=None, **facts):
    world, facts = group(size), {"host": f"n{late}", "stack": (Frame(f"{folder}/train.py", line, "load"),), **facts}
    ranks = [rank(x, world, done, **facts) if x == late else rank(x, world, done, ["all_reduce"]) for x in range(size)]
    return record_of(*ranks, **(progress or {}))


def mismatch(size=3, odd=1, line=20, done=5, **facts):
    def calling(number):
        each = rank(number, group(size), done, ["barrier" if number == odd else "all_reduce"], **facts)
        frames = (Frame("/srv/train.py", line if number == odd else 30, "main"),)
        return replace(each, entries=(*each.entries[:-1], each.entries[-1]._replace(frames=frames)))

    return record_of(*map(calling, range(size)))


def deadlock(observed=True, **facts):
    ranks = [blocked_in_transfer(x, group(2), "recv", 1 - x, **facts) for x in range(2)]
    return record_of(*(replace(x, wait=replace(x.wait, observed=observed)) for x in ranks))


def crash(failure=OWN_ERROR):
    world = group(2)
    return record_of(rank(0, world, 5, exit=Exit(1, 0), failure=failure), rank(1, world, 6, failure=PEER_ERROR))


def action(record, earlier=(), replaced=(), unfit=(), **settings):
    return decide(record, earlier, replaced, unfit, RecoverySettings(**settings)).action


@pytest.mark.parametrize(
    ("record", "expected", "nodes"),
    [
        (mismatch(), "stop", ()),
        (mismatch(told_to_end=True), "retry", ()),
        (mismatch(hardware=DEAD_GPU), "stop", ()),
        (deadlock(), "stop", ()),
        (deadlock(told_to_end=True), "retry", ()),
        (deadlock(observed=False), "retry", ()),
        (stall(), "retry", ()),
        (crash(), "retry", ()),
        (stall(hardware=DEAD_GPU), "replace_node", ("n1",)),
        (stall(hardware=CONTAINED), "retry", ()),
        (stall(presence=Presence.LOST), "replace_node", ("n1",)),
        (crash(Failure("RuntimeError", "CUDA error: uncorrectable ECC error")), "replace_node", ("node",)),
    ],
)
def test_the_action_at_first_sight(record, expected, nodes):
    assert (record.action, action(record), record.faulty_nodes) == (expected, expected, nodes)


def test_one_bug_has_one_fingerprint_wherever_it_strikes():
    chance = random.Random(16)
    sizes = [chance.randint(2, 9) for _ in range(20)]
    stalls = {stall(x, chance.randrange(x), done=chance.randint(1, 50), folder=f"/{x}").fingerprint for x in sizes}
    mismatches = {mismatch(x, chance.randrange(x), done=chance.randint(1, 50)).fingerprint for x in sizes}
    dead_gpus = {stall(x, 0, line=chance.randint(1, 99), hardware=DEAD_GPU).fingerprint for x in sizes}
    assert len(stalls) == len(mismatches) == len(dead_gpus) == 1


def test_different_bugs_have_different_fingerprints():
    other_error = replace(OWN_ERROR, type="KeyError")
    records = [stall(), stall(line=21), mismatch(), mismatch(line=21), deadlock(), crash(), crash(other_error)]
    assert len({each.fingerprint for each in records}) == len(records)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"step": 105}, {"step": 105, "collectives": 5}, "stop"),  # it resumed, and met the same sample
        ({"step": 50}, {"step": 30, "collectives": 60}, "stop"),
        ({"step": 100}, {"step": 200}, "retry"),  # it hangs every 100 steps, and resumes each time
        ({"step": 90, "epoch": 1}, {"step": 10, "epoch": 2, "collectives": 20}, "retry"),
        ({"step": 90}, {"step": 10, "collectives": 900}, "retry"),  # its count of epochs has an unknown name
        ({}, {}, "stop"),
        ({}, {"collectives": 40}, "retry"),  # it may have resumed from a checkpoint
        ({}, {"collectives": 400}, "retry"),
    ],
)
def test_a_repeat_stops_the_job_only_if_it_got_no_further(before, after, expected):
    assert action(stall(progress=after), [stall(progress=before)]) == expected


def test_another_fault_at_the_same_point_is_no_repeat():
    assert action(stall(), [stall(line=21)]) == "retry"


def test_the_retries_run_out_even_for_hardware():
    earlier = [stall(line=1), stall(line=2)]
    assert [action(stall(), earlier, max_retries=x) for x in (2, 3)] == ["stop", "retry"]
    assert action(stall(hardware=DEAD_GPU), earlier, max_retries=2) == "stop"


def test_only_so_many_nodes_are_taken_out():
    dead = stall(hardware=DEAD_GPU)
    assert action(dead, replaced={"a", "b"}) == "replace_node"
    assert action(dead, replaced={"a", "b", "c"}) == "retry"
    assert action(dead, replaced={"a", "b", "n1"}) == "replace_node"
    assert action(dead, [dead], replaced={"a", "b", "c"}) == "retry"


def test_an_override_by_reason_wins_over_one_by_cause():
    assert action(mismatch(), [mismatch()], actions="Mismatch = RETRY") == "retry"
    assert action(crash(), actions={"exited": "retry", "exception": "stop"}) == "stop"
    assert action(stall(), actions={"stalled": "replace_node"}) == "replace_node"


@pytest.mark.parametrize("actions", ["mismatch", "mismatsh=stop", {"mismatch": "halt"}])
def test_a_bad_override_is_refused(actions):
    with pytest.raises(ValidationError, match=r"expected|should be"):
        RecoverySettings(actions=actions)


def test_a_fault_of_the_code_never_counts_against_a_node():
    assert action(stall(), unfit={"n1"}) == "replace_node"
    assert action(crash(), unfit={"node"}) == action(crash(), actions={"exited": "replace_node"}) == "retry"
    assert [each.node for each in blamed_nodes([crash(), mismatch(), deadlock(), stall()])] == ["n1"]
