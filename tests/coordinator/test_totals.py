"""The totals behind the fleet dashboard."""

from stallwatch.coordinator.web.totals import IncidentTotals
from stallwatch.model.incident import timestamp
from tests.support.kubernetes import incident


def between(began, detected, **changes):
    return incident(began_at=timestamp(began), detected_at=timestamp(detected), **changes)


def test_lost_time_runs_from_the_fault_to_the_recovery_and_is_counted_once():
    totals, opened = IncidentTotals(since=1000), between(1100, 1160)
    totals.on_change(None, opened)
    totals.count_lost_time(opened, 1200)
    assert totals.lost_rank_s["stalled"] == 8 * 100
    resolved = between(1100, 1160, resolved_at=timestamp(1250))
    for before in (opened, resolved):
        totals.on_change(before, resolved)
        assert totals.lost_rank_s["stalled"] == 8 * 150
    assert totals.by_node == {"node-b": {False: 1}}


def test_what_an_earlier_coordinator_counted_is_not_counted_again():
    totals, adopted = IncidentTotals(since=1000), between(900, 960)
    totals.on_change(adopted, adopted.with_changes(dumps=8))
    totals.count_lost_time(adopted, 1010)
    assert (totals.lost_rank_s["stalled"], totals.by_node) == (8 * 10, {})


def test_a_node_is_not_blamed_for_an_undecided_verdict_and_hardware_is_told_apart():
    totals = IncidentTotals(since=0)
    totals.on_change(None, between(1, 2, undecided=True))
    totals.on_change(None, between(3, 4, reason="gpu_fault"))
    assert totals.by_node == {"node-b": {True: 1}}
