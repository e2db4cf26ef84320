"""The protocol's version, and what an older peer may be told.

Images and agents are upgraded apart. A peer skips fields that it does not know, but version 1 refuses a whole message
over one unknown word. So a newer word is replaced by an older one, or the part that holds it is left out.
"""

import dataclasses
import typing
from functools import cache
from typing import Any, NamedTuple, TypeVar

from stallwatch.model.cluster import Answer
from stallwatch.model.collectives import shared_numbers
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.vocabulary import Awaits, Phase, Presence, WaitKind, WarningKind, Word

FIRST = 1  # its messages carry no version
PROTOCOL = 2
# Trailing metadata with which a coordinator answers a stream that names no node. Version 1 sends none.
RELEASE_KEY, PROTOCOL_KEY = "stallwatch-release", "stallwatch-protocol"

T = TypeVar("T")


class NewWord(NamedTuple):
    """A word that was added after the first version."""

    word: Word
    since: int
    replacement: Word | None = None  # None leaves out the wait or warning that holds it


NEW_WORDS = (
    NewWord(Awaits.UNKNOWN, 2, Awaits.NOBODY),
    NewWord(Phase.UNKNOWN, 2, Phase.RUNNING),
    NewWord(Presence.UNKNOWN, 2, Presence.UNWATCHED),
    NewWord(WaitKind.UNKNOWN, 2),
    NewWord(WaitKind.DESTROY, 2),
    NewWord(WarningKind.UNKNOWN, 2),
    NewWord(WarningKind.SLOW, 2),
    NewWord(WarningKind.DIVERGED, 2),
    NewWord(WarningKind.BUSY, 2),
)
# Words of different kinds are equal when their text is, so the kind is part of the key.
_BY_WORD = {(type(each.word), each.word): each for each in NEW_WORDS}


def for_peer(message: T, protocol: int) -> T:
    """The message in words that a peer of that version knows."""
    return message if protocol >= PROTOCOL else typing.cast(T, _translate(message, max(protocol, FIRST)))


def from_peer(answer: Answer, protocol: int) -> Answer:
    """Version 1 took the numbers that gloo and nccl2 share in one group for positions, so those are not compared."""
    if protocol > FIRST:
        return answer
    return dataclasses.replace(answer, evidence=tuple(map(_without_shared_numbers, answer.evidence)))


def _without_shared_numbers(rank: RankEvidence) -> RankEvidence:
    shared = shared_numbers(state.group for state in rank.groups)
    indexes = {index for index, state in enumerate(rank.groups) if state.group.name in shared}
    if not indexes:
        return rank
    entries = tuple(
        entry._replace(position=0) if entry.group in indexes and not entry.call.is_transfer else entry
        for entry in rank.entries
    )
    return dataclasses.replace(rank, entries=entries)


def _translate(value: Any, protocol: int) -> Any:
    """The value in older words, or None if it has to be left out."""
    if isinstance(value, Word):
        new = _BY_WORD.get((type(value), value))
        return new.replacement if new and new.since > protocol else value
    if isinstance(value, tuple):
        return tuple(item for each in value if (item := _translate(each, protocol)) is not None)
    changes = {}
    kind: Any = type(value)
    for name in _fields_with_words(kind):
        if (old := getattr(value, name)) and (translated := _translate(old, protocol)) is not old:
            if translated is None and isinstance(old, Word):
                return None
            changes[name] = translated
    return dataclasses.replace(value, **changes) if changes else value


@cache
def _fields_with_words(kind: Any) -> tuple[str, ...]:
    hints = typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}
    return tuple(name for name, hint in hints.items() if _holds_words(hint))


def _holds_words(hint: Any) -> bool:
    if arguments := typing.get_args(hint):
        return any(map(_holds_words, arguments))
    return isinstance(hint, type) and (issubclass(hint, Word) or bool(_fields_with_words(typing.cast(Any, hint))))
