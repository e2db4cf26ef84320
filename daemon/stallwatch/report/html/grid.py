"""The report's grid for a group: a row for each rank and a column for each collective near the fault."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from string import ascii_uppercase
from typing import NamedTuple

from stallwatch.model.collectives import COALESCED, UNKNOWN, Entry, Group, Signature
from stallwatch.model.evidence import Evidence
from stallwatch.model.frames import user_frame
from stallwatch.model.verdict import Verdict
from stallwatch.report.html.activity import NOT_KNOWN, PRESUMED_LATE, Activity, Record, group_activity, presumed_late
from stallwatch.report.html.folding import Ranks, Some, first, fold
from stallwatch.report.html.words import call_name, clip, names

MAX_GROUPS, MAX_ROWS, MAX_ROWS_IN_PAGE, MAX_KEYS = 48, 24, 300, 26
COLUMNS, COLUMNS_BEFORE, NARROW_COLUMNS = 16, 6, 3
COLOURS = 8


class Cell(NamedTuple):
    """One rank's state in one collective, and its call if that is recorded."""

    state: str
    signature: Signature | None = None


class Row(NamedTuple):
    """One rank's cells. Ranks with equal rows are shown as one."""

    cells: tuple[Cell, ...]
    remark: str = ""


class Key(NamedTuple):
    """One line of a grid's legend: the call that a letter stands for."""

    letter: str
    colour: int
    operation: str
    size: str
    places: str


class Grid(NamedTuple):
    """Everything that the template needs to draw one group."""

    group: Group
    # The number of the collective that the verdict names. 0 if it names only the group, and None if it does not.
    at_fault: int | None
    unfinished: bool
    positions: range
    rows: Some[tuple[Ranks, Row]]
    keys: dict[Signature, Key]
    usual: dict[int, Signature | None]  # the most common call at each position where ranks disagree; None for a tie
    transfers: Some[tuple[Ranks, str]]
    near: range  # the few positions that a narrow screen has room for

    @property
    def legend(self) -> Some[Key]:
        return first(list(self.keys.values()), MAX_KEYS)

    @property
    def states(self) -> set[str]:
        return {cell.state for _, row in self.rows.shown for cell in row.cells}

    def differs(self, position: int, cell: Cell) -> bool:
        """Whether a cell's call differs from the usual call at its position."""
        return cell.signature is not None and self.usual.get(position, cell.signature) != cell.signature


def grids(evidence: Evidence, verdict: Verdict | None, culprits: Collection[int]) -> Some[Grid]:
    activities = group_activity(evidence, culprits, verdict.group if verdict else None)
    shown: list[Grid] = []
    rows = 0
    for activity in activities[:MAX_GROUPS]:
        shown.append(_grid(activity, evidence, verdict, culprits))
        rows += len(shown[-1].rows.shown) + len(shown[-1].transfers.shown)
        if rows >= MAX_ROWS_IN_PAGE:
            break
    return Some(shown, len(activities) - len(shown))


def _grid(activity: Activity, evidence: Evidence, verdict: Verdict | None, culprits: Collection[int]) -> Grid:
    group = activity.group
    records = activity.comparable()
    at_fault = verdict.position if verdict and verdict.group == group else None
    positions = _window(records.values(), at_fault or 0)
    seen = {rank: _entries_at(record, positions) for rank, record in records.items()}
    calls = {id(entry.call): entry.call for entries in seen.values() for entry in entries.values()}
    signatures = {identity: call.signature(group.on_host) for identity, call in calls.items()}  # ranks share calls
    rows = {rank: _row(record, seen[rank], signatures, positions) for rank, record in records.items()}
    unknown = (Cell(NOT_KNOWN),) * len(positions)
    absent, outside = Row(unknown, "no evidence"), Row(unknown, "has no record of this group")
    rows.update(
        dict.fromkeys(
            activity.records.keys() - rows, Row(unknown, "has called init_process_group a different number of times")
        )
    )
    rows.update({rank: outside if rank in evidence.ranks else absent for rank in group.members if rank not in rows})
    for rank in presumed_late(verdict, group, at_fault or 0):
        if row := rows.get(rank):
            cells = zip(positions, row.cells, strict=True)
            late = (Cell(PRESUMED_LATE) if (at, x.state) == (at_fault, NOT_KNOWN) else x for at, x in cells)
            rows[rank] = row._replace(cells=tuple(late))
    folded = fold(rows.items() if positions else (), culprits, MAX_ROWS)
    trusted = () if verdict is None or verdict.undecided else culprits
    transfers = ((rank, _transfers(record.transfers)) for rank, record in records.items() if record.transfers)
    return Grid(
        group,
        at_fault,
        activity.unfinished,
        positions,
        folded,
        _keys(folded.shown, seen, positions, at_fault),
        dict(_disagreements(rows, positions, trusted)),
        fold(transfers, culprits, MAX_ROWS),
        _near(records.values(), at_fault or 0, positions),
    )


