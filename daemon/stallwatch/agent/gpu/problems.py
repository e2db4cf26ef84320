"""What is wrong with a part: conditions, which stand until they clear, and events, which pass."""

from dataclasses import dataclass
from typing import NamedTuple


class Symptom(NamedTuple):
    what: str  # completes 'the GPU ...' or 'the node ...'
    action: str
    stops_work: bool = False  # otherwise it only slows work, or bodes ill
    lasting: bool = False  # it also concerns processes that start later
    is_nvlink: bool = False  # a failed NVLink, which the GPU at its other end may have caused


@dataclass(frozen=True, slots=True)
class Trouble:
    name: str
    symptom: Symptom
    at: float  # when a condition began, or an event last happened


class Troubles:
    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self.conditions: dict[str, Trouble] = {}
        self._events: dict[str, Trouble] = {}

    def set_condition(self, name: str, symptom: Symptom | None, now: float) -> None:
        if symptom is None:
            self.conditions.pop(name, None)
        else:
            known = self.conditions.get(name)
            self.conditions[name] = Trouble(name, symptom, known.at if known else now)

    def add_event(self, name: str, symptom: Symptom, now: float) -> None:
        self._events[name] = Trouble(name, symptom, now)

    def drop_events(self) -> None:
        self._events.clear()

    def current(self, now: float) -> list[Trouble]:
        """Events first, since an Xid says more than the state that it leaves."""
        self._events = {name: event for name, event in self._events.items() if now - event.at <= self._window_s}
        return [*self._events.values(), *self.conditions.values()]
