"""What the hook reads for `recover`: the loop's counters, and libraries that restart ranks by themselves."""

import sys
import threading
import types

from stallwatch.hook import loop_counters, self_recovery
from stallwatch.hook.stacks import walk


class Trainer:
    def __init__(self):
        self.global_step, self.max_steps = 1207, 5000

    @property
    def iteration(self):
        raise AssertionError("the job's code must not be run")

    def fit(self, epoch):
        return self.train_step(step=7)

    def train_step(self, step, epoch=0, iter_num=True):
        return loop_counters.read(list(walk(sys._getframe()))[:2])


def test_the_counters_are_whole_numbers_with_known_names_and_the_outer_loop_wins():
    assert {x.name: x.value for x in Trainer().fit(epoch=3)} == {"epoch": 3, "global_step": 1207, "step": 7}


def test_an_in_process_restart_counts_only_while_it_runs(monkeypatch):
    package = "nvidia_resiliency_ext.inprocess"
    monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
    assert not self_recovery.is_in_use()
    done = threading.Event()
    monitor = type("MonitorThread", (threading.Thread,), {"__module__": f"{package}.monitor_thread"})(target=done.wait)
    monitor.start()
    try:
        assert self_recovery.is_in_use()
    finally:
        done.set()
        monitor.join()


def test_torchft_counts(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchft", types.ModuleType("torchft"))
    assert self_recovery.is_in_use()
