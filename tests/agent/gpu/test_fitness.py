"""Whether a node is fit: by the catalogue of Xids, and across restarts of its agent."""

import asyncio
import json

import pytest

from stallwatch.agent.gpu import fitness
from stallwatch.agent.gpu.device import Gpu
from stallwatch.agent.gpu.fitness import FaultMemory

HEALTHY = {"temperature": 60.0, "nvlinks_up": 4.0}


class Node:
    """One run of an agent with one GPU."""

    def __init__(self, file=None):
        self.gpu, self.memory, self.now = Gpu(600, 15), FaultMemory(file), 0.0
        self.gpu.index, self.gpu.uuid = 0, "GPU-1"
        asyncio.run(self.memory.synchronise())

    def read(self, after_s=1, **values):
        """What the node needs after one more reading."""
        self.now += after_s
        self.gpu.add_reading({**HEALTHY, **values}, self.now)
        self.memory.update(self.gpu, self.gpu.problems(self.now), self.now)
        asyncio.run(self.memory.synchronise())
        return sorted(fault.service for fault in self.memory.faults)

    def xid(self, code, **values):
        self.gpu.add_xid(code, "nvml", self.now)
        return self.read(**values)


@pytest.mark.parametrize(
    ("codes", "needs"),
    [
        ((13, 31, 43, 45, 63, 92, 94, 145, 154, 9999), []),
        ((46, 48, 62, 74, 95, 109, 119, 120, 156), ["reset"]),
        ((79, 151), ["reboot"]),
        ((54, 64), ["repair"]),
    ],
)
def test_the_catalogue_says_what_an_xid_needs_and_time_does_not_heal_it(codes, needs):
    for code in codes:
        node = Node()
        assert (node.xid(code), node.read(after_s=86400)) == (needs, needs), code


@pytest.mark.parametrize(("values", "needs"), [({"remap_failed": 1}, ["repair"]), ({"recovery_action": 4}, ["reset"])])
def test_what_the_driver_asks_for_counts_for_as_long_as_it_asks(values, needs):
    node = Node()
    assert (node.read(**values), node.read()) == (needs, [])


def test_a_fault_outlasts_the_agent_but_not_a_reboot(tmp_path, monkeypatch):
    file = tmp_path / "faults.json"
    Node(file).xid(79)
    assert Node(file).read() == ["reboot"]
    monkeypatch.setattr(fitness, "boot_id", lambda: "another boot")
    assert Node(file).read() == []


def test_a_reset_while_the_agent_was_stopped_clears_the_xid_that_called_for_it(tmp_path):
    file = tmp_path / "faults.json"
    Node(file).xid(119, recovery_action=1)
    assert Node(file).read(recovery_action=1) == ["reset", "reset"]
    assert (Node(file).read(), file.exists()) == ([], False)


def test_a_new_agent_does_not_take_a_lost_link_for_one_that_was_never_there(tmp_path):
    node = Node(tmp_path / "faults.json")
    assert (node.read(), node.read(nvlinks_up=3)) == ([], ["reset"])
    assert Node(tmp_path / "faults.json").read(nvlinks_up=3) == ["reset"]


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"boot": [{"name": 3}]})])
def test_a_damaged_file_is_reported_and_replaced(tmp_path, caplog, text):
    (file := tmp_path / "faults.json").write_text(text)
    assert Node(file).xid(79) == Node(file).read() == ["reboot"]
    assert "is damaged" in caplog.text
