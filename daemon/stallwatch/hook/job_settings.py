"""Reads the settings that a job gives itself in its environment.

A job that has set something we cannot read may have meant to protect itself, so it is never ended.
"""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stallwatch.model.spelling import parse_duration, parse_switch
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import OnIncident, ReplicaChecks

_PREFIX = "STALLWATCH_"
_LIKENESS = 0.8  # of a name to a known one, from which it counts as misspelt


class JobSettings(NamedTuple):
    """Zero and the empty string mean that the job has set nothing."""

    stall_after: float = 0.0
    on_incident: str = ""
    worker_server: bool | None = None  # None leaves it to the hook
    check_replicas: ReplicaChecks = ReplicaChecks.ON
    complaints: tuple[str, ...] = ()  # for the job's log
    hard_limit: float = 0.0
    allow_waits_in: tuple[str, ...] = ()  # patterns for the names of functions


def _duration(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError("expected more than zero")
    return seconds


def _on_incident(text: str) -> str:
    if (word := text.lower()) not in tuple(OnIncident):
        raise ValueError(f"expected one of {', '.join(OnIncident)}")
    return word


def _function_names(text: str) -> tuple[str, ...]:
    """People also write `Trainer.evaluate` or `evaluate()`. Before Python 3.11, a frame knows only the last name."""
    names = tuple(word.removesuffix("()").rpartition(".")[2] for word in re.findall(r"""[^\s,;"']+""", text))
    if not all(re.fullmatch(r"[\w*?]+", name) for name in names):
        raise ValueError("expected names of functions, such as evaluate,save_*")
    return names


def _worker_server(text: str) -> bool | None:
    return None if text.lower() == "auto" else parse_switch(text)


def _check_replicas(text: str) -> ReplicaChecks:
    if text.lower() == ReplicaChecks.GPU:
        return ReplicaChecks.GPU
    try:
        return ReplicaChecks.ON if parse_switch(text) else ReplicaChecks.OFF
    except ValueError:
        raise ValueError("expected on, off or gpu") from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    "stall_after": _duration,
    "hard_limit": _duration,
    "allow_waits_in": _function_names,
    "on_incident": _on_incident,
    "worker_server": _worker_server,
    "check_replicas": _check_replicas,
}
_DECIDE_ON_ABORT = ("stall_after", "on_incident", "hard_limit", "allow_waits_in")


def read(environment: Mapping[str, str] = os.environ) -> JobSettings:
    values: dict[str, Any] = {}
    complaints, forbids_abort = [], False
    for variable, text in sorted(environment.items()):
        if not (variable.upper().startswith(_PREFIX) and text.strip()):
            continue
        typed = variable[len(_PREFIX) :].lower()
        for name in difflib.get_close_matches(typed, _PARSERS, 1, _LIKENESS):
            try:
                if name != typed:
                    raise ValueError(f"did you mean {_PREFIX}{name.upper()}?")
                values[name] = _PARSERS[name](text.strip())
            except ValueError as error:
                complaint = f"{printable(f'{variable}={text}', 100)} is ignored ({error})."
                if name in _DECIDE_ON_ABORT:
                    complaint += " To be safe, this job is never aborted."
                    forbids_abort = True
                complaints.append(complaint)
    if forbids_abort:
        values["on_incident"] = OnIncident.REPORT.value
    return JobSettings(**values, complaints=tuple(complaints))
