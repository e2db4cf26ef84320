"""What the hook reads from the frames of real, blocked threads, and which earlier failures it keeps."""

import contextlib
import gc
import json
import queue
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future

import pytest
from filelock import FileLock

from stallwatch.hook import job_settings, pause, stacks
from stallwatch.hook.blockers import blocker_of
from stallwatch.hook.variables import locals_of
from tests.scenarios.harness import wait_until


@contextlib.contextmanager
def blocked(function, release):
    """Runs the function on a thread, and gives a function that reads that thread's frames."""
    thread = threading.Thread(target=function, name="holder")
    thread.start()
    try:
        yield lambda: list(stacks.walk(sys._current_frames()[thread.ident]))
    finally:
        release()
        thread.join()


def blocker(frames, kind):
    return wait_until(lambda: (found := blocker_of(frames())[0]) and found.kind == kind and found, kind, 30)


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_a_queue_is_known_by_its_object(kind):
    batches = kind()
    with blocked(lambda: batches.get(), lambda: batches.put(1)) as frames:
        blocker(frames, "queue")
        assert blocker_of(frames())[1] == id(batches)


def test_a_future_is_a_wait_for_a_thread():
    result = Future()
    with blocked(lambda: result.result(), lambda: result.set_result(1)) as frames:
        assert blocker(frames, "thread").name == ""


def test_a_lock_is_named_with_its_holder():
    cache_lock = threading.RLock()

    def read():
        with cache_lock:
            pass

    cache_lock.acquire()
    with blocked(read, cache_lock.release) as frames:
        found = blocker(frames, "lock")
    assert (found.name, found.holder) == ("cache_lock", "thread MainThread")


def test_a_file_lock_that_polls_is_named_by_its_path(tmp_path):
    def build():
        with FileLock(tmp_path / "cache.lock"):
            pass

    (held := FileLock(tmp_path / "cache.lock")).acquire()
    with blocked(build, held.release) as frames:
        assert blocker(frames, "file_lock").name == str(tmp_path / "cache.lock")


def test_reading_a_frames_variables_keeps_nothing_alive():
    class Tensor:
        pass

    tensor = Tensor()
    reference = weakref.ref(tensor)
    assert "tensor" in locals_of(sys._getframe())
    del tensor
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("text", "label"),
    [("evaluate", "evaluate"), ("save_*, Trainer.evaluate()", "evaluate"), ('"eval*"', "evaluate"), ("eval", "")],
)
def test_a_wait_is_allowed_inside_a_named_function(text, label):
    def evaluate():
        return (lambda: pause.current(list(stacks.walk(sys._getframe())), allowed))()

    allowed = job_settings.read({"STALLWATCH_ALLOW_WAITS_IN": text}).allow_waits_in
    assert evaluate() == label


@pytest.mark.parametrize(
    ("name", "text"), [("ALLOW_WAITS_IN", "train.py:12"), ("ALLOW_WAIT_IN", "f"), ("HARD_LIMIT", "x")]
)
def test_a_job_whose_limit_or_allowance_cannot_be_read_is_never_ended(name, text):
    settings = job_settings.read({f"STALLWATCH_{name}": text, "STALLWATCH_ON_INCIDENT": "abort"})
    assert (settings.on_incident, name in settings.complaints[0]) == ("report", True)


FAILS = """
import json, logging, multiprocessing, os, queue, threading, types
from stallwatch.hook import failures
class OutOfMemoryError(RuntimeError): pass
failures.watch(type("torch", (), {"OutOfMemoryError": OutOfMemoryError}))
seen, batches = [], queue.Queue()
def look():
    seen.append([(x.type, x.thread, x.is_awaited) for x in failures.earlier(id(batches))][0])
def prefetch():
    batches.put(1 / 0)
thread = threading.Thread(target=prefetch, name="prefetch"); thread.start(); thread.join(); look()
try: raise OutOfMemoryError("9 GiB")
except OutOfMemoryError: pass
look()
try: {}["label"]
except KeyError: logging.exception("skipped")
look()
worker = multiprocessing.get_context("fork").Process(target=lambda: os.kill(os.getpid(), 9))
worker.start(); worker.join()
print(json.dumps([seen, failures.failed_child().exit.signal]))
"""


def test_failures_that_a_rank_lives_through_are_kept_and_still_printed(tmp_path):
    (script := tmp_path / "train.py").write_text(FAILS)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    seen = [["ZeroDivisionError", "prefetch", True], ["OutOfMemoryError", "", False], ["KeyError", "", False]]
    assert json.loads(result.stdout) == [seen, 9]
    assert "Exception in thread prefetch" in result.stderr
    assert "KeyError: 'label'" in result.stderr
