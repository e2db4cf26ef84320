"""Time from a mismatch to incident.json with all dumps, beside the last release. The two take turns."""

import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.usage import STEADY_JOB, backends, parser_for, versions
from tests.scenarios.backends import Backend
from tests.scenarios.harness import start_run, wait_until

RANKS, STEP_S = 4, 0.05


def one_run(backend: Backend, variables: dict[str, str], after_s: float) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = backend.command(STEADY_JOB, folder, STEP_S, ranks=RANKS)
        with start_run(folder, command, env=backend.environment(**variables)) as watcher:
            wait_until(lambda: len(list(folder.glob("*.rank"))) == RANKS)
            time.sleep(after_s + random.uniform(0, 2))
            (folder / "strike").touch()
            [incident] = watcher.until(watcher.incidents)
            saved_at = (watcher.folder_of(incident) / "incident.json").stat().st_mtime
        assert (incident["dumps"], [x["rank"] for x in incident["culprits"]]) == (RANKS, [0]), incident
        return saved_at - float((folder / "fault").read_text())


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--after", type=float, default=4.0, help="seconds of training before the mismatch")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compared = versions(arguments, Path(folder))
        for backend in backends(arguments):
            rounds = [[one_run(backend, x, arguments.after) for x in compared.values()] for _ in range(arguments.runs)]
            for version, times in zip(compared, zip(*rounds, strict=True), strict=True):
                median = statistics.median(times)
                print(f"{backend}, {version}: median {median:.2f} s, {min(times):.2f} to {max(times):.2f}", flush=True)


if __name__ == "__main__":
    main()
