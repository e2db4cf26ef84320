"""Finds ranks that call the same collectives as the others, but in another order.

Such calls match in operation, size and dtype, so nothing hangs, and one value is mixed with another. Only the lines
that they come from tell them apart. Different lines alone are no fault, since one collective is often called from both
arms of an `if`. The ranks must use the same lines, swapped, again and again.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from stallwatch.model.collectives import Entry, Group
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.frames import Frame, Stack, is_user_file
from stallwatch.model.text import source_lines

MAX_DEPTH = 4  # of the user's frames. The innermost ones may be a helper that all calls share.
MAX_SPAN = 32  # positions over which one swap may stretch
MIN_REPEATS = 3
MAX_ORDERS = 8  # with more different orders than this, the ranks take turns on purpose
_MIXING = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all"})
# The root of these often calls them from a line of its own, so only a majority can show a rank to be wrong.
_ROOTED = frozenset({"broadcast", "reduce", "gather", "scatter"})

_Label = tuple[tuple[str, str], ...]  # the function and the text of each frame


class Swap(NamedTuple):
    """At one position, `ranks` call from one line what `others` call from another."""

    ranks: tuple[int, ...]
    others: tuple[int, ...]
    has_majority: bool  # so `ranks` are the odd ones
    entry: Entry
    own: Frame
    theirs: Frame
    repeats: int


class _Code:
    """The job's source files."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources
        self._lines = {file: source_lines(text) for file, text in sources.items()}
        self._trees: dict[str, ast.AST | None] = {}
        self._labels: dict[Stack, _Label] = {}

    def label(self, stack: Stack) -> _Label:
        """Lines go by their text, as each arm of an `if` may have its own copy of the calls."""
        if stack not in self._labels:
            self._labels[stack] = tuple((frame.function, self._text(frame)) for frame in _own(stack)[:MAX_DEPTH])
        return self._labels[stack]

    def may_be_alternatives(self, one: Stack, other: Stack) -> bool:
        """Whether a branch chooses between the two calls. Without the source, that cannot be ruled out."""
        for a, b in product(_own(one), _own(other)):
            if (a.file, a.function) == (b.file, b.function):
                if (tree := self._tree(a.file)) is None or _arms(tree, a.line) != _arms(tree, b.line):
                    return True
                if any(isinstance(x, ast.IfExp) and x.lineno <= a.line == b.line <= _end(x) for x in ast.walk(tree)):
                    return True
        return False

    def _text(self, frame: Frame) -> str:
        lines = self._lines.get(frame.file, ())
        return lines[frame.line - 1].partition("#")[0].strip() if 0 < frame.line <= len(lines) else str(frame)

    def _tree(self, file: str) -> ast.AST | None:
        if file not in self._trees:
            try:
                self._trees[file] = ast.parse(self._sources[file])
            except (KeyError, SyntaxError, ValueError, RecursionError, MemoryError):
                self._trees[file] = None
        return self._trees[file]


def find_swaps(ranks: Mapping[int, RankEvidence], sources: Mapping[str, str]) -> list[Swap]:
    """The swaps in the first group that has any."""
    code = _Code(sources)
    by_group: dict[Group, dict[int, dict[int, Entry]]] = defaultdict(lambda: defaultdict(dict))
    for rank, evidence in sorted(ranks.items()):
        for entry in evidence.entries:
            if entry.position > 0 and not entry.call.is_transfer and 0 <= entry.group < len(evidence.groups):
                by_group[evidence.groups[entry.group].group][rank][entry.position] = entry
    for members in by_group.values():
        common = sorted(set.intersection(*map(set, members.values())))
        calls = {rank: [entries[position] for position in common] for rank, entries in members.items()}
        for depth in range(1, MAX_DEPTH + 1):
            if swaps := list(_swaps_at_depth(calls, code, depth)):
                return swaps
    return []


def _swaps_at_depth(calls: Mapping[int, Sequence[Entry]], code: _Code, depth: int) -> Iterator[Swap]:
    by_order: dict[tuple[_Label, ...], list[int]] = defaultdict(list)
    for rank, entries in calls.items():
        by_order[tuple(code.label(entry.frames)[:depth] for entry in entries)].append(rank)
    (usual, others), *rest = sorted(by_order.items(), key=lambda item: -len(item[1]))
    has_majority = 2 * len(others) > len(calls)
    operations = _MIXING | _ROOTED if has_majority else _MIXING
    for order, ranks in rest if len(rest) < MAX_ORDERS else ():
        own, theirs = calls[ranks[0]], calls[others[0]]
        found: dict[object, list[list[int]]] = defaultdict(list)
        for indexes in _rearranged(order, usual):
            found[tuple((order[index], usual[index]) for index in indexes)].append(indexes)
        for repeats in found.values():
            indexes = repeats[0]
            first = indexes[0]
            later = next(index for index in indexes if order[index] == usual[first])
            if (
                len(repeats) >= MIN_REPEATS
                and all(order[x] and usual[x] and own[x].call.operation in operations for x in indexes)
                and all(own[x].call.signature(False) == theirs[x].call.signature(False) for x in indexes)
                and not code.may_be_alternatives(own[first].frames, own[later].frames)
            ):
                lines = (_own(each[first].frames)[:depth][-1] for each in (own, theirs))
                yield Swap(
                    tuple(ranks), tuple(others), has_majority, own[first], next(lines), next(lines), len(repeats)
                )
                break


def _rearranged(own: Sequence[_Label], usual: Sequence[_Label]) -> Iterator[list[int]]:
    """Each shortest run of differing places in which both have the same labels."""
    differing = [index for index in range(len(own)) if own[index] != usual[index]]
    start = 0
    while start < len(differing):
        balance: Counter[_Label] = Counter()
        stop = start + 1
        for end in range(start, min(len(differing), start + MAX_SPAN)):
            if differing[end] - differing[start] > MAX_SPAN:
                break
            balance[own[differing[end]]] += 1
            balance[usual[differing[end]]] -= 1
            if not any(balance.values()):
                stop = end + 1
                yield differing[start:stop]
                break
        start = stop


def _own(stack: Stack) -> list[Frame]:
    return [frame for frame in stack if is_user_file(frame.file)]


def _arms(tree: ast.AST, line: int) -> set[tuple[int, int]]:
    """The arms that the line is in, of every `if`, `match` and `except`."""
    arms = set()
    for node in ast.walk(tree):
        blocks = [node.body] if isinstance(node, ast.If | ast.match_case | ast.ExceptHandler) else []
        blocks += [node.orelse] if isinstance(node, ast.If) and node.orelse else []
        arms |= {(x[0].lineno, _end(x[-1])) for x in blocks if x[0].lineno <= line <= _end(x[-1])}
    return arms


def _end(node: ast.stmt | ast.expr) -> int:
    return node.end_lineno or node.lineno
