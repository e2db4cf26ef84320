"""False alarms and leaks: healthy, disturbed jobs on every backend, at default settings and under `recover`.

    python -m benchmarks.soak [--hours 10] [--jobs 14] [--minutes LIMIT] [--backends gloo nccl] [--keep FOLDER]

Each backend runs a job of each of four shapes, across two agents and a coordinator. A job takes about 1 GB. Its time
counts only while the coordinator says that it watches every rank. The figures so far are printed every five minutes,
and after Ctrl-C or SIGTERM. Exit 1 on any incident, restart or failed job, or if the hours were not reached.
"""

import argparse
import contextlib
import itertools
import random
import signal
import socketserver
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from tests.scenarios import harness
from tests.scenarios.backends import Backend
from tests.scenarios.harness import STANDALONE, Started, Watcher, free_port, start_agent
from tests.scenarios.recovery import OWN_STORE
from tests.support.launching import BACKENDS, torchrun_on

JOB = Path(__file__).parent / "jobs/soaked.py"
RANKS = {"ddp": 2, "loader": 2, "pipeline": 2, "subgroups": 3}  # by shape
POLL_S, PRINT_EVERY_S = 5.0, 300.0
CALM_S, SUSPENSION_S, STARVATION_S = 40.0, 75.0, 10.0


class SlowDownload(socketserver.BaseRequestHandler):
    """Sends 8 kB a second."""

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self.request.sendall(bytes(4096))
                time.sleep(0.5)


