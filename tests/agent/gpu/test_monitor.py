"""The monitor, its real worker and the real pynvml, against a scripted driver."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
from prometheus_client import generate_latest

from stallwatch.agent.gpu import GpuMonitor, nvml
from stallwatch.agent.gpu.kernel_log import KernelLog
from stallwatch.model import xids
from stallwatch.model.vocabulary import Reason
from stallwatch.settings.gpu import GpuSettings
from tests.agent.gpu import fakes
from tests.agent.gpu.fakes import FakeDriver, FakeNode, rank_on, uuid_of

STALE_AFTER = 1000  # passes only when a test moves the clock


class Rig:
    """Runs the monitor's event loop while a test waits."""

    def __init__(self, folder, driver):
        self.driver = driver
        self.node = FakeNode()
        self.ranks = self.node.ranks = [rank_on(uuid_of(0), 0), rank_on(uuid_of(1), 1)]
        self.log = folder / "kern.log"
        self.log.write_text("")
        self.sysfs = folder / "infiniband"
        self.sysfs.mkdir()
        self.loop = asyncio.new_event_loop()
        self.task = None

    def start(self, ready=True, **settings):
        defaults = {"kernel_log": str(self.log), "infiniband": str(self.sysfs), "stale_after": STALE_AFTER}
        self.monitor = GpuMonitor(self.node, GpuSettings(interval=0.05, **{**defaults, **settings}))
        self.task = self.loop.create_task(self.monitor.run())
        if ready:
            self.until(lambda: all(self.sample("gpu_power_watts", gpu=gpu) for gpu in "01"))
        return self

    def stop(self):
        if self.task:
            self.task.cancel()
            with suppress(asyncio.CancelledError):
                self.loop.run_until_complete(self.task)
        self.loop.close()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not (result := condition()):
            assert time.monotonic() < deadline, self.node.warnings
            self.loop.run_until_complete(asyncio.sleep(0.01))
        return result

    def next_reading(self, gpu):
        """Wait for a reading that began after this call."""
        for _ in range(2):
            watts = self.sample("gpu_power_watts", gpu=str(gpu)) + 1
            self.driver.set(gpu, power=int(watts * 1000))
            self.until(lambda watts=watts: self.sample("gpu_power_watts", gpu=str(gpu)) == watts)

    def sample(self, name, **labels):
        return fakes.sample(self.monitor, name, **labels)

    def faults(self, rank):
        hardware = self.monitor.hardware(self.ranks[rank], history=False)
        return [fault.what for fault in hardware.faults] if hardware else []

    def warnings(self):
        self.loop.run_until_complete(self.monitor.drain())
        return self.node.warnings

    def kernel_says(self, *lines):
        with self.log.open("a") as log:
            log.writelines(f"{line}\n" for line in lines)

    def set_port(self, name, **files):
        folder = self.sysfs / name / "ports" / "1"
        (folder / "counters").mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / "draft").write_text(f"{text}\n")
            (folder / "draft").replace(folder / ("state" if file == "state" else f"counters/{file}"))


def workers():
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            found += [child] * (str(nvml.WORKER) in child.cmdline())
    return found


@pytest.fixture
def rig(request, tmp_path, monkeypatch):
    driver = FakeDriver(tmp_path / "driver", old=getattr(request, "param", "") == "old driver")
    for name, value in driver.env.items():
        monkeypatch.setenv(name, value)
    rig = Rig(tmp_path, driver)
    yield rig
    rig.stop()


