"""nccl2's entries. Each send and receive has a number of its own, and nothing marks where a batch ends."""

from stallwatch.recorder.dialects.rows import (
    DONE,
    ENTRY,
    OPEN,
    POSITION,
    STATE,
    DumpFacts,
    GroupRows,
    Raw,
    finish_overtaken,
    forget_shared_positions,
)

_FRAMES_TO_BATCH = 4  # if batch_isend_irecv is on the stack, it is among this many innermost frames


def interpret(group: GroupRows, facts: DumpFacts) -> None:
    forget_shared_positions(group, facts)
    for row in group.rows:
        row[STATE] = DONE if row[ENTRY].get("retired") else OPEN
    finish_overtaken(group, facts)
    batch, number = None, 0
    for row in group.rows:
        if not facts.is_transfer(row):
            batch = None
            continue
        previous, batch = batch, _batch_of(row[ENTRY]) if row[STATE] == OPEN else None
        if batch is None or batch != previous:
            number = int(row[ENTRY].get("p2p_seq_id") or 0)
        row[POSITION] = number


def _batch_of(entry: Raw) -> object:
    """A key that is equal for neighbouring transfers that may run together. None for a transfer that runs alone.

    Without frames, all neighbours are assumed to run together. That can hide a deadlock until frames are read, but
    never shows one that does not exist.
    """
    frames = entry.get("frames") or ()
    for depth, frame in enumerate(frames[:_FRAMES_TO_BATCH]):
        if frame["name"] == "batch_isend_irecv":
            return frames[depth + 1 :]
    return None if frames else ()
