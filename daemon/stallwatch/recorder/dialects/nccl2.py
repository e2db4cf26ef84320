"""nccl2's entries. Each send and receive has a number of its own, and nothing marks where a batch ends."""

from collections.abc import Sequence

from stallwatch.recorder.columns import Raw
from stallwatch.recorder.dialects.rows import OPEN, GroupRows, Rows, finish_overtaken, forget_shared_positions

_FRAMES_TO_BATCH = 4  # if batch_isend_irecv is on the stack, it is among this many innermost frames


def interpret(group: GroupRows, rows: Rows) -> None:
    forget_shared_positions(group, rows)
    finish_overtaken(group, rows)
    if not group.transfers:
        return
    numbers = rows.entries.column("p2p_seq_id")
    batch, number = None, 0
    for row in group.rows:
        if row not in group.transfers:
            batch = None
            continue
        previous, batch = batch, _batch_of(rows.entries.value(row, "frames") or ()) if rows.state[row] == OPEN else None
        if batch is None or batch != previous:
            number = int(numbers[row] or 0)
        rows.position[row] = number


def _batch_of(frames: Sequence[Raw]) -> object:
    """A key that is equal for neighbouring transfers that may run together. None for a transfer that runs alone.

    Without frames, all neighbours are assumed to run together. That can hide a deadlock until frames are read, but
    never shows one that does not exist.
    """
    for depth, frame in enumerate(frames[:_FRAMES_TO_BATCH]):
        if frame["name"] == "batch_isend_irecv":
            return frames[depth + 1 :]
    return None if frames else ()