@pytest.mark.parametrize("rig", ["new driver", "old driver"], indirect=True)
def test_a_healthy_gpu_gives_every_reading_and_no_warning(rig):
    rig.start().next_reading(0)
    expected = [
        ("utilization_ratio", {}, 0.97),
        ("memory_used_bytes", {}, 60 << 30),
        ("memory_total_bytes", {}, 80 << 30),
        ("temperature_celsius", {}, 61),
        ("power_watts", {}, 512),
        ("clock_hertz", {"kind": "sm"}, 1.98e9),
        ("clock_hertz", {"kind": "memory"}, 2.619e9),
        ("clock_limited", {"reason": "power_cap"}, 1),
        ("clock_limited", {"reason": "hardware_thermal"}, 0),
        ("ecc_errors_total", {"kind": "corrected"}, 500),
        ("ecc_errors_total", {"kind": "uncorrected"}, 2),
        ("remapped_rows", {"kind": "corrected"}, 1),
        ("pcie_replays_total", {}, 7),
        ("nvlinks_up", {}, 2),
        ("nvlink_errors_total", {"kind": "crc"}, 7),
        ("info", {"model": "Fake H100", "pci_bus_id": "00000000:3C:00.0"}, 1),
        ("rank_info", {"job_name": "job", "job_id": "job-id", "rank": "1"}, 1),
        ("fault", {}, 0),
        ("stale", {}, 0),
    ]
    for name, labels, value in expected:
        assert rig.sample(f"gpu_{name}", UUID=uuid_of(1), gpu="1", **labels) == pytest.approx(value), name
    hardware = rig.monitor.hardware(rig.ranks[1], history=True)
    assert (hardware.gpu_uuid, hardware.gpu_index, hardware.faults, hardware.slowdown) == (uuid_of(1), 1, (), "")
    assert {series.name: series.values[-1] for series in hardware.history}["temperature"] == 61
    assert rig.warnings() == []


def test_unsupported_readings_are_absent_rather_than_zero(rig):
    unsupported = ("utilization", "ecc_corrected", "rows_corrected", "link_0_0", "link_1_0", "link_2_0", "event_types")
    rig.driver.set(1, **dict.fromkeys(unsupported, fakes.NOT_SUPPORTED))
    rig.start()
    for name in ("utilization_ratio", "ecc_errors_total", "remapped_rows", "nvlinks_up"):
        labels = {"kind": "corrected"} if name in ("ecc_errors_total", "remapped_rows") else {}
        assert rig.sample(f"gpu_{name}", gpu="1", **labels) is None
        assert rig.sample(f"gpu_{name}", gpu="0", **labels) is not None
    assert rig.warnings() == []


def test_a_hardware_xid_is_a_fault_of_that_rank_alone_until_it_ages(rig):
    rig.start().driver.xid(1, 79)
    assert rig.until(lambda: rig.faults(1)) == ["fell off the bus, Xid 79"]
    (fault,) = rig.monitor.hardware(rig.ranks[1], history=False).faults
    assert (fault.reason, fault.action, fault.node_wide) == (Reason.GPU_FAULT, "reboot the node", False)
    assert rig.faults(0) == []
    rig.warnings()
    assert rig.warnings() == [(1, "GPU 1 of node-b, used by rank 1, fell off the bus, Xid 79; reboot the node")]
    rig.node.skipped_s += 601
    assert rig.faults(1) == []


def test_the_neighbours_of_a_dead_gpu_are_not_blamed_for_their_links(rig, monkeypatch):
    monkeypatch.setitem(xids.XIDS, 74, xids.XIDS[74]._replace(action="advice in other words"))
    rig.start().driver.xid(0, 74)
    assert rig.until(lambda: rig.faults(0)) == ["had an NVLink error, Xid 74"]
    rig.driver.xid(1, 79)
    rig.until(lambda: rig.faults(1))
    assert rig.faults(0) == []


def test_a_link_that_is_down_is_not_blamed_while_a_neighbour_is_dead(rig):
    rig.start().driver.set(0, link_1_0=0)
    assert rig.until(lambda: rig.faults(0)) == ["lost 1 of its 2 NVLinks"]
    rig.driver.xid(1, 79)
    rig.until(lambda: rig.faults(1))
    assert rig.faults(0) == []


def test_an_application_xid_is_only_counted(rig):
    rig.start().driver.xid(0, 31)
    rig.until(lambda: rig.sample("gpu_xids_total", gpu="0", xid="31", origin="application"))
    assert (rig.faults(0), rig.warnings()) == ([], [])


def test_an_xid_from_both_sources_counts_once(rig):
    rig.start().driver.xid(0, 79)
    rig.driver.xid(0, 13)
    rig.kernel_says(
        "NVRM: Xid (PCI:0000:3b:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.",
        "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
        "NVRM: Xid (PCI:0000:3b:00): 43, pid=4242, name=python, Ch 00000008",
    )
    rig.until(lambda: rig.sample("gpu_xids_total", xid="13") and rig.sample("gpu_xids_total", xid="43"))
    assert rig.sample("gpu_xids_total", xid="79", gpu="0") == 1
    assert len(rig.warnings()) == 1


