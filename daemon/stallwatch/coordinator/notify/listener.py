"""The interface for a kind of notification, and the list of those that are turned on.

To add a kind, subclass `Listener` in a new file here, and add it to the `Notifier` in `service/coordinator.py`.
"""

import logging
from collections.abc import Callable

from stallwatch.incidents.record import ActionRecord, IncidentRecord, WarningRecord
from stallwatch.model.fitness import Fitness

log = logging.getLogger(__name__)


class Listener:
    """Is told about incidents and warnings. Its methods run on the event loop, so they must not block."""

    def on_incident(self, record: IncidentRecord) -> None:
        """There is a verdict, and its dumps are not saved yet. If `record.revisions` is set, it replaces another."""

    def on_adopted(self, record: IncidentRecord) -> None:
        """The job of an incident that an earlier coordinator had opened is still there."""

    def on_saved(self, record: IncidentRecord, folder: str, problem: str) -> None:
        """The evidence is in `folder`. `problem` says why it is incomplete, if it is."""

    def on_action(self, record: IncidentRecord, action: ActionRecord) -> None:
        """An action is about to start, or its outcome has changed."""

    def on_resolved(self, record: IncidentRecord) -> None:
        """The job is moving again."""

    def on_node(self, node: str, fitness: Fitness, was_unfit: bool) -> None:
        """A node has said for the first time whether it is fit, or its faults have changed."""

    def on_warning(self, warning: WarningRecord) -> None:
        """Something may be wrong, but it is not an incident."""


class Notifier:
    """Calls every listener. An error in one does not affect the others."""

    def __init__(self) -> None:
        self.listeners: list[Listener] = []

    def notify(self, call: Callable[[Listener], None]) -> None:
        for listener in self.listeners:
            try:
                call(listener)
            except Exception:
                log.exception("could not notify through %s", type(listener).__name__)
