"""What a process has used, and what the benchmarks of cost have in common."""

import argparse
from pathlib import Path

from tests.release import released
from tests.scenarios.backends import GLOO, ON_RIG, Backend

BACKENDS = {backend.name: backend for backend in (GLOO, *ON_RIG)}
STEADY_JOB = Path(__file__).parent / "jobs/steady.py"


def cpu_s(pid: int, threads: list[str] | None = None) -> float:
    """From the scheduler's own count, which unlike `times` is not in steps of 10 ms."""
    tasks = Path(f"/proc/{pid}/task")
    chosen = tasks.iterdir() if threads is None else [tasks / thread for thread in threads]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in chosen) / 1e9


def parser_for(description: str, has_baseline: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="default: all")
    if has_baseline:
        parser.add_argument("--no-baseline", action="store_true", help="leave out the last release")
    return parser


def backends(arguments: argparse.Namespace) -> list[Backend]:
    return [BACKENDS[name] for name in arguments.backend or BACKENDS]


def versions(arguments: argparse.Namespace, folder: Path) -> dict[str, dict[str, str]]:
    """The variables that choose this code, and those that choose the last release."""
    if arguments.no_baseline:
        return {"this": {}}
    released.extract(folder, "daemon")
    return {"this": {}, "released": released.variables_for(folder)}