def test_what_killed_the_last_job_is_not_the_fault_of_the_next(rig):
    rig.start().driver.xid(0, 94)
    rig.until(lambda: rig.faults(0))
    rig.warnings()
    victim, rig.ranks[0] = rig.ranks[0], rank_on(uuid_of(0), job="next")
    assert len(rig.warnings()) == 1
    assert rig.faults(0) == []
    assert rig.monitor.hardware(victim, history=False).faults


def test_rising_ecc_errors_warn_and_uncorrected_ones_are_a_fault(rig):
    rig.start().driver.set(0, ecc_corrected=900)
    ((rank, message),) = rig.until(rig.warnings)
    assert rank == 0 and "rising corrected memory errors (400 in the last minute)" in message
    assert rig.faults(0) == []
    rig.driver.set(0, ecc_uncorrected=3)
    assert rig.until(lambda: rig.faults(0)) == ["had an uncorrectable memory error"]


def test_a_lost_gpu_keeps_its_name_and_history_and_clears_when_it_is_back(rig):
    rig.start().driver.set(1, all=fakes.LOST)
    assert rig.until(lambda: rig.faults(1)) == ["cannot be reached by the driver"]
    assert rig.sample("gpu_condition", UUID=uuid_of(1), condition="lost") == 1
    assert rig.sample("gpu_power_watts", gpu="1") is None
    assert rig.monitor.hardware(rig.ranks[1], history=True).history
    rig.next_reading(0)
    assert rig.faults(0) == []
    rig.driver.set(1, all=None)
    rig.until(lambda: not rig.faults(1))


def test_a_gpu_that_was_lost_before_the_agent_started_is_reported(rig):
    rig.driver.set(1, all=fakes.LOST)
    rig.start(ready=False)
    assert rig.until(rig.warnings) == [(None, "GPU 1 of node-b cannot be reached by the driver; reboot the node")]


def test_a_gpu_is_busy_while_it_uses_its_memory_and_not_while_a_kernel_only_spins(rig):
    rig.start().driver.set(0, utilization=100, memory_activity=40)
    rig.until(lambda: rig.monitor.hardware(rig.ranks[0], history=False).busy)
    rig.driver.set(0, memory_activity=0)
    rig.until(lambda: not rig.monitor.hardware(rig.ranks[0], history=False).busy)


def test_thermal_slowdown_warns_each_job_once_and_clears(rig):
    rig.start().driver.set(0, temperature=91, sm_clock=600, clock_reasons=0x48)
    rig.until(rig.warnings)
    assert rig.monitor.hardware(rig.ranks[0], history=False).slowdown == "thermal slowdown (91 °C, 600 MHz)"
    assert rig.faults(0) == []
    rig.ranks.append(rank_on("0", rank=5, job="other"))
    rig.next_reading(0)
    assert [rank for rank, _ in rig.warnings()] == [0, 5]
    rig.driver.set(0, clock_reasons=0)
    rig.until(lambda: not rig.monitor.hardware(rig.ranks[0], history=False).slowdown)
    assert rig.sample("gpu_condition") is None


@pytest.mark.parametrize(
    ("answers", "fault"),
    [
        ({"link_1_0": 0}, "lost 1 of its 2 NVLinks"),
        ({"field_230_0": 2}, "needs a reboot according to the driver"),
        ({"utilization": fakes.RESET_REQUIRED}, "needs a reset according to the driver"),
    ],
)
def test_standing_faults_clear_with_their_cause(rig, answers, fault):
    rig.start().driver.set(0, **answers)
    assert rig.until(lambda: rig.faults(0)) == [fault]
    rig.driver.set(0, **fakes.HEALTHY)
    rig.until(lambda: not rig.faults(0))