def _window(records: Collection[Record], at_fault: int) -> range:
    """The positions to show: around the verdict's, or else the first unfinished one, or else the latest."""
    end = max([at_fault, *(max(record.last, record.state.connecting) for record in records)])
    focus = at_fault or min((record.outstanding for record in records if record.outstanding), default=end)
    start = max(1, min(focus - COLUMNS_BEFORE, end - COLUMNS + 1))
    # One column shows that earlier entries were not kept; more would only push the rest aside.
    recorded = min((record.collectives[0].position for record in records if record.collectives), default=focus)
    start = max(start, min(recorded, focus) - 1)
    return range(start, min(end + 1, start + COLUMNS))


def _near(records: Collection[Record], at_fault: int, positions: range) -> range:
    unfinished = (record.outstanding for record in records if record.outstanding)
    stop = min(positions.stop, (at_fault or min(unfinished, default=positions.stop)) + 2)
    return range(stop - NARROW_COLUMNS, stop)


def _entries_at(record: Record, positions: range) -> dict[int, Entry]:
    """The entry at each position. Coalesced operations share one: the first stands for all, and is done if all are."""
    found: dict[int, Entry] = {}
    start, stop = positions.start, positions.stop
    for entry in record.collectives:
        if start <= entry.position < stop:
            earlier = found.setdefault(entry.position, entry)
            if earlier.done and not entry.done:
                found[entry.position] = earlier._replace(done=False)
    return found


def _row(record: Record, entries: dict[int, Entry], signatures: dict[int, Signature], positions: range) -> Row:
    cells = []
    for position in positions:
        if entry := entries.get(position):
            cells.append(Cell(record.state_of(entry), signatures[id(entry.call)]))
        else:
            cells.append(Cell(record.state_without_entry(position)))
    remarks = []
    if record.last >= positions.stop:
        remarks.append(f"has called up to #{record.last:,}")
    elif 0 <= record.last < positions.start - 1 and record.current:
        remarks.append(f"last called #{record.last:,}" if record.last else "has called none")
    if record.outstanding and record.outstanding not in positions:
        remarks.append(f"unfinished since #{record.outstanding:,}")
    if record.current and record.last == UNKNOWN and not record.transfers and not record.state.connecting:
        remarks.append("nothing unfinished in this group")
    if not record.current:
        remarks.append("its record may be out of date")
    return Row(tuple(cells), "; ".join(remarks))


def _disagreements(
    rows: dict[int, Row], positions: range, culprits: Collection[int]
) -> Iterator[tuple[int, Signature | None]]:
    """Each position at which calls differ, with the usual call there.

    Culprits are not counted, so that innocent ranks are not marked where the majority is wrong.
    """
    alike = Counter((row.cells, rank in culprits) for rank, row in rows.items())
    for column, position in enumerate(positions):
        votes: Counter[Signature] = Counter()
        for (cells, blamed), ranks in alike.items():
            if (signature := cells[column].signature) is not None:
                votes[signature] += 0 if blamed else ranks
        if len(votes) > 1 and Signature(COALESCED) not in votes:  # which may stand for any operation
            (leader, most), (_, next_most) = votes.most_common(2)
            yield position, leader if most > next_most else None


def _keys(
    rows: Sequence[tuple[Ranks, Row]], seen: dict[int, dict[int, Entry]], positions: range, at_fault: int | None
) -> dict[Signature, Key]:
    """A letter for each distinct call. The verdict's column gets the first, whose colours differ the most."""
    examples: dict[Signature, list[Entry]] = {}
    for column, position in sorted(enumerate(positions), key=lambda item: item[1] != at_fault):
        for ranks, row in sorted(rows, key=lambda item: item[0].blamed):
            if (signature := row.cells[column].signature) is not None:
                examples.setdefault(signature, []).append(seen[ranks.numbers[0]][position])
    keys = {}
    for index, (signature, entries) in enumerate(examples.items()):
        lap, letter = divmod(index, len(ascii_uppercase))
        places = names(str(frame) for entry in entries if (frame := user_frame(entry.frames)))
        name = f"{ascii_uppercase[letter]}{lap or ''}"
        keys[signature] = Key(name, index % COLOURS, clip(signature.operation, 40), _size(signature), places)
    return keys


def _size(signature: Signature) -> str:
    dtype = clip(signature.dtype, 20)
    if signature.elements == UNKNOWN:
        return dtype
    # The verdict quotes one rank's input, which is smaller.
    side = " gathered" if signature.operation == "all_gather" else ""
    return f"{signature.elements:,} \N{MULTIPLICATION SIGN} {dtype}{side}"


def _transfers(entries: Sequence[Entry]) -> str:
    counts = Counter(call_name(entry.call) for entry in entries)
    return names(name if times == 1 else f"{name} ({times:,} times)" for name, times in counts.items())
