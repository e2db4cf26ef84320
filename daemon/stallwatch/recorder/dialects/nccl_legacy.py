"""Legacy NCCL's entries. Their state comes from CUDA events, and a batch is closed by an entry of its own."""

from stallwatch.model.collectives import COALESCED
from stallwatch.recorder.dialects.rows import DONE, OPEN, STARTED, GroupRows, Rows, finish_overtaken

_SEPARATE_COUNTERS_SINCE = (2, 9)  # before it, batches of send and recv could raise the collective counter


def interpret(group: GroupRows, rows: Rows) -> None:
    status = rows.status.get(group.id, (-1, -1))
    entries, position, state = rows.entries, rows.position, rows.state
    if group.transfers:
        numbers, old_numbers = entries.column("p2p_seq_id"), entries.column("seq_id")
        for row in group.transfers:
            position[row] = int(numbers[row] or old_numbers[row] or 0)
    _read_states(group, rows, status)
    has_batches = _merge_parts(group, rows)
    if rows.only_active and status[0] == status[1] != -1:
        # The members of finished batches are all that such a dump still holds.
        for row in group.transfers - {rows.newest}:
            state[row] = DONE
    finish_overtaken(group, rows)
    if (has_batches and rows.version < _SEPARATE_COUNTERS_SINCE) or (group.transfers and rows.version < (2, 0)):
        for row in group.collectives:
            position[row] = 0


def _read_states(group: GroupRows, rows: Rows, status: tuple[int, int]) -> None:
    entries, state, newest = rows.entries, rows.state, rows.newest
    recorded = entries.column("state")
    for row in group.rows:
        state[row] = DONE if recorded[row] == "completed" else STARTED if recorded[row] == "started" else OPEN
    # An entry exists before its event is recorded, and an unused event reads as completed. So the newest one counts
    # only once it is retired or enqueued. It is never retired while destroy_process_group blocks the watchdog.
    if group.rows[-1] == newest and state[newest] == DONE and not entries.value(newest, "retired", True):
        number = entries.value(newest, "p2p_seq_id") if entries.value(newest, "is_p2p") else rows.position[newest]
        state[newest] = DONE if status[0] == number != status[1] else OPEN


def _merge_parts(group: GroupRows, rows: Rows) -> bool:
    """Closes each batch, and keeps one row of each coalesced collective. Returns whether there was a batch."""
    entries, position, state, call, stack = rows.entries, rows.position, rows.state, rows.call, rows.stack
    if all(each[0] != COALESCED for each in rows.calls) and len({position[x] for x in group.rows}) == len(group.rows):
        return False
    transfers: list[int] = []  # since the last collective or batch
    previous: int | None = None
    has_batches = False
    for row in group.rows:
        if row in group.transfers:
            transfers.append(row)
        elif rows.calls[call[row]][0] == COALESCED and (
            entries.value(row, "is_p2p") or (transfers and state[transfers[-1]] != DONE)
        ):
            has_batches = True
            _close_batch(transfers, row, rows)
            transfers.clear()
            rows.dropped.add(row)
        else:
            transfers.clear()
            if previous is not None and position[previous] == position[row]:
                rows.dropped.add(previous)  # the parts of a coalesced collective are one position
                stack[row] = stack[row] or stack[previous]
            previous = row
    return has_batches


def _close_batch(transfers: list[int], closer: int, rows: Rows) -> None:
    """Gives a batch's transfers the state of the entry that closes it. Torch never updates their own state."""
    for row in transfers:
        if rows.position[row] == rows.position[transfers[-1]]:
            rows.state[row] = DONE if rows.state[row] == DONE else rows.state[closer]
        elif rows.only_active:
            rows.state[row] = DONE  # of an earlier batch, whose closing entry has retired
