from dataclasses import replace
from types import SimpleNamespace

import pytest

from stallwatch.agent.ranks.reading import Reading
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.cluster import RankIdentity
from stallwatch.model.evidence import Wait
from stallwatch.model.heartbeat import Heartbeat, RawDump, RecorderStatus, SequenceCounter
from stallwatch.model.thread_usage import ThreadUsage
from stallwatch.model.vocabulary import Phase, WaitKind
from stallwatch.recorder.recording import Recording
from tests.support.scenes import group

HEARTBEAT = Heartbeat(Phase.RUNNING, 1, True, (group(2),), (SequenceCounter(5),), (RecorderStatus("gloo", 0, 5, 5),))


def idle_after_ten_seconds(cpu_share=0.0, bytes_per_s=0, stack_moves=False, is_checked=True, has_figures=True, **facts):
    clock = SimpleNamespace(now=0)
    process = SimpleNamespace(
        pid=1,
        main_thread_usage=lambda now: ThreadUsage(now, cpu_share * now, bytes_per_s * now) if has_figures else None,
    )
    rank = Rank(process, RankIdentity("id", "job", 0, 2), lambda: clock.now)
    for clock.now in range(11):
        rank.on_heartbeat(replace(HEARTBEAT, stack_moves=clock.now * stack_moves, **facts))
        if is_checked:
            rank.check_for_work({}, None)
    return rank.idle_s


@pytest.mark.parametrize(
    ("behaviour", "idle_s"),
    [
        pytest.param({}, 10, id="asleep"),
        pytest.param({"cpu_share": 1.0}, 10, id="spinning in place"),
        pytest.param({"cpu_share": 0.01, "stack_moves": True}, 10, id="polling a lock"),
        pytest.param({"cpu_share": 1.0, "stack_moves": True}, 0, id="computing"),
        pytest.param({"bytes_per_s": 1}, 0, id="writing"),
        pytest.param({"paused": "eval"}, 0, id="declared"),
        pytest.param({"is_checked": False}, 0, id="not measured"),
        pytest.param({"has_figures": False, "stack_moves": True}, 0, id="moving in a sandbox"),
    ],
)
def test_signs_of_work(behaviour, idle_s):
    assert idle_after_ten_seconds(**behaviour) == idle_s


@pytest.mark.parametrize(("cpu_share", "still_s"), [(1.0, 0), (0.0, 90)], ids=["after a build", "after sleeping"])
def test_reaching_init_process_group_is_progress_only_straight_from_work(cpu_share, still_s):
    clock = SimpleNamespace(now=0)
    process = SimpleNamespace(main_thread_usage=lambda now: ThreadUsage(now, cpu_share * now, 0))
    rank = Rank(process, RankIdentity("id", "job", 0, 2), lambda: clock.now)
    for clock.now in range(91):
        rank.on_heartbeat(Heartbeat(Phase.STARTING, stack_moves=clock.now))
        rank.check_for_work({}, None)
    rank.on_heartbeat(Heartbeat(Phase.STARTING, wait=Wait(WaitKind.INIT)))
    assert rank.still_s == still_s
    clock.now += 1
    rank.on_heartbeat(Heartbeat(Phase.STARTING, wait=Wait(WaitKind.INIT)))
    assert rank.still_s == still_s + 1


def test_work_that_finished_out_of_order_in_a_group_now_gone_is_not_waited_for():
    clock = SimpleNamespace(now=0)
    rank = Rank(SimpleNamespace(pid=1, key="p", age_s=1), RankIdentity("id", "job", 0, 2), lambda: clock.now)
    heartbeat = rank.on_heartbeat(replace(HEARTBEAT, lanes=(RecorderStatus("gloo", 1, 2, 1),)))
    assert rank.status().waiting
    rank.on_entries(Reading(heartbeat, (RawDump("gloo", b""),), False, (), 0), Recording((), {}), heartbeat.groups)
    rank.on_heartbeat(heartbeat)
    assert not rank.status().waiting


@pytest.mark.parametrize(
    ("wakeups", "completed", "is_silent"),
    [
        pytest.param(lambda now: 7, 4, True, id="stopped"),
        pytest.param(lambda now: 7 + now, 4, False, id="polling"),
        pytest.param(lambda now: 7, 5, False, id="nothing to poll"),
        pytest.param(lambda now: 0, 4, False, id="the kernel keeps no count"),
    ],
)
def test_a_watchdog_that_no_longer_wakes(wakeups, completed, is_silent):
    clock = SimpleNamespace(now=0)
    process = SimpleNamespace(pid=1, unnamed_wakeups=lambda: wakeups(clock.now))
    rank = Rank(process, RankIdentity("id", "job", 0, 2), lambda: clock.now)
    rank.on_heartbeat(
        replace(HEARTBEAT, groups=(group(2, "nccl2"),), lanes=(RecorderStatus("nccl2", 0, 5, completed),))
    )
    found = []
    for clock.now in (0, 2, 3):
        found.append(rank.watchdog_has_stopped())
    assert found == [False, False, is_silent]
