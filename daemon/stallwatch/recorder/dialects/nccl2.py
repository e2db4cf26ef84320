"""nccl2's entries. Each send and receive has a number of its own, and nothing marks where a batch ends."""

from stallwatch.recorder.dialects.rows import (
    DONE,
    ENTRY,
    OPEN,
    POSITION,
    STATE,
    DumpFacts,
    LaneRows,
    Raw,
    finish_overtaken,
    forget_shared_positions,
)

_FRAMES_TO_BATCH = 4  # batch_isend_irecv is this near the top, where it is on the stack at all


def interpret(lane: LaneRows, facts: DumpFacts) -> None:
    forget_shared_positions(lane, facts)
    for row in lane.rows:
        row[STATE] = DONE if row[ENTRY].get("retired") else OPEN
    finish_overtaken(lane, facts)
    batch, number = None, 0
    for row in lane.rows:
        if not facts.is_transfer(row):
            batch = None
            continue
        previous, batch = batch, _batch_of(row[ENTRY]) if row[STATE] == OPEN else None
        if batch is None or batch != previous:
            number = int(row[ENTRY].get("p2p_seq_id") or 0)
        row[POSITION] = number


def _batch_of(entry: Raw) -> object:
    """The same for neighbours that may run at the same time, and None for a transfer that runs alone.

    Without frames, any neighbours may. That can hide a deadlock until frames are read, but never invents one.
    """
    frames = entry.get("frames") or ()
    for depth, frame in enumerate(frames[:_FRAMES_TO_BATCH]):
        if frame["name"] == "batch_isend_irecv":
            return frames[depth + 1 :]
    return None if frames else ()
