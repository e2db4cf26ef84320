"""Runs generated jobs, healthy and faulty, beside one stallwatch agent, and counts how often it is right.

    tests/rig/run python benchmarks/generated/run.py --healthy 100 --faulty 100 --keep /tmp/kept

Exits with 1 after a false alarm or a blamed innocent, or else with 2 if a job did not do as planned.
"""

import argparse
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import outcomes
from outcomes import Result
from services import Agent, ForkServer
from trial import AFTERMATH_S, Trial


def seed_list(text: str) -> list[tuple[int, bool]]:
    """Each seed, and whether it has a fault."""
    jobs = []
    for word in text.split(","):
        if not (match := re.fullmatch(r"([hf]?)(\d+)(?:-(\d+))?", word.strip())):
            raise argparse.ArgumentTypeError(f"{word!r} is not like h3, f7, f10-19 or 5")
        seeds = range(int(match[2]), int(match[3] or match[2]) + 1)
        jobs += [(seed, letter == "f") for seed in seeds for letter in match[1] or "hf"]
    return jobs


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--healthy", type=int, default=0, metavar="N", help="how many healthy jobs to run")
    add("--faulty", type=int, default=0, metavar="N", help="how many jobs with a fault to run")
    add("--first-seed", type=int, default=0, metavar="SEED", help="where both series begin (default: 0)")
    add("--seeds", type=seed_list, default=[], metavar="LIST", help="as in h3,f7,f10-19; a bare seed means both")
    add("--parallel", type=int, default=1, metavar="N", help="how many jobs run at once (default: 1)")
    add("--keep", type=Path, metavar="DIR", help="where to keep the evidence of jobs that were not quiet or exact")
    add("--unwatched", action="store_true", help="check the jobs themselves, without stallwatch")
    add("--backend", choices=("nccl", "gloo"), default="nccl", help="gloo needs no rig")
    options = parser.parse_args()
    healthy = [(options.first_seed + n, False) for n in range(options.healthy)]
    faulty = [(options.first_seed + n, True) for n in range(options.faulty)]
    options.jobs = list(dict.fromkeys(healthy + faulty + options.seeds))
    if not options.jobs or options.parallel < 1:
        parser.error("give --healthy, --faulty or --seeds, and a --parallel of at least 1")
    if options.backend == "nccl" and "librig" not in os.environ.get("LD_PRELOAD", ""):
        parser.error("jobs on NCCL need the rig: put tests/rig/run before the command")
    return options


def keep(trial: Trial, destination: Path) -> None:
    """The job's folder becomes a state folder too."""
    shutil.rmtree(destination, ignore_errors=True)
    shutil.copytree(trial.folder.path, destination)
    for folder in trial.incidents():
        shutil.copytree(folder, destination / "incidents" / folder.name)
    if trial.agent and (warnings := trial.agent.warnings(trial.name)):
        (destination / "warnings.jsonl").write_text("".join(json.dumps(warning) + "\n" for warning in warnings))


def run_all(options: argparse.Namespace, stack: ExitStack) -> dict[Trial, Result]:
    root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="generated-", ignore_cleanup_errors=True)))
    pool = ThreadPoolExecutor(options.parallel)
    stack.callback(pool.shutdown, cancel_futures=True)
    agent = None if options.unwatched else stack.enter_context(closing(Agent(root)))
    server = stack.enter_context(closing(ForkServer()))
    server.wait_until_ready()
    if agent:
        agent.wait_until_ready()
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            stack.callback(shutil.copy, agent.log, options.keep)

    results: dict[Trial, Result] = {}

    def record(trial: Trial) -> None:
        result = outcomes.judge(trial)
        if trial not in results or result.outcome != results[trial].outcome:
            results[trial] = result
            print(outcomes.line(trial, result), flush=True)
            if options.keep and result.outcome not in outcomes.AS_HOPED:
                keep(trial, options.keep / trial.name)

    trials = [Trial(seed, is_faulty, options.backend, root, agent) for seed, is_faulty in options.jobs]
    for trial in pool.map(lambda trial: trial.run(server), trials):
        if agent:
            time.sleep(max(0, trial.ended_at + AFTERMATH_S - time.monotonic()))  # the next job is already running
            if not agent.is_alive():
                raise SystemExit(f"the agent has ended:\n{agent.log.read_text()[-4000:]}")
        record(trial)
    for trial in trials:
        record(trial)  # an incident may have come later still
    return results


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the agent and the ranks are ended too
    with ExitStack() as stack:
        results = run_all(options, stack)
    print(f"\n{outcomes.table(results)}")
    seen = {result.outcome for result in results.values()}
    if seen & {outcomes.FALSE_ALARM, outcomes.INNOCENT}:
        return 1
    return 2 if outcomes.BROKEN in seen else 0


if __name__ == "__main__":
    sys.exit(main())
