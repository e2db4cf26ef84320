"""The size of the HTML report of a made-up mismatch, and the CPU time to render it, for jobs of several sizes."""

import time

from stallwatch.report.html import render_report
from tests.support.incidents import mismatch

SIZES = ((8, 20), (256, 2000), (1024, 2000), (16384, 100))  # ranks, and entries of each


def rendered(ranks: int, entries: int) -> tuple[int, float]:
    """The report's bytes, and the CPU seconds."""
    incident = mismatch(ranks, entries)
    started = time.process_time()
    return len(render_report(*incident).encode()), time.process_time() - started


def main() -> None:
    print(f"The first report, which compiles the templates: {rendered(*SIZES[0])[1]:.3f} s of CPU")
    for ranks, entries in SIZES:
        size, cpu_s = rendered(ranks, entries)
        print(f"{ranks:6,} ranks, {entries:5,} entries each: {size / 1e3:.0f} kB, {cpu_s:.3f} s of CPU", flush=True)


if __name__ == "__main__":
    main()