class Soak(contextlib.ExitStack):
    """The services and the jobs. A disturbance is a generator, which yields how long to wait before it goes on."""

    def __init__(self, folder: Path, seed: int) -> None:
        super().__init__()
        self.folder, self._rng, self._address = folder, random.Random(seed), f"127.0.0.1:{free_port()}"
        self.launchers: dict[str, Started] = {}
        self.watched_s, self._disturbances = Counter[str](), Counter[str]()
        self._readings: dict[str, list[tuple[float, int]]] = defaultdict(list)
        self._started_at = self._polled_at = time.monotonic()
        self._watched: set[str] = set()

    def start(self, backends: list[Backend], jobs: int) -> None:
        self._server = self.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), SlowDownload))
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.callback(self._server.shutdown)
        self._sockets = [self.enter_context(harness.socket_path()) for _ in range(2)]
        flags = ["--listen", self._address, "--on-incident", "recover"]
        self.coordinator = self.enter_context(Watcher("coordinator", flags, self.folder, "coordinator"))
        self._agents = [self._start_agent(node) for node in range(2)]
        for backend, shape in itertools.islice(itertools.cycle(itertools.product(backends, RANKS)), jobs):
            self._start_job(backend, shape)

    def _start_agent(self, node: int) -> Watcher:
        flags = ["--coordinator", self._address, "--node", f"node-{node}"]
        return self.enter_context(start_agent(self.folder, self._sockets[node], *flags, name=f"agent-{node}"))

    def _start_job(self, backend: Backend, shape: str) -> None:
        name, options = f"{backend}-{shape}-{len(self.launchers)}", [*STANDALONE, "--max-restarts", 3]
        arguments = [self.folder, shape, self._rng.getrandbits(32), self._server.server_address[1], *self._sockets]
        command = torchrun_on(backend, JOB, *arguments, ranks=RANKS[shape], options=options)
        env = backend.environment(STALLWATCH=1, STALLWATCH_JOB=name, STALLWATCH_SOCKET=self._sockets[0], **OWN_STORE)
        self.launchers[name] = self.enter_context(Started(command, self.folder, name, env))

    def disturb(self) -> Iterator[float]:
        cycle = (*(self._suspension, self._agent_restart) * 4, self._starved_cpu)
        for disturbance in itertools.cycle(cycle):
            yield CALM_S
            self._disturbances[disturbance.__name__.lstrip("_")] += 1
            yield from disturbance()

    def _suspension(self) -> Iterator[float]:
        launcher = self._rng.choice(list(self.launchers.values())).process
        with contextlib.ExitStack() as stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in (launcher, *launcher.children(recursive=True)):
                    _if_alive(process.suspend)
                    stopped.callback(_if_alive, process.resume)
            yield SUSPENSION_S

    def _agent_restart(self) -> Iterator[float]:
        """Always the second, so that the first lives long enough to show a leak."""
        self._agents[1].kill()
        self._agents[1] = self._start_agent(1)
        yield CALM_S

    def _starved_cpu(self) -> Iterator[float]:
        with contextlib.ExitStack() as burners:
            for _ in range(4 * psutil.cpu_count()):
                burners.enter_context(Started([sys.executable, "-c", "while True: pass"], self.folder, "burner"))
            yield STARVATION_S

    def poll(self) -> None:
        """Counts the time since the last poll for each job that was watched then, and is now."""
        jobs, now = self.coordinator.jobs(), time.monotonic()
        watched = {x["name"] for x in jobs if x["watched_ranks"] == x["world_size"] and x["state"] != "starting"}
        for name in watched & self._watched:
            self.watched_s[name.partition("-")[0]] += now - self._polled_at
        self._watched, self._polled_at = watched, now
        processes = {"coordinator": self.coordinator.process, "agent": self._agents[0].process}
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            for name in sorted(x for x in watched if "subgroups" in x):
                processes[f"a rank of {name}"] = min(self.launchers[name].process.children(), key=lambda x: x.pid)
        for name, process in processes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._readings[name].append((process.memory_info().rss / 1e6, process.num_fds()))

    def finish(self) -> None:
        (self.folder / "stop").touch()
        for each in self.launchers.values():
            each.wait()
        self.coordinator.until(lambda: not self.coordinator.jobs())

    def report(self) -> bool:
        """Prints the figures so far. Returns whether all is well."""
        incidents, warnings = self.coordinator.incidents(), self.coordinator.warnings()
        said = Counter(word for each in self.launchers.values() for word in each.printed.split())
        restarts = sum(max(0, each.printed.split().count("start") - 1) for each in self.launchers.values())
        statuses = Counter(each.process.poll() for each in self.launchers.values())
        del said["start"]
        hours = {name: round(seconds / 3600, 2) for name, seconds in sorted(self.watched_s.items())}
        print(f"\nafter {(time.monotonic() - self._started_at) / 60:.0f} min")
        print(f"job-hours watched: {self.watched_s.total() / 3600:.2f} {hours}")
        print(f"waits: {dict(said)}\ndisturbances: {dict(self._disturbances)}")
        print(f"incidents: {len(incidents)}, actions: {sum(len(each.get('actions', ())) for each in incidents)}")
        for each in incidents:
            print(" ", each["detected_at"], each["job"], each["summary"])
        print(f"warnings: {dict(Counter(each['kind'] for each in warnings))}")
        print(f"restarts of jobs: {restarts}, still running: {statuses.pop(None, 0)}, exit statuses: {dict(statuses)}")
        print("median MB and descriptors in each quarter:")
        for process, readings in self._readings.items():
            if size := len(readings) // 4:
                quarters = [map(statistics.median, zip(*readings[n * size :][:size], strict=True)) for n in range(4)]
                print(f"  {process:26}" + "".join(f"{megabytes:9.1f} {files:3.0f}" for megabytes, files in quarters))
        sys.stdout.flush()
        return not (incidents or restarts or any(statuses))


def _if_alive(action) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        action()


def watch(soak: Soak, hours: float, minutes: float) -> None:
    now = time.monotonic
    end_at, print_at, disturb_at = now() + 60 * minutes, now() + PRINT_EVERY_S, 0.0
    with contextlib.closing(soak.disturb()) as disturbances:
        while soak.watched_s.total() < 3600 * hours and now() < end_at:
            if all(each.process.poll() is not None for each in soak.launchers.values()):
                return
            time.sleep(POLL_S)
            soak.poll()
            if now() >= disturb_at:
                disturb_at = next(disturbances) + now()
            if now() >= print_at:
                print_at += PRINT_EVERY_S
                soak.report()


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hours", type=float, default=10.0, help="job-hours, of all jobs together")
    parser.add_argument("--jobs", type=int, default=14, help="how many run at once")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this long in any case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--keep", type=Path, help="a new folder, in which all logs, warnings and incidents stay")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.keep:
        options.keep.mkdir(parents=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Soak((options.keep or Path(scratch)).resolve(), options.seed) as soak,
    ):
        soak.start([BACKENDS[name] for name in options.backends], options.jobs)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                watch(soak, options.hours, options.minutes)
                soak.finish()
        finally:
            is_well = soak.report()
    return is_well and soak.watched_s.total() >= 3600 * options.hours


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
