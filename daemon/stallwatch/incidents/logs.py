"""Reads the latest lines of `warnings.jsonl` and `attempts.jsonl`."""

import contextlib
import json
from pathlib import Path
from typing import TypeVar

from stallwatch.incidents.record import Many, Number, Part, Time

TAIL_BYTES = 2 << 20

_Record = TypeVar("_Record", bound=Part)


class AttemptRecord(Part):
    """One line of `attempts.jsonl`: one start of a job, whether it had an incident or not."""

    job: str
    job_id: str
    namespace: str | None = None
    workload: str | None = None
    owner_uid: Number | None = None
    user: str | None = None
    team: str | None = None
    slurm_account: str | None = None
    slurm_job: str | None = None
    world_size: Number
    started_at: Time
    ended_at: Time | None = None  # None while it runs
    failed: bool = False  # a rank crashed or was killed
    steps: Number | None = None
    step_times: Many[Many[float]] = ()  # pairs: seconds since its start, and the seconds that a step took then


def read_log(path: Path, kind: type[_Record]) -> list[_Record]:
    """The latest records, oldest first. Lines that are damaged or from a later release are left out. It blocks."""
    tail = b""
    for file in (path, path.with_suffix(".jsonl.1")):
        with contextlib.suppress(OSError):
            if len(tail) < TAIL_BYTES and file.is_file():
                with file.open("rb") as opened:
                    opened.seek(max(0, file.stat().st_size - TAIL_BYTES + len(tail)))
                    tail = opened.read(TAIL_BYTES) + b"\n" + tail
    records = []
    for line in tail.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            records.append(kind.model_validate(json.loads(line)))
    return records
