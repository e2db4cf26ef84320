"""Lays out the diagram of who waits for whom: culprits on the left, and each rank right of those it waits for."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause
from stallwatch.report.html.folding import Ranks, fold

MAX_NODES, MAX_ARROWS = 24, 72
NODE_WIDTH, NODE_HEIGHT, COLUMN_WIDTH, ROW_HEIGHT, MARGIN = 150, 44, 214, 60, 24


class Node(NamedTuple):
    """A box in the diagram: ranks that wait in the same way."""

    y: int
    x: int
    ranks: Ranks


class Diagram(NamedTuple):
    """The boxes and arrows, with their coordinates. `partial` says that some were left out."""

    nodes: list[Node]
    arrows: list[str]  # SVG paths
    width: int
    height: int
    partial: bool
    node_width: int = NODE_WIDTH
    node_height: int = NODE_HEIGHT


def wait_diagram(verdict: Verdict) -> Diagram | None:
    """The diagram, or None if it would have no arrow.

    Only each rank's shortest paths to the cause are drawn. With every wait, a real job's diagram would be unreadable.
    """
    waits, culprits = verdict.waits, frozenset(verdict.culprit_ranks)
    waiting, awaited = _waits_by_rank(wait.ranks for wait in waits), _waits_by_rank(wait.peers for wait in waits)
    # In a deadlock the culprits' own waits close the cycle, so they are drawn too.
    closing = {index for rank in culprits for index in waiting[rank]} if verdict.cause is Cause.DEADLOCK else set()
    roots = [rank for rank in awaited if rank in culprits] or [rank for rank in awaited if not waiting[rank]]
    next_column: dict[int, Hashable] = {
        rank: (frozenset(awaited[rank]), frozenset(waiting[rank] & closing)) for rank in roots
    }
    reached = set(next_column)
    nodes: list[Node] = []
    arrows: list[str] = []
    parents: dict[int, list[Node]] = {}
    left_out = column = 0
    while next_column and len(nodes) < MAX_NODES:
        rows = fold(next_column.items(), culprits, min(MAX_NODES // 2, MAX_NODES - len(nodes)))
        left_out += rows.hidden
        boxes = sorted((ranks for ranks, _ in rows.shown), key=lambda ranks: parents.get(ranks.numbers[0], []))
        placed = [Node(MARGIN + row * ROW_HEIGHT, 2 + column * COLUMN_WIDTH, one) for row, one in enumerate(boxes)]
        arrows += [_arrow(node, parent) for node in placed for parent in parents.get(node.ranks.numbers[0], [])]
        nodes += placed
        parents = {}
        for node in placed:
            for rank in {rank for index in _union(awaited, node) for rank in waits[index].ranks} - reached:
                parents.setdefault(rank, []).append(node)
        reached.update(parents)
        next_column = {
            rank: (tuple(node.y for node in parents[rank]), frozenset(awaited[rank] & closing)) for rank in parents
        }
        column += 1
    for start in (node for node in nodes if node.ranks.blamed):
        own = _union(waiting, start) & closing
        arrows += [_arrow(start, end) for end in nodes if end is not start and own & _union(awaited, end)]
    if not arrows:
        return None
    partial = bool(left_out or next_column) or len(arrows) > MAX_ARROWS
    height = max(node.y for node in nodes) + ROW_HEIGHT
    return Diagram(nodes, arrows[:MAX_ARROWS], column * COLUMN_WIDTH, height, partial)


def _waits_by_rank(sides: Iterable[Sequence[int]]) -> defaultdict[int, set[int]]:
    found = defaultdict(set)
    for index, ranks in enumerate(sides):
        for rank in ranks:
            found[rank].add(index)
    return found


def _union(waits: Mapping[int, set[int]], node: Node) -> set[int]:
    return {index for rank in node.ranks.numbers for index in waits[rank]}


def _arrow(start: Node, end: Node) -> str:
    from_y, to_y = start.y + NODE_HEIGHT // 2, end.y + NODE_HEIGHT // 2
    if end.x < start.x:
        to_x = end.x + NODE_WIDTH
        return f"M{start.x} {from_y}C{start.x - 32} {from_y} {to_x + 40} {to_y} {to_x} {to_y}"
    if end.x - start.x == COLUMN_WIDTH:  # back along a cycle, clear of any arrow the other way
        from_x, from_y, to_y = start.x + NODE_WIDTH, from_y + 12, to_y + 12
        return f"M{from_x} {from_y}C{from_x + 32} {from_y} {end.x - 40} {to_y} {end.x} {to_y}"
    if end.x > start.x:  # further back, through the gap above the boxes
        from_x, to_x = start.x + NODE_WIDTH // 2, end.x + NODE_WIDTH // 2
        return f"M{from_x} {start.y}v-12H{end.x - 20}V{end.y - 12}H{to_x}v12"
    if abs(end.y - start.y) == ROW_HEIGHT:
        down = end.y > start.y
        x = start.x + NODE_WIDTH // 2 + (-14 if down else 14)
        return f"M{x} {start.y + NODE_HEIGHT * down}V{end.y + NODE_HEIGHT * (not down)}"
    x, bulge = start.x + NODE_WIDTH, min(60, 30 + abs(to_y - from_y) // 8)
    return f"M{x} {from_y - 12}C{x + bulge} {from_y - 12} {x + bulge} {to_y + 12} {x} {to_y + 12}"
