"""Gloo's entries. Up to torch 2.14 they stay `scheduled` for ever, and only `retired` says that one has finished."""

from stallwatch.recorder.dialects.rows import GroupRows, Rows, forget_shared_positions


def interpret(group: GroupRows, rows: Rows) -> None:
    last = group.rows[-1]
    group.mixed = rows.entries.value(last, "op_id", 0) > rows.position[last] or bool(group.transfers)
    forget_shared_positions(group, rows)
    # Only newer torch records transfers. The hook's count is used instead: it works on all versions and has tags.
    rows.dropped |= group.transfers
