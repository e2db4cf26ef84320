"""The torchrun jobs that run while stallwatch has its outages. Each trains to weights that are known beforehand."""

import contextlib
import math
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.outages.cluster import NODES
from tests.scenarios.backends import Backend
from tests.scenarios.harness import STANDALONE, Started, free_port
from tests.scenarios.recovery import OWN_STORE
from tests.support.launching import torchrun_on

STALL_AFTER_S = 8  # shorter than many outages
HANGS, CRASHES = ("stall", "mismatch"), ("raise", "kill")


@dataclass(frozen=True)
class Plan:
    """A job of two ranks. On one node, its launcher starts it again after a fault. On two, a fault is its end."""

    nodes: tuple[str, ...]
    steps: int
    step_s: tuple[float, ...]  # on each node
    faults: tuple[str, ...] = ()  # as resumable.py takes them


def steady(rng: random.Random) -> Plan:
    return Plan(NODES, 600, (0.25, 0.25))


def uneven(rng: random.Random) -> Plan:
    """One rank waits for the other nearly all the time, so the job is inspected again and again."""
    return Plan(NODES, 40, tuple(rng.sample((0.0, 4.0), 2)))


def ended_by_a_fault(rng: random.Random) -> Plan:
    fault = rng.choice((*HANGS, *HANGS, *CRASHES))
    return Plan(tuple(rng.sample(NODES, 2)), 40, (0.5, 0.5), (f"{fault}@{rng.randrange(10, 38)}",))


def restarted_after_faults(rng: random.Random) -> Plan:
    first, second = rng.sample(("stall", rng.choice(CRASHES)), 2)
    faults = f"{first}@{rng.randrange(8, 16)}", f"{second}@{rng.randrange(24, 32)}"
    return Plan((rng.choice(NODES),), 40, (0.5,), faults)


@dataclass
class Job:
    """One submission of a plan. Without `sockets`, it is not watched."""

    name: str
    plan: Plan
    folder: Path
    launchers: list[Started] = field(default_factory=list)
    started_at: float = field(default_factory=time.time)
    ended_at: float = math.inf
    was_given_up: bool = False

    def start(self, stack: contextlib.ExitStack, backend: Backend, sockets: dict[str, Path] | None) -> None:
        self.folder.mkdir()
        plan, port = self.plan, free_port()
        for index, node in enumerate(plan.nodes):
            options = ["--nnodes", 2, "--node-rank", index, "--master-addr", "127.0.0.1", "--master-port", port]
            if len(plan.nodes) == 1:
                options = [*STANDALONE, "--max-restarts", len(plan.faults)]
            ranks = 2 // len(plan.nodes)
            arguments = self.folder, plan.steps, *plan.faults
            command = torchrun_on(backend, "resumable.py", *arguments, ranks=ranks, options=options)
            # A rank that is alone on its node uses that node's first GPU.
            env = backend.environment(STEP_S=plan.step_s[index], **(OWN_STORE if ranks > 1 else {"ONE_GPU": 1}))
            if sockets:
                own = {"SOCKET": sockets[node], "JOB": self.name, "STALL_AFTER": STALL_AFTER_S}
                env |= {"STALLWATCH": "1", **{f"STALLWATCH_{name}": str(value) for name, value in own.items()}}
            self.launchers.append(stack.enter_context(Started(command, self.folder, node, env)))

    def give_up(self) -> None:
        self.was_given_up = True
        for launcher in self.launchers:
            launcher.kill()

    @property
    def statuses(self) -> list[int | None]:
        return [launcher.process.poll() for launcher in self.launchers]

    @property
    def struck(self) -> dict[str, float]:
        """The Unix time of each fault that has happened, by its kind."""
        marks = (self.folder / fault for fault in self.plan.faults)
        return {mark.name.partition("@")[0]: mark.stat().st_mtime for mark in marks if mark.exists()}

    @property
    def log(self) -> str:
        return "".join(launcher.stderr for launcher in self.launchers)

    def read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text() if path.exists() else ""