def test_a_call_that_never_returns_on_one_gpu_hides_no_other(rig):
    rig.start().driver.set(1, all=fakes.HANG)

    def time_passes():
        rig.node.skipped_s += STALE_AFTER / 4
        rig.next_reading(0)
        return rig.faults(1)

    assert rig.until(time_passes) == ["does not answer the driver, while the node's other GPUs do"]
    assert (rig.sample("gpu_stale", gpu="1"), rig.sample("gpu_power_watts", gpu="1")) == (1, None)
    assert (rig.faults(0), rig.sample("gpu_source_up", source="nvml")) == ([], 1)
    rig.driver.set(1, all=None)
    rig.until(lambda: not rig.faults(1))


def test_a_wedged_driver_makes_data_stale_blames_nobody_and_piles_up_no_workers(rig, monkeypatch):
    monkeypatch.setattr(nvml, "LISTEN_S", 0.02)
    monkeypatch.setattr(nvml, "MAX_EXIT_POLL_S", 0.02)
    rig.start()
    (worker,) = workers()
    kills = []
    with monkeypatch.context() as unkillable:  # as a process is, inside a wedged driver
        unkillable.setattr(subprocess.Popen, "kill", lambda self: kills.append(self.pid))
        worker.suspend()
        try:
            for _ in range(30):
                rig.node.skipped_s += STALE_AFTER / 2
                rig.warnings()
                rig.loop.run_until_complete(asyncio.sleep(0.02))
            assert (kills, workers()) == ([worker.pid], [worker])
            assert (rig.sample("gpu_driver_hung"), rig.sample("gpu_source_up", source="nvml")) == (1, 0)
            assert (rig.sample("gpu_stale", gpu="0"), rig.sample("gpu_power_watts")) == (1, None)
            assert (rig.faults(0), rig.faults(1)) == ([], [])
            ((_, message),) = rig.warnings()
            assert "driver that does not answer" in message
        finally:
            worker.kill()
    rig.until(lambda: rig.sample("gpu_power_watts", gpu="0") and rig.sample("gpu_power_watts", gpu="1"))
    assert (len(workers()), rig.sample("gpu_driver_hung"), len(rig.warnings())) == (1, 0, 1)


def test_a_worker_that_hangs_in_its_first_call_is_replaced(rig, monkeypatch):
    monkeypatch.setattr(nvml, "LISTEN_S", 0.02)
    monkeypatch.setattr(nvml, "MAX_EXIT_POLL_S", 0.02)
    rig.driver.set(-1, init=fakes.HANG)
    (first,) = rig.start(ready=False).until(workers)

    def is_ended_as_time_passes():
        rig.node.skipped_s += STALE_AFTER
        return not first.is_running()

    rig.node.skipped_s += 2 * STALE_AFTER
    assert rig.sample("gpu_driver_hung") == 1
    rig.until(is_ended_as_time_passes)
    rig.driver.set(-1, init=0)
    rig.until(lambda: rig.sample("gpu_source_up", source="nvml"))


