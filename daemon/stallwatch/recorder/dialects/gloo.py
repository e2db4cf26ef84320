"""Gloo's entries. Up to torch 2.14 they stay `scheduled` for ever, and only `retired` says that one has finished."""

from stallwatch.recorder.dialects.rows import (
    DONE,
    ENTRY,
    OPEN,
    POSITION,
    STATE,
    DumpFacts,
    LaneRows,
    forget_shared_positions,
)


def interpret(lane: LaneRows, facts: DumpFacts) -> None:
    last = lane.rows[-1]
    lane.mixed = last[ENTRY].get("op_id", 0) > last[POSITION]
    forget_shared_positions(lane, facts)
    for row in lane.rows:
        row[STATE] = DONE if row[ENTRY].get("retired") else OPEN
        if facts.is_transfer(row):
            # Only later torches record these. The hook's count of them serves on every version, and knows their tags.
            row[ENTRY], lane.mixed = None, True
