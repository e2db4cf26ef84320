"""Legacy NCCL's entries. Their state comes from CUDA events, and a batch is closed by an entry of its own."""

from stallwatch.model.collectives import COALESCED
from stallwatch.recorder.dialects.rows import (
    DONE,
    ENTRY,
    OPEN,
    POSITION,
    STACK,
    STARTED,
    STATE,
    DumpFacts,
    GroupRows,
    Row,
    finish_overtaken,
)

_SEPARATE_COUNTERS_SINCE = (2, 9)  # before it, batches of send and recv could raise the collective counter


def interpret(group: GroupRows, facts: DumpFacts) -> None:
    status = facts.status.get(group.id, (-1, -1))
    transfers: list[Row] = []  # since the last collective or batch
    previous: Row | None = None
    has_transfers = has_batches = False
    for row in group.rows:
        entry = row[ENTRY]
        if facts.is_transfer(row):
            row[POSITION] = int(entry.get("p2p_seq_id") or entry.get("seq_id") or 0)
        row[STATE] = _state(row, facts, status)
        if facts.is_transfer(row):
            has_transfers = True
            transfers.append(row)
        elif facts.operation(row) == COALESCED and (entry.get("is_p2p") or _ends_in_a_batch(transfers)):
            has_batches = True
            _close_batch(transfers, row, facts)
            transfers, row[ENTRY] = [], None
        else:
            transfers = []
            if previous is not None and previous[POSITION] == row[POSITION]:
                previous[ENTRY] = None  # the parts of a coalesced collective are one position
                row[STACK] = row[STACK] or previous[STACK]
            previous = row
    if facts.only_active and status[0] == status[1] != -1:
        # The members of finished batches are all that such a dump still holds.
        for row in group.rows:
            if facts.is_transfer(row) and row[ENTRY] is not facts.newest:
                row[STATE] = DONE
    finish_overtaken(group, facts)
    if (has_batches and facts.version < _SEPARATE_COUNTERS_SINCE) or (has_transfers and facts.version < (2, 0)):
        for row in group.rows:
            if not facts.is_transfer(row):
                row[POSITION] = 0


def _state(row: Row, facts: DumpFacts, status: tuple[int, int]) -> int:
    entry = row[ENTRY]
    if entry.get("state") != "completed":
        return STARTED if entry.get("state") == "started" else OPEN
    # An entry exists before its event is recorded, and an unused event reads as completed. So the newest one counts
    # only once it is retired or enqueued. It is never retired while destroy_process_group blocks the watchdog.
    is_enqueued = status[0] == (entry.get("p2p_seq_id") if entry.get("is_p2p") else row[POSITION]) != status[1]
    return DONE if entry.get("retired", True) or entry is not facts.newest or is_enqueued else OPEN


def _ends_in_a_batch(transfers: list[Row]) -> bool:
    return bool(transfers) and transfers[-1][STATE] != DONE


def _close_batch(transfers: list[Row], closer: Row, facts: DumpFacts) -> None:
    """Gives a batch's transfers the state of the entry that closes it. Torch never updates their own state."""
    for row in transfers:
        if row[POSITION] == transfers[-1][POSITION]:
            row[STATE] = DONE if row[STATE] == DONE else closer[STATE]
        elif facts.only_active:
            row[STATE] = DONE  # of an earlier batch, whose closing entry has retired
