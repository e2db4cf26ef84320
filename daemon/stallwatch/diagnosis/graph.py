"""Finds the sink components of a graph: sets of nodes that all reach each other, and reach no other node."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def sink_components(starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> list[list[Node]]:
    """The sink components that can be reached from `starts`.

    This is Tarjan's algorithm. It uses no recursion, because a chain of waits can be as long as the job is large.
    """
    order: dict[Node, int] = {}
    low: dict[Node, int] = {}
    closed: set[Node] = set()
    pending: list[Node] = []
    found = []
    for start in starts:
        if start in order:
            continue
        order[start] = low[start] = len(order)
        pending.append(start)
        path = [(start, iter(successors(start)))]
        while path:
            node, rest = path[-1]
            for successor in rest:
                if successor not in order:
                    order[successor] = low[successor] = len(order)
                    pending.append(successor)
                    path.append((successor, iter(successors(successor))))
                    break
                if successor not in closed:
                    low[node] = min(low[node], order[successor])
            else:
                path.pop()
                if path:
                    low[path[-1][0]] = min(low[path[-1][0]], low[node])
                if low[node] == order[node]:
                    part = [pending.pop()]
                    while part[-1] != node:
                        part.append(pending.pop())
                    if not any(successor in closed for member in part for successor in successors(member)):
                        found.append(part)
                    closed.update(part)
    return found
