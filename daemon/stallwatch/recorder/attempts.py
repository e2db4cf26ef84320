"""Tells the dumps of one attempt of a job from those of another. Mixed, they would show faults that never happened.

A restarted job writes to the same file names, and a rank that hangs may write nothing. Its old file then stays.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stallwatch.model.text import duration
from stallwatch.recorder.saved import SavedDump, Span

_CLOCK_ERROR_S = 2.0
_DUMP_DELAY_S = 60.0


@dataclass(frozen=True)
class Choice:
    """The dumps of the attempt to diagnose, and why each of the others is left out."""

    dumps: list[SavedDump]
    left_out: dict[SavedDump, str]
    may_be_overwritten: bool  # a later attempt has written dumps, so a missing file says nothing


def choose_attempt(dumps: Sequence[SavedDump]) -> Choice:
    """The newest attempt, unless it has less than half the files of another. Dumps without times are all kept."""
    attempts = _by_time(dumps)
    if not attempts:
        return Choice(list(dumps), {}, False)
    most = max(len(members) for _, members in attempts)
    span, chosen = next(attempt for attempt in attempts if 2 * len(attempt[1]) >= most)
    left_out = {
        dump: f"it is from another attempt, or its node's clock is wrong: its entries are "
        f"{duration(abs(span.last_s - other.last_s))} {'older' if other.last_s < span.last_s else 'newer'} than those "
        "of the dumps that were used"
        for other, members in attempts
        if members is not chosen
        for dump in members
    }
    by_size: dict[int, list[SavedDump]] = defaultdict(list)
    for dump in chosen:
        by_size[dump.world_size].append(dump)
    size = max(by_size, key=lambda size: (size > 0, len(by_size[size])))
    for dump in dumps:
        if size and dump.world_size not in (0, size):
            left_out.setdefault(dump, f"it is from a job of {dump.world_size:,} ranks, and the others of {size:,}")
    return Choice([dump for dump in dumps if dump not in left_out], left_out, chosen is not attempts[0][1])


def _by_time(dumps: Sequence[SavedDump]) -> list[tuple[Span, list[SavedDump]]]:
    """The attempts, newest first, each with all that its dumps cover."""
    attempts: list[tuple[Span, list[SavedDump]]] = []
    for own, dump in sorted(((x.span, x) for x in dumps if x.span), key=lambda pair: -pair[0].last_s):
        if not attempts or _is_earlier(own, attempts[-1][0]):
            attempts.append((Span(own.first_s, own.last_s, own.timeout_s), []))
        span, members = attempts[-1]
        members.append(dump)
        span.first_s, span.timeout_s = min(span.first_s, own.first_s), max(span.timeout_s, own.timeout_s)
        for group, position in own.first_position.items():
            span.first_position[group] = min(position, span.first_position.get(group, position))
        span.last_finished.update(own.last_finished)
    return attempts


def _is_earlier(old: Span, new: Span) -> bool:
    """Whether `old` ended before `new` began, in a way that one run cannot explain.

    In one run, no rank waits for longer than the timeout, and ranks that finish collectives together overlap in time.
    """
    gap_s = new.first_s - old.last_s
    if gap_s > max(old.timeout_s, new.timeout_s) + _DUMP_DELAY_S:
        return True
    return gap_s > _CLOCK_ERROR_S and any(
        group in new.last_finished or new.first_position.get(group, finished) < finished
        for group, finished in old.last_finished.items()
        if finished > old.first_position[group]
    )
