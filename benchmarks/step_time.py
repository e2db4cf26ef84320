"""Step time with stallwatch against without it. It needs a quiet machine.

The jobs take turns step by step, so that drift is the same for all, and each round starts new processes. A control is
made 0.2% slower on purpose, to show whether the measure could tell.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.usage import backends, parser_for
from tests.scenarios.backends import Backend
from tests.scenarios.harness import Started, socket_path, start_agent, wait_until

JOB = Path(__file__).parent / "jobs/in_turn.py"
WORK_S, PLANTED = 0.1, 0.002
ROUNDS, T_95 = 6, 2.571  # Student's t for ROUNDS - 1 degrees of freedom
PLAIN, WATCHED, CONTROL = "plain", "with stallwatch", f"control, {PLANTED:.1%} more work"

Job = tuple[str, str]


def one_round(jobs: list[tuple[Backend, str]], after_s: float, seconds: float) -> dict[Job, float]:
    """The mean step time of each job."""
    with tempfile.TemporaryDirectory() as name, socket_path() as path, contextlib.ExitStack() as stack:
        files = [Path(name, f"{turn}.times") for turn in range(len(jobs))]
        agent = stack.enter_context(start_agent(name, path))
        for turn, (backend, kind) in enumerate(jobs):
            work_s = WORK_S * (1 + PLANTED * (kind == CONTROL))
            hook = {"STALLWATCH": 1, "STALLWATCH_SOCKET": path} if kind == WATCHED else {}
            command = backend.command(JOB, files[turn], turn, len(jobs), work_s, ranks=1)
            stack.enter_context(Started(command, name, f"job-{turn}", backend.environment(**hook)))
        wait_until(lambda: all(file.exists() for file in files))
        began = time.monotonic() + after_s
        time.sleep(after_s + seconds)
        steps = [[list(map(float, line.split())) for line in file.read_text().splitlines()] for file in files]
        assert len(agent.jobs()) == sum(kind == WATCHED for _, kind in jobs) and not agent.incidents()
    means = (statistics.fmean(took_s for at, took_s in each if at >= began) for each in steps)
    return {(backend.name, kind): mean for (backend, kind), mean in zip(jobs, means, strict=True)}


def main() -> None:
    parser = parser_for(__doc__, has_baseline=False)
    parser.add_argument("--after", type=float, default=30.0, help="seconds of training before the measurement")
    parser.add_argument("--seconds", type=float, default=45.0, help="of each round")
    arguments = parser.parse_args()
    chosen = backends(arguments)
    jobs = [(backend, kind) for backend in chosen for kind in (PLAIN, WATCHED)] + [(chosen[0], CONTROL)]
    rounds = [one_round(jobs[n:] + jobs[:n], arguments.after, arguments.seconds) for n in range(ROUNDS)]
    for backend, kind in (job for job in rounds[0] if job[1] != PLAIN):
        ratios = [each[backend, kind] / each[backend, PLAIN] for each in rounds]
        mean, margin = statistics.fmean(ratios), T_95 * statistics.stdev(ratios) / ROUNDS**0.5
        step_ms = 1e3 * statistics.fmean(each[backend, PLAIN] for each in rounds)
        print(f"{backend}, {kind}: {mean:.4f} times {step_ms:.1f} ms (95%: {mean - margin:.4f} to {mean + margin:.4f})")


if __name__ == "__main__":
    main()
