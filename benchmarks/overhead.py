"""CPU and memory of the hook and the agent on a healthy job, beside the last release. The two run at the same time."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.usage import STEADY_JOB, backends, cpu_s, parser_for, versions
from tests.scenarios.backends import Backend
from tests.scenarios.harness import Started, socket_path, start_agent, wait_until

RANKS = 8


class Node:
    """One job with an agent of its own, which has its coordinator inside."""

    def __init__(self, stack: contextlib.ExitStack, backend: Backend, variables: dict[str, str], step_s: float) -> None:
        folder, path = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(socket_path())
        env = backend.environment(STALLWATCH=1, STALLWATCH_SOCKET=path, **variables)
        self.agent = stack.enter_context(start_agent(folder, path, env=env))
        stack.enter_context(Started(backend.command(STEADY_JOB, folder, step_s, ranks=RANKS), folder, "job", env))
        self.holds = folder / "holds"
        wait_until(lambda: sum(bool(x.stat().st_size) for x in folder.glob("*.rank")) == RANKS, patience_s=900)
        self.hooks = {int(file.stem): [file.read_text()] for file in folder.glob("*.rank")}

    def watchers(self) -> list[psutil.Process]:
        return [self.agent.process, *self.agent.process.children(recursive=True)]

    def used_s(self) -> tuple[float, float, float]:
        """By a rank's hook, by the whole rank, and by the agent."""
        hooks = sum(cpu_s(pid, threads) for pid, threads in self.hooks.items())
        ended = self.agent.process.cpu_times()
        agent = sum(cpu_s(each.pid) for each in self.watchers()) + ended.children_user + ended.children_system
        return hooks / RANKS, sum(map(cpu_s, self.hooks)) / RANKS, agent

    def describe(self, before: tuple[float, ...], seconds: float) -> str:
        assert not self.agent.incidents()
        hook, rank, agent = ((late - early) / seconds for early, late in zip(before, self.used_s(), strict=True))
        rank_mb = statistics.median(psutil.Process(pid).memory_info().rss for pid in self.hooks) / 1e6
        agent_mb = sum(each.memory_info().rss for each in self.watchers()) / 1e6
        lines = (map(float, line.split()) for line in self.holds.read_text().splitlines())
        holds = [held_s for at, held_s in lines if at > time.monotonic() - seconds]
        return (
            f"hook {hook:.3%}, rank {rank:.2%} and {rank_mb:.0f} MB; agent {agent:.2%} and {agent_mb:.0f} MB; "
            f"GIL holds over 5 ms: {sum(holds) / RANKS / seconds:.3%}, at most {max(holds, default=0) * 1e3:.0f} ms"
        )


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--step", type=float, default=0.2, help="seconds of a step")
    parser.add_argument("--after", type=float, default=75.0, help="seconds of training before the measurement")
    parser.add_argument("--seconds", type=float, default=440.0, help="it should hold two routine profiles")
    parser.add_argument("--processes", type=int, default=2000, help="idle processes beside the job")
    parser.add_argument("--entries", type=int, default=2000, help="in the Flight Recorder's buffer")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for _ in range(arguments.processes):
            stack.callback(stack.enter_context(subprocess.Popen(["sleep", "infinity"])).kill)
        compared = versions(arguments, Path(folder))
        buffer = {"TORCH_FR_BUFFER_SIZE": str(arguments.entries)}
        nodes = {
            f"{backend}, {version}": Node(stack, backend, {**variables, **buffer}, arguments.step)
            for backend in backends(arguments)
            for version, variables in compared.items()
        }
        time.sleep(arguments.after)
        before = {name: node.used_s() for name, node in nodes.items()}
        time.sleep(arguments.seconds)
        print(f"{RANKS} ranks, steps of {arguments.step} s, {len(psutil.pids()):,} processes; CPU in % of one core")
        for name, node in nodes.items():
            print(f"{name}: {node.describe(before[name], arguments.seconds)}")


if __name__ == "__main__":
    main()
