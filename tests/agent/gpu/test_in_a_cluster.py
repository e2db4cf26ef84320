"""What the monitor needs in a cluster: letting go of the driver, a driver that is late, and GPUs that it cannot see."""

import asyncio
import signal

import pytest

from stallwatch.agent.gpu import nvml, sysfs
from stallwatch.agent.gpu.kernel_log import KernelLog
from stallwatch.diagnosis.circumstances import with_circumstances
from stallwatch.model import xids
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Reason
from tests.agent.gpu import test_monitor
from tests.agent.gpu.fakes import DRIVER_NOT_LOADED, rank_on, uuid_of

rig, workers = test_monitor.rig, test_monitor.workers
THREE_LINES = (
    "NVRM: The NVIDIA GPU 0000:3b:00.0",
    "NVRM: (PCI ID: 10de:2330) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
)


def test_an_idle_node_has_no_client_of_the_driver_and_is_still_known_to_be_fit(rig):
    ranks = rig.start().ranks[:]
    rig.ranks.clear()
    rig.driver.set(0, processes=1)  # a job that is not watched
    rig.next_reading(0)
    rig.node.skipped_s += 11
    rig.next_reading(0)
    assert workers()

    rig.driver.set(0, processes=0)
    rig.next_reading(0)
    rig.node.skipped_s += 11
    rig.until(lambda: not workers())
    assert rig.monitor.fitness().is_fit
    assert rig.sample("gpu_source_up", source="nvml") == 1

    rig.driver.set(1, power=7000)
    rig.node.skipped_s += nvml.REST_S
    rig.until(lambda: rig.sample("gpu_power_watts", gpu="1") == 7 and not workers())
    rig.ranks += ranks
    rig.next_reading(1)
    assert workers()
    assert not rig.warnings()


def test_ranks_with_a_gpu_that_cannot_be_read_are_counted_and_ranks_without_one_are_not(rig):
    rig.driver.set(-1, init=DRIVER_NOT_LOADED)
    rig.ranks.append(rank_on("", 2))
    rig.start(ready=False).until(lambda: rig.sample("gpu_unseen_ranks") == 2)


def test_a_gpu_that_the_agents_container_lacks_is_unseen(rig):
    assert rig.start().sample("gpu_unseen_ranks") == 0
    rig.ranks.append(rank_on(uuid_of(5), 2))
    assert rig.sample("gpu_unseen_ranks") == 1


@pytest.mark.parametrize(("is_late", "lacks_library", "exits"), [(1, 1, 1), (1, 0, 0), (0, 1, 0)])
def test_the_agent_exits_only_if_a_new_container_would_get_the_library(
    tmp_path, monkeypatch, is_late, lacks_library, exits
):
    signals = []
    for name, value in {"MODULE": tmp_path / "nvidia", "POLL_S": 0, "SETTLE_S": 0}.items():
        monkeypatch.setattr(sysfs, name, value)
    monkeypatch.setattr(sysfs.os, "kill", lambda pid, number: signals.append(number))

    async def boot():
        watching = asyncio.create_task(sysfs.exit_for_late_driver(lambda: lacks_library))
        if is_late:
            await asyncio.sleep(0)
        sysfs.MODULE.mkdir()
        await watching

    asyncio.run(boot())
    assert signals == [signal.SIGTERM] * exits


def test_a_gpu_that_was_gone_before_the_agent_started_makes_the_node_unfit(rig, tmp_path):
    def plug(bus, driver="nvidia", kind="0x030200"):
        (device := tmp_path / f"pci/0000:{bus:02x}:00.0").mkdir(parents=True)
        (device / "vendor").write_text("0x10de\n")
        (device / "class").write_text(f"{kind}\n")
        (device / "driver").symlink_to(f"../drivers/{driver}")

    for bus in (0x3B, 0x3C, 0x3D):
        plug(bus)
    plug(0x50, driver="vfio-pci")
    plug(0x51, kind="0x068000")  # an NVSwitch
    rig.start(pci_devices=str(tmp_path / "pci"))

    def faults_later():
        rig.node.skipped_s += 300
        rig.next_reading(0)
        return rig.monitor.fitness().faults

    (fault,) = rig.until(faults_later)
    assert "00000000:3D:00.0 is on the PCI bus, but the driver does not list it" in fault.description
    assert rig.faults(0) == rig.faults(1) == []


@pytest.mark.parametrize(
    ("text", "codes"),
    [
        ("3,1,2,-;" + "\\x0a".join(THREE_LINES), [79]),
        ("Jan  1 00:00:00 a kernel: [1.0] " + "#012".join(THREE_LINES), [79]),
        ("\n".join(f"Jan  1 00:00:00 a kernel: [1.0] {line}" for line in THREE_LINES), [79]),
        ("[1.0] " + "\n      ".join(THREE_LINES), [79]),
        (f"{THREE_LINES[0]}\nNVRM: (PCI ID: 10de:2330) installed in this system is not supported", []),
    ],
)
def test_the_message_of_three_lines_is_read_in_every_log(tmp_path, text, codes):
    (file := tmp_path / "log").touch()
    log = KernelLog(str(file))
    file.write_text(f"{text}\n")
    assert [(line.address, line.code) for line in log.poll()] == [((0, 0x3B, 0), code) for code in codes]
    log.close()


def test_a_failed_start_and_a_failed_fabric_are_warnings(rig):
    rig.driver.set(0, fabric_state=3, fabric_status=0)
    rig.driver.set(1, fabric_state=3, fabric_status=999)
    rig.start().kernel_says("NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:1860)")
    rig.until(lambda: len(rig.warnings()) == 2)
    said = dict(rig.warnings())
    assert "RmInitAdapter" in said[0] and "NVLink fabric" in said[1]
    assert rig.monitor.fitness().is_fit


def test_a_page_fault_and_another_slices_error_are_notes_and_blame_nobody(rig):
    rig.start().kernel_says(
        "NVRM: Xid (PCI:0000:3b:00): 31, pid=4242, name=python, MMU Fault",
        "NVRM: Xid (PCI:0000:3b:00): 45, pid=4242, name=python, Ch 00000008",
        "NVRM: Xid (PCI:0000:3c:00 GPU-I:05): 94, pid=7, Contained: SM (0x1). RST: No",
    )
    rig.until(lambda: rig.sample("gpu_xids_total", xid="94"))
    rig.driver.xid(0, 31)  # the same event, without its process
    rig.next_reading(0)
    assert rig.faults(0) == rig.faults(1) == rig.warnings() == []
    ranks = {x.rank: RankEvidence(x.rank, hardware=rig.monitor.hardware(x, history=False)) for x in rig.ranks}
    verdict = Verdict(cause=Cause.STUCK, reason=Reason.UNKNOWN, summary="", proven=False, culprits=())
    assert with_circumstances(verdict, Evidence(2, ranks)).notes == (
        "The GPU of rank 0 had a page fault in process 4242, Xid 31.",
        "The GPU of rank 1 had a contained memory error in one MIG slice in process 7, Xid 94.",
    )


def test_the_newer_xids_are_known():
    fatal, others = (46, 54, 151, 159, 167, 169, 173), (175, 176)
    assert [xids.XIDS[code].stops_work for code in (*fatal, *others)] == [True] * len(fatal) + [False] * len(others)
