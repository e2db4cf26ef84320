from dataclasses import replace

import pytest

from stallwatch.agent.ranks.wait_share import PIPELINE_HEARTBEATS, RECENT_HEARTBEATS, WaitShareMeter
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import Wait
from stallwatch.model.frames import Frame
from stallwatch.model.heartbeat import Heartbeat, RecorderStatus, SequenceCounter
from stallwatch.model.ranks import Members
from stallwatch.model.vocabulary import Phase, WaitKind

HERE = Frame("train.py", 3, "step")


def beat(count, backend="gloo", behind=0, **changes):
    """Of a rank that has issued `count` collectives in a world of four."""
    fields = {
        "phase": Phase.RUNNING,
        "groups": (Group("0", backend, Members.of(range(4))),),
        "counters": (SequenceCounter(count),),
        "lanes": (RecorderStatus(backend, 0, count, count - behind),),
        "place": HERE,
    }
    return Heartbeat(**fields | changes)


def measure(make, beats=21):
    meter = WaitShareMeter()
    for count in range(1, beats + 1):
        meter.observe(make(count))
    return meter.report("")


def test_on_gloo_a_rank_waits_when_its_thread_does():
    waiting = {"wait": Wait(WaitKind.COLLECTIVE), "place": Frame("train.py", 9, "sync")}
    share = measure(lambda count: beat(count, behind=1, **waiting if count % 4 == 1 else {}))
    assert (share.beats, share.blocked, share.place) == (20, 5, HERE)


def test_reports_name_places_in_proportion_to_their_beats():
    meter, rare, named = WaitShareMeter(), Frame("data.py", 7, "augment"), []
    for count in range(1, 82):
        meter.observe(beat(count, place=rare if count % 4 == 2 else HERE))
        if count % 4 == 1:
            named.append(meter.report("").place)
    assert (named.count(rare), named.count(HERE)) == (5, 15)


def test_on_nccl_a_rank_waits_while_it_has_work_outstanding():
    share = measure(lambda count: beat(count, "nccl", behind=count % 2))
    assert (share.beats, share.blocked) == (20, 10)


@pytest.mark.parametrize(
    "changes",
    [
        {"phase": Phase.STARTING},
        {"phase": Phase.LEFT},
        {"paused": "eval"},
        {"wait": Wait(WaitKind.NEW_GROUP)},
        {"counters": (SequenceCounter(0),)},
    ],
)
def test_time_outside_training_is_not_counted(changes):
    assert measure(lambda count: beat(count, **changes)).beats == 0


PIPELINES = {
    "in recv": lambda count: beat(count, wait=Wait(WaitKind.TRANSFER)),
    "gloo irecv": lambda count: beat(count, counters=(SequenceCounter(count + 2, mixed=True),)),
    "nccl": lambda count: beat(count, "nccl", lanes=(RecorderStatus("nccl", 0, 50 * count, 50 * count),)),
}


@pytest.mark.parametrize("stage", PIPELINES.values(), ids=PIPELINES)
def test_a_pipeline_stage_is_measured_only_if_it_has_a_twin(stage):
    def with_twin(count):
        alone = stage(count)
        twins = Group("1", alone.groups[0].backend, Members.of([0, 1]))
        return replace(alone, groups=(*alone.groups, twins), counters=(*alone.counters, SequenceCounter(count)))

    assert measure(stage).beats < PIPELINE_HEARTBEATS
    assert measure(with_twin).beats == 20


def test_transfers_at_start_up_do_not_make_a_pipeline_for_good():
    def heartbeat(count):
        return beat(
            count, counters=(SequenceCounter(count, mixed=True),), wait=Wait(WaitKind.TRANSFER) if count < 10 else None
        )

    assert measure(heartbeat, RECENT_HEARTBEATS + 50).beats > 40
