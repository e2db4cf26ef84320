"""Gloo's entries. Up to torch 2.14 they stay `scheduled` for ever, and only `retired` says that one has finished."""

from stallwatch.recorder.dialects.rows import (
    DONE,
    ENTRY,
    OPEN,
    POSITION,
    STATE,
    DumpFacts,
    GroupRows,
    forget_shared_positions,
)


def interpret(group: GroupRows, facts: DumpFacts) -> None:
    last = group.rows[-1]
    group.mixed = last[ENTRY].get("op_id", 0) > last[POSITION]
    forget_shared_positions(group, facts)
    for row in group.rows:
        row[STATE] = DONE if row[ENTRY].get("retired") else OPEN
        if facts.is_transfer(row):
            # Only newer torch records these. The hook's count is used instead: it works on all versions and has tags.
            row[ENTRY], group.mixed = None, True