def test_the_worker_ends_with_its_parent_even_inside_a_hung_call(rig):
    rig.driver.set(0, power=fakes.HANG)
    command = [sys.executable, nvml.WORKER, "0.05"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline()
        worker.stdin.close()
        assert worker.wait(60) == 0


def test_a_worker_that_crashes_is_replaced(rig):
    rig.start()
    (worker,) = workers()
    os.kill(worker.pid, signal.SIGKILL)
    rig.until(lambda: workers() and workers() != [worker])
    rig.next_reading(0)
    assert rig.warnings() == []


@pytest.mark.parametrize(
    ("answer", "level"), [(fakes.DRIVER_NOT_LOADED, logging.INFO), (fakes.VERSION_MISMATCH, logging.WARNING)]
)
def test_without_a_working_driver_it_says_so_once_and_finds_one_that_arrives(rig, monkeypatch, caplog, answer, level):
    monkeypatch.setattr(nvml, "ABSENT_RETRY_S", 0.01)
    caplog.set_level(logging.INFO, "stallwatch")
    rig.driver.set(-1, init=answer)
    rig.start(ready=False)
    seen = set()
    rig.until(lambda: seen.update(worker.pid for worker in workers()) or len(seen) >= 3)
    assert [record.levelno for record in caplog.records] == [level]
    assert (rig.sample("gpu_source_up", source="nvml"), rig.sample("gpu_driver_hung")) == (0, 0)
    assert (rig.monitor.hardware(rig.ranks[0], history=True), rig.warnings()) == (None, [])
    rig.driver.set(-1, init=0)
    rig.until(lambda: rig.sample("gpu_source_up", source="nvml"))


def test_without_nvml_no_worker_stays_and_the_kernel_log_still_names_the_gpu(rig, caplog):
    caplog.set_level(logging.INFO, "stallwatch")
    rig.driver.set(-1, init=fakes.DRIVER_NOT_LOADED)
    rig.start(ready=False).until(lambda: "no NVIDIA driver" in caplog.text and not workers())
    rig.kernel_says(f"NVRM: GPU at PCI:0000:3c:00: {uuid_of(1)}", "NVRM: Xid (PCI:0000:3c:00): 79, GPU has fallen off")
    assert rig.until(lambda: rig.faults(1)) == ["fell off the bus, Xid 79"]
    assert rig.faults(0) == []


def test_a_kernel_log_that_cannot_be_read_fails_only_itself(rig, caplog):
    rig.start(kernel_log=str(rig.sysfs))
    assert rig.sample("gpu_source_up", source="kernel_log") == 0
    assert "is a folder" in caplog.text


def test_a_kernel_log_on_a_hung_disk_shows_as_down_and_does_not_block_the_agent(rig, monkeypatch):
    hanging, released = threading.Event(), threading.Event()

    def poll(self):
        hanging.set()
        released.wait(10)
        hanging.clear()
        return []

    monkeypatch.setattr(KernelLog, "poll", poll)
    rig.start(ready=False, stale_after=0.1)
    rig.until(lambda: hanging.is_set() and rig.sample("gpu_source_up", source="kernel_log") == 0)
    released.set()
    rig.until(lambda: rig.sample("gpu_source_up", source="kernel_log") == 1)


def test_turned_off_it_starts_nothing(rig):
    rig.start(ready=False, enabled=False).until(rig.task.done)
    assert (workers(), list(rig.monitor.collect())) == ([], [])


def test_a_port_that_goes_down_is_a_fault_of_every_rank_but_an_uncabled_one_is_not(rig):
    rig.set_port("mlx5_0", state="4: ACTIVE", symbol_error=9, link_downed="N/A (no PMA)")
    rig.set_port("mlx5_1", state="1: DOWN")
    rig.ranks[1] = rank_on("", 1)
    rig.start().until(lambda: rig.sample("infiniband_port_up", device="mlx5_0"))
    assert rig.sample("infiniband_port_errors_total") == 9
    assert (rig.faults(0), rig.warnings()) == ([], [])
    rig.set_port("mlx5_0", state="1: DOWN")
    assert rig.until(lambda: rig.faults(0)) == ["lost InfiniBand port mlx5_0:1"]
    (fault,) = rig.monitor.hardware(rig.ranks[1], history=False).faults
    assert (fault.reason, fault.node_wide) == (Reason.NETWORK, True)
    assert rig.warnings() == [(0, "node-b lost InfiniBand port mlx5_0:1; check its cable and switch port")]
    rig.set_port("mlx5_0", state="4: ACTIVE")
    rig.until(lambda: not rig.faults(0))


def test_a_flap_between_readings_and_a_fatal_switch_error_are_faults(rig):
    rig.set_port("mlx5_0", state="4: ACTIVE", link_downed=4)
    rig.start().until(lambda: rig.sample("infiniband_port_errors_total"))
    rig.set_port("mlx5_0", link_downed=5)
    rig.kernel_says(
        "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 48 LTSSM Fault Up",
        "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 12028, Non-fatal, Link 32 egress non-posted PRIV error",
    )
    rig.until(lambda: len(rig.faults(0)) == 2)
    assert sorted(rig.faults(0)) == [
        "had InfiniBand port mlx5_0:1 go down and come back",
        "had a fatal NVSwitch error, SXid 20034",
    ]


def test_metrics_of_a_faulty_node_pass_promtool(rig):
    rig.set_port("mlx5_0", state="4: ACTIVE", link_downed=4)
    rig.driver.set(0, name='a "model"\\', remap_pending=1)
    rig.start().driver.xid(1, 48)
    rig.until(lambda: rig.faults(1) and rig.sample("infiniband_port_up"))
    fakes.assert_promtool_accepts(generate_latest(rig.monitor))
