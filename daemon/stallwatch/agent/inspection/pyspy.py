"""Reads a process's Python stack with py-spy, which works even while the interpreter cannot answer."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache

from stallwatch.agent.inspection.errors import Unavailable
from stallwatch.model.frames import Frame, Stack
from stallwatch.model.text import printable

DEADLINE_S = 5.0
MAX_FRAMES = 128
HOOK_THREAD = "stallwatch"


@dataclass(frozen=True)
class PySpyStack:
    """What py-spy sees of a process."""

    frames: Stack  # of the thread that holds the GIL, if any, followed by those of the main thread
    gil_held: bool  # by one of the job's own threads
    hook_is_dumping: bool = False  # the hook's thread holds the GIL inside a Flight Recorder dump


@cache
def find_program() -> str | None:
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def read_stack(pid: int) -> PySpyStack:
    """Reads the process's memory without stopping the process. It blocks. Raises Unavailable."""
    output, errors = _run(pid)
    try:
        threads = json.loads(output)
        main = next((x for x in threads if x["thread_name"] == "MainThread" or x["os_thread_id"] == pid), threads[-1])
        holder = next((x for x in threads if x["owns_gil"] and x["thread_name"] != HOOK_THREAD), None)
        # The GIL's holder may have no frame of the user's code, as in backward, so the main thread's frames follow.
        shown = main["frames"] if holder is None or holder is main else holder["frames"] + main["frames"]
        frames = tuple(Frame(x["filename"], x["line"], x["name"].rpartition(".")[2]) for x in shown[:MAX_FRAMES])
        is_dumping = any(
            x["owns_gil"] and x["thread_name"] == HOOK_THREAD and x["frames"][0]["filename"].endswith("recorder.py")
            for x in threads
        )
        return PySpyStack(frames, holder is not None, is_dumping)
    except (ValueError, LookupError, TypeError):
        why = printable(errors.decode(errors="replace").strip().partition("\n")[0], 200)
        raise Unavailable(f"py-spy failed: {why}") from None


def _run(pid: int) -> tuple[bytes, bytes]:
    program = find_program()
    if program is None:
        raise Unavailable("py-spy is not installed")
    try:
        child = subprocess.Popen(
            [program, "dump", "--json", "--nonblocking", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise Unavailable(f"cannot start py-spy: {error.strerror}") from None
    try:
        return child.communicate(timeout=DEADLINE_S)
    except subprocess.TimeoutExpired:
        child.kill()
        # If the target is stuck in a driver, py-spy can be stuck in the kernel too, and then even SIGKILL must wait.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=0.1)
        raise Unavailable("py-spy did not answer in time") from None
