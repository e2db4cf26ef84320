"""The child process in which dumps are decoded, under limits on memory and time."""

import contextlib
import gc
import marshal
import resource
import signal
import sys
from typing import IO, Any

from stallwatch.recorder.decode import BadDump, decode
from stallwatch.recorder.export import export
from stallwatch.recorder.folding import decode_folded
from stallwatch.recorder.numbering import Numbering, number_apart
from stallwatch.recorder.table import tabulate

BASE_MEMORY_BYTES = 256 << 20
MEMORY_PER_BYTE = 60
BASE_CPU_S = 3.0
CPU_S_PER_MB = 0.5


def send(pipe: IO[bytes], value: Any) -> None:
    """Writes one message to the pipe between the reader and the worker."""
    data = marshal.dumps(value)
    pipe.write(len(data).to_bytes(8, "little"))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Reads one message. Raises EOFError if the other process is gone."""
    return marshal.loads(pipe.read(int.from_bytes(pipe.read(8), "little")))


def _limit(size: int) -> None:
    """Limits the memory and CPU time of this process to what a dump of `size` bytes may need."""
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as statm:
        used = int(statm.read().split()[0]) * resource.getpagesize()
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_AS, (used + BASE_MEMORY_BYTES + MEMORY_PER_BYTE * size, hard))
    signal.setitimer(signal.ITIMER_PROF, BASE_CPU_S + CPU_S_PER_MB * size / 1e6)


def _serve(task: str, blobs: list[bytes], rank: tuple[Any, ...] | None, *arguments: Any) -> Any:
    """Does one request. For a live rank, `rank` holds the dumps' backends and the arguments of `number_apart`."""
    _limit(sum(map(len, blobs)))
    backends, shared, former_ids, known = rank or ((), (), {}, ({}, {}))
    # Exporting and renumbering work on single entries, so they need each of them unpickled.
    may_fold = task == "tabulate" and not shared
    decoded = [(may_fold and decode_folded(blob)) or (decode(blob), None) for blob in blobs]
    dumps, numbering = [dump for dump, _ in decoded], None
    if rank:
        numbering = tuple(number_apart(dict(zip(backends, dumps, strict=True)), shared, former_ids, Numbering(*known)))
    return [tabulate(*each) for each in decoded] if task == "tabulate" else export(dumps, *arguments), numbering


def main() -> None:
    """Answers requests from standard input until it closes. A reply is (error message or '', result)."""
    gc.disable()  # garbage collection would take most of the time, and a dump has no reference cycles
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])  # `stallwatch run` blocks every signal
    address_space = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            request = receive(sys.stdin.buffer)
            try:
                reply = ("", _serve(*request))
            except BadDump as error:
                reply = (str(error), None)
            except MemoryError:
                reply = ("reading it took far more memory than a real dump of its size needs", None)
            except Exception as error:
                reply = (f"it is not a Flight Recorder dump ({type(error).__name__})", None)
            if reply[0]:
                gc.collect()
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, address_space)
            send(sys.stdout.buffer, reply)
