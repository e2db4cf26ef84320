"""The totals behind the fleet dashboard."""

from stallwatch.coordinator.web.metrics import Ledger
from stallwatch.model.incident import timestamp
from tests.support.kubernetes import incident


def between(began, detected, **changes):
    return incident(began_at=timestamp(began), detected_at=timestamp(detected), **changes)


def test_lost_time_runs_from_the_standstill_to_the_recovery_and_outlives_the_incident():
    ledger, documents = Ledger(since=1000), {"a": between(1100, 1160)}
    ledger.update(documents, {"a"}, 1200)
    assert ledger.lost_rank_s["stalled"] == 8 * 100
    documents["a"]["resolved_at"] = timestamp(1250)
    for known in (documents, documents, {}):
        ledger.update(known, set(), 9000)
        assert ledger.lost_rank_s["stalled"] == 8 * 150
    assert ledger.blamed == {"node-b": {False: 1}}


def test_what_a_predecessor_counted_is_not_counted_again():
    ledger = Ledger(since=1000)
    documents = {
        "over": between(100, 160, ended_at=timestamp(300)),
        "left open, and its job is gone": between(400, 460),
        "still hanging": between(900, 960),
        "damaged": incident(began_at="never"),
    }
    ledger.update(documents, {"still hanging"}, 1010)
    assert (ledger.lost_rank_s["stalled"], ledger.blamed) == (8 * 10, {})


def test_a_node_is_not_blamed_for_an_undecided_verdict_and_hardware_is_told_apart():
    ledger = Ledger(since=0)
    ledger.update({"a": between(1, 2, undecided=True), "b": between(3, 4, reason="gpu_fault")}, set(), 5)
    assert ledger.blamed == {"node-b": {True: 1}}
