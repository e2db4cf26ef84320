import ctypes
import gc
import sys
import threading
import time
import weakref

import pytest

from stallwatch.hook import loaders
from stallwatch.hook.activity import ActivityTracker
from stallwatch.hook.stacks import failure_of, walk
from stallwatch.hook.threads import Training
from tests.scenarios.harness import wait_until


def test_looking_at_a_thread_does_not_keep_its_locals_alive():
    class Tensor:
        pass

    def step():
        tensor = Tensor()
        seen.append(weakref.ref(tensor))
        go.wait()

    def innermost():
        return sys._current_frames()[trainer.ident]

    seen, go, trainer = [], threading.Event(), threading.Thread(target=step)
    gc.disable()
    try:
        trainer.start()
        wait_until(lambda: seen and innermost().f_code.co_name == "wait")
        ActivityTracker().observe(Training(trainer.ident, list(walk(innermost()))))
        go.set()
        trainer.join()
        assert seen[0]() is None
    finally:
        go.set()
        gc.enable()


def test_a_training_thread_moves_in_a_loop_on_one_line_but_not_in_a_native_spin():
    libc, lock, looping = ctypes.CDLL(None), ctypes.c_int(), [True]
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))

    def train():
        any(sorted(range(2000), key=str) and not looping for _ in iter(int, 1))
        libc.pthread_spin_lock(ctypes.byref(lock))

    def moves_in(looks):
        before = motion.stack_moves
        for _ in range(looks):
            time.sleep(0.01)
            motion.observe(Training(trainer.ident, frames))
        return motion.stack_moves - before

    motion, trainer = ActivityTracker(), threading.Thread(target=train)
    trainer.start()
    try:
        frames = [sys._getframe(1)]  # a stack that never changes
        moves_in(1)
        wait_until(lambda: moves_in(1))
        looping.clear()
        wait_until(lambda: moves_in(10) == 0)
    finally:
        looping.clear()
        libc.pthread_spin_unlock(ctypes.byref(lock))
        trainer.join()


@pytest.mark.parametrize(
    ("error", "from_peer"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:537] Read error: Connection reset by peer"), True),
        (RuntimeError("Connection closed by peer [127.0.0.1]:9125"), True),
        (ConnectionResetError(104, "Connection reset by peer"), False),
        (RuntimeError("download failed: [Errno 104] Connection reset by peer"), False),
        (TimeoutError("Timed out waiting for the reward server"), False),
    ],
)
def test_only_the_backends_errors_make_a_rank_a_victim(error, from_peer):
    assert failure_of(error, uncaught=True).from_peer == from_peer


def test_counting_skipped_samples_never_raises(monkeypatch):
    monkeypatch.setattr(loaders, "_skipped", ctypes.c_int64())
    for samples in (1, 2.0, None, float("nan"), float("inf")):
        loaders.count_skipped(samples)
    assert loaders._skipped.value == 3
