"""Keeps each reply small. Long lists are split into pages, and a value that is still too long is cut and marked."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from stallwatch.model.incident import Document
from stallwatch.model.text import printable

MAX_REPLY_BYTES = 24_000
# Limits to try in turn until a value fits: (characters in a string, items in a nested list).
_CUTS = ((1000, 64), (300, 64), (120, 32), (40, 8), (16, 2))
_HEAD_BYTES = 8000
_PAGING_BYTES = 500


def paged(head: Document, lists: Mapping[str, Sequence[Any]], offset: int, limit: int) -> str:
    """One page as JSON: the values in `head`, and up to `limit` items of each list, starting at `offset`.

    A page holds at least one item if any is left, so a client that follows `next_offset` always reaches the end.
    """
    reply = _fitted(head, _HEAD_BYTES)
    room = MAX_REPLY_BYTES - _PAGING_BYTES - _size(reply)
    item_bytes = room // max(1, sum(map(bool, lists.values())))
    reply.update({name: [] for name in lists})
    longest, position = max(map(len, lists.values())), offset
    while position < min(longest, offset + limit):
        row = {name: _fitted(items[position], item_bytes) for name, items in lists.items() if position < len(items)}
        room -= sum(_size(item) + 1 for item in row.values())
        if room < 0 and position > offset:
            break
        for name, item in row.items():
            reply[name].append(item)
        position += 1
    reply["totals"] = {name: len(items) for name, items in lists.items()}
    reply["next_offset"] = position if position < longest else None
    return _encoded(reply)


def _encoded(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _size(value: Any) -> int:
    return len(_encoded(value).encode())


def _fitted(value: Any, room: int) -> Any:
    for characters, items in _CUTS:
        if _size(cut := _cut(value, characters, items)) <= room:
            return cut
    return {"left_out": "too large"}


def _cut(value: Any, characters: int, items: int) -> Any:
    """Shortens strings and lists. Also escapes invisible characters, which a job could use to hide text."""
    if isinstance(value, str):
        return printable(value, characters)
    if isinstance(value, dict):
        return {printable(key, 60): _cut(item, characters, items) for key, item in value.items()}
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - items:,} more"] if len(value) > items else []
        return [*(_cut(item, characters, items) for item in islice(value, items)), *more]
    return value
