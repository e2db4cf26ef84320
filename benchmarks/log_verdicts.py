"""Scores `stallwatch analyze` on what `failed_jobs.py` has kept, beside the rank that torchrun calls the root cause."""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1]))

from stallwatch.postmortem.analysis import analyze_paths
from tests.scenarios.table import BY_NAME
from tests.support.logs import analyze_text, by_writer, interleaved

ROOT_CAUSE = re.compile(r"Root Cause \(first observed failure\):.*?rank +: (\d+)", re.S)
ORDERS = 30


def score(named, culprits):
    if not named:
        return "nobody"
    return "exact" if set(named) == set(culprits) else "part" if set(named) < set(culprits) else "innocent"


def blamed(analysis):
    return () if analysis.record.undecided else analysis.record.culprit_ranks


def scores(log, culprits):
    text = log.read_text(errors="replace")
    yield "log", score(analyze_paths([log]).record.culprit_ranks, culprits)
    yield "log and dumps", score(blamed(analyze_paths([log.parent])), culprits)
    yield "torchrun", score([int(rank) for rank in ROOT_CAUSE.findall(text)], culprits)
    for seed in range(ORDERS):
        yield (
            "log in another order",
            score(analyze_text(interleaved(text, Random(seed))).record.culprit_ranks, culprits),
        )
    writers = by_writer(text)
    for lost in writers if len(writers) > 1 else ():
        record = analyze_text("".join(x for writer in writers if writer != lost for x in writers[writer])).record
        result = score(record.culprit_ranks, culprits)
        yield "log without one process", result + ", called proven" * (result == "innocent" and record.proven)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    for backend in sorted(parser.parse_args().folder.iterdir()):
        totals = Counter()
        for log in sorted(backend.glob("*/job.log")):
            results = Counter(scores(log, BY_NAME[log.parent.name].on(backend.name).culprits))
            totals += results
            print(backend.name, log.parent.name, *(f"[{source}: {result}]" for source, result in results))
        for (source, result), count in sorted(totals.items()):
            print(f"== {backend.name}, {source}: {result} {count}")


if __name__ == "__main__":
    main()
