"""False alarms in recorded healthy jobs, played again and again with jitter, on a fake clock, at default settings.

    python -m benchmarks.replay [--hours 1000] [--seed 0]

Real: the agent's state of each rank, its reports and its inspections, and the coordinator's registry, evidence
collector, diagnosis and state machine. Left out: gRPC, all that the kernel and py-spy say, the detectors of slow and
diverged jobs, and what follows an incident. Faulty recordings are played in between, to show that an incident can come.
Exit 1 if a healthy job gets an incident, or a faulty one gets none.
"""

import argparse
import asyncio
import contextlib
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from benchmarks.replayed.playback import Player
from benchmarks.replayed.recording import Recording
from tests.scenarios.table import scenarios_on

CASES = [(x, each) for x in ("gloo", "nccl", "nccl2") for each in scenarios_on(x) if each.is_recorded]
HEALTHY = [index for index, (_, scenario) in enumerate(CASES) if not scenario.cause]
FAULTY = [index for index, (_, scenario) in enumerate(CASES) if scenario.cause]
HOURS_PER_FAULT = 5.0


@dataclass
class Result:
    """`hours` and `counts` are of the healthy jobs alone."""

    hours: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)
    false_alarms: list[str] = field(default_factory=list)
    faults: int = 0
    wrong_causes: list[str] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        healthy = f"{self.hours:.1f} healthy job-hours: {len(self.false_alarms)} incidents"
        incidents = self.faults - len(self.missed)
        found = f"{incidents} incidents, {incidents - len(self.wrong_causes)} with the right cause"
        return f"{healthy}. {self.faults} faulty jobs: {found}."


@cache
def recording(index: int) -> Recording:
    return Recording(*CASES[index])


async def replay(
    hours: float, seed: int, hours_per_fault: float = HOURS_PER_FAULT, show: Callable[[object], None] = lambda _: None
) -> Result:
    rng, player, result = random.Random(seed), Player(), Result()
    faulty = rng.sample(FAULTY, len(FAULTY))
    async with contextlib.aclosing(player):
        while result.hours < hours:
            is_faulty = result.faults * hours_per_fault <= result.hours
            job = recording(faulty[result.faults % len(faulty)] if is_faulty else rng.choice(HEALTHY))
            started_at, player.counts, own_seed = player.now, Counter(jobs=1), rng.getrandbits(32)
            verdict = await player.play(job, random.Random(own_seed))
            story = f"{job.name}, variation {own_seed}: {verdict.summary if verdict else 'no incident'}"
            if is_faulty:
                result.faults += 1
                result.wrong_causes += [story] * bool(verdict and verdict.cause != job.scenario.cause)
                result.missed += [story] * (verdict is None)
                show(result)
            else:
                result.hours += (player.now - started_at) / 3600
                result.counts += player.counts
                result.false_alarms += [story] * bool(verdict)
                if verdict:
                    show(story)
    return result


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hours", type=float, default=1000.0)
    parser.add_argument("--seed", type=int, default=0)
    options, started = parser.parse_args(), time.monotonic()
    result = asyncio.run(replay(options.hours, options.seed, show=lambda x: print(x, file=sys.stderr, flush=True)))
    print(f"{len(HEALTHY)} healthy recordings, seed {options.seed}, {(time.monotonic() - started) / 60:.1f} min")
    for name, count in sorted(result.counts.items()):
        print(f"{count:10,} {name}")
    print(*result.false_alarms, *result.missed, *result.wrong_causes, result, sep="\n")
    return not (result.false_alarms or result.missed)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
