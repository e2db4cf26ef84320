"""The problems of a GPU or a node.

There are two kinds. A condition, such as a link that is down, lasts until its cause is gone. An event, such as an Xid,
happens once and counts for a fixed time.
"""

from dataclasses import dataclass
from typing import NamedTuple

from stallwatch.model.fitness import Service


class Symptom(NamedTuple):
    """The description of a problem: what is wrong, what to do, and how serious it is."""

    what: str  # completes 'the GPU ...' or 'the node ...'
    action: str  # what the operator should do
    stops_work: bool = False  # it can stop a job; otherwise it only slows the job or is an early sign of failure
    lasting: bool = False  # it also affects processes that start later
    is_nvlink: bool = False  # a failed NVLink, which the GPU at its other end may have caused
    service: Service | None = None  # the node is unfit until it has had this


@dataclass(frozen=True, slots=True)
class Problem:
    """A symptom that was seen at a certain time. A later problem with the same name replaces it."""

    name: str
    symptom: Symptom
    at: float  # when a condition began, or an event last happened


class Problems:
    """The current conditions and the recent events of one GPU or node."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self.conditions: dict[str, Problem] = {}
        self._events: dict[str, Problem] = {}

    def set_condition(self, name: str, symptom: Symptom | None, now: float) -> None:
        """Sets a condition, or clears it if `symptom` is None. One that is already set keeps its start time."""
        if symptom is None:
            self.conditions.pop(name, None)
        else:
            known = self.conditions.get(name)
            self.conditions[name] = Problem(name, symptom, known.at if known else now)

    def add_event(self, name: str, symptom: Symptom, now: float) -> None:
        self._events[name] = Problem(name, symptom, now)

    def drop_events(self) -> None:
        self._events.clear()

    def current(self, now: float) -> list[Problem]:
        """Returns recent events and then conditions.

        Events come first because an Xid explains more than the condition that it causes.
        """
        self._events = {name: event for name, event in self._events.items() if now - event.at <= self._window_s}
        return [*self._events.values(), *self.conditions.values()]
