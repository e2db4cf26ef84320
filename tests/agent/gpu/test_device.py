import pytest

from stallwatch.agent.gpu import device
from stallwatch.agent.gpu.device import Gpu
from stallwatch.model import xids


@pytest.fixture
def gpu():
    return Gpu(window_s=600, stale_after=15)


def faults(gpu, now):
    return [problem.symptom.what for problem in gpu.problems(now) if problem.symptom.stops_work]


@pytest.mark.parametrize(
    ("reports", "count"),
    [
        ([("nvml", 0), ("xid", 1)], 1),
        ([("nvml", 0), ("nvml", 0), ("xid", 1)], 2),
        ([("xid", 0), ("nvml", 1), ("xid", 2), ("nvml", 3)], 2),
        ([("nvml", 0), ("xid", 60)], 2),
    ],
)
def test_reports_of_one_event_count_once(gpu, reports, count):
    for source, now in reports:
        gpu.add_xid(48, source, now)
    assert gpu.xid_counts == {48: count}


@pytest.mark.parametrize("code", [13, 31, 43, 45, 63, 92, 145, 154, 9999])
def test_xids_that_do_not_show_broken_hardware_are_no_fault(gpu, code):
    gpu.add_xid(code, "nvml", 0)
    assert faults(gpu, 1) == []


def test_an_nvlink_xid_is_a_fault_once_the_kernel_calls_it_fatal(gpu):
    gpu.add_xid(149, "xid", 0, fatal=True)
    gpu.add_xid(149, "nvml", 1)
    assert faults(gpu, 2) == ["had a fatal NVLink error, Xid 149"]


def test_only_hardware_xids_stop_work():
    assert {xid.origin for xid in xids.XIDS.values() if xid.stops_work} == {xids.Origin.HARDWARE}


def test_unknown_codes_are_bounded_and_crowd_out_no_known_one(gpu):
    for code in [*range(1000, 2000), 79]:
        gpu.add_xid(code, "xid", 0)
    assert len(gpu.xid_counts) == device.MAX_XID_CODES + 1
    assert faults(gpu, 1) == ["fell off the bus, Xid 79"]


def test_a_flicker_of_slowdown_is_not_a_slowdown(gpu):
    for now, reasons in enumerate([0x20, 0, 0, 0x20, 0, 0x4, 0x4, 0x4, 0x1]):
        gpu.add_reading({"clock_reasons": reasons}, now)
        assert gpu.slowdown(now) == ""


def test_stale_readings_prove_nothing_but_a_lost_gpu_stays_lost(gpu):
    for now in range(5):
        gpu.add_reading({"clock_reasons": 0x80, "recovery_action": 1}, now)
    assert (gpu.slowdown(5), gpu.conditions(5)) == ("a power brake", ["needs_recovery", "slowdown"])
    assert (gpu.slowdown(30), gpu.conditions(30), gpu.values(30)) == ("", [], {})
    gpu.add_reading({}, 31, lost=True)
    gpu.add_reading({}, 32)
    assert faults(gpu, 5000) == ["cannot be reached by the driver"]


def test_a_recovered_gpu_forgets_its_xids(gpu):
    gpu.add_xid(79, "nvml", 0)
    gpu.add_reading({}, 1, lost=True)
    gpu.add_reading({"power": 1}, 2)
    assert gpu.problems(3) == []


def test_a_counter_that_is_reset_or_skips_a_reading_has_not_risen(gpu):
    for now, values in enumerate(
        [{"ecc_uncorrected": 5}, {"power": 1}, {"ecc_uncorrected": 5}, {"ecc_uncorrected": 0}]
    ):
        gpu.add_reading(values, now)
    assert gpu.problems(4) == []


@pytest.mark.parametrize(
    ("counter", "condition"),
    [("ecc_corrected", "ecc_errors"), ("pcie_replays", "pcie_errors"), ("nvlink_crc", "nvlink_errors")],
)
def test_errors_are_judged_by_their_rate(gpu, counter, condition):
    for now, count, expected in [(0, 10**6, []), (2, 10**6 + 1, []), (4, 10**7, [condition]), (70, 10**7, [])]:
        gpu.add_reading({counter: count}, now)
        assert gpu.conditions(now) == expected


def test_history_holds_the_last_minutes_oldest_first(gpu):
    for now in range(0, 1000, 2):
        gpu.add_reading({"power": now * 1000}, now)
    (series,) = gpu.history(1000)
    assert (series.name, series.unit) == ("power", "W")
    assert (series.ages_s[0], series.ages_s[-1], series.values[-1]) == (302, 2, pytest.approx(998))
