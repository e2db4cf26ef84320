"""Parses and checks the records that a rank's health checks send. They are untrusted."""

from collections.abc import Iterator
from functools import cache
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from stallwatch.model.checks import MAX_RECORDS_PER_NOTE, BadNumber, ProbeRun, ProbeState, Record, Result, is_name

MAX_NOTE_BYTES = 256 * 1024
_MAX_COUNT = 1 << 63
_MAX_SECONDS = 1e9


def read_records(payload: bytes) -> Iterator[Record]:
    """Yields the valid records and skips the rest. A newer hook may send kinds that this agent does not know."""
    if len(payload) > MAX_NOTE_BYTES:
        return
    for line in payload.split(b"\n", MAX_RECORDS_PER_NOTE)[:MAX_RECORDS_PER_NOTE]:
        try:
            record = _adapter().validate_json(line)
        except ValidationError:
            continue
        if _is_plausible(record):
            yield record


@cache
def _adapter() -> TypeAdapter[Record]:
    return TypeAdapter(Annotated[Record, Field(discriminator="type")])


def _is_plausible(record: Record) -> bool:
    if isinstance(record, ProbeRun | ProbeState) and not is_name(record.probe):
        return False
    if isinstance(record, ProbeRun | BadNumber) and abs(record.step) >= _MAX_COUNT:
        return False
    if isinstance(record, ProbeRun):
        return (
            0 <= record.seconds < _MAX_SECONDS
            and 0 <= (record.tolerated_failure_rate or 0) <= 1
            and (record.failure is None or record.failure.result is not Result.PASSED)
            and len(record.requests) <= 64
        )
    return True
