"""What the coordinator knows about the fitness of nodes. Only a node's own agent says that it is unfit."""

from dataclasses import replace

from stallwatch.coordinator.notify.listener import Notifier
from stallwatch.model.fitness import MAX_FAULTS, Fitness

MAX_NODES = 1 << 16


class NodeFitness:
    """Each node's latest answer. A node that is unfit stays so while its agent is away."""

    def __init__(self, notifier: Notifier) -> None:
        self.by_node: dict[str, Fitness] = {}
        self._notifier = notifier

    def update(self, node: str, fitness: Fitness) -> None:
        before, fitness = self.by_node.get(node), replace(fitness, faults=fitness.faults[:MAX_FAULTS])
        if fitness.is_fit is None or (before is None and len(self.by_node) >= MAX_NODES):
            return
        self.by_node[node] = fitness
        if before is None or fitness.faults != before.faults:
            self._notifier.notify(lambda x: x.on_node(node, fitness, was_unfit=bool(before and before.faults)))

    def unfit(self) -> set[str]:
        return {node for node, fitness in self.by_node.items() if fitness.faults}
