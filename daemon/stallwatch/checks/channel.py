"""Carries records from the checks to the agent, and the agent's requests back."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict

from stallwatch.hook import mailbox
from stallwatch.model.checks import MAX_RECORDS_PER_NOTE, TOPIC, Record, Request, is_name

REPEAT_S = 5.0
_BACKLOG = 8


def hook_is_on() -> bool:
    return os.environ.get("STALLWATCH") == "1"


def checked_name(name: str) -> str:
    if not is_name(name):
        raise ValueError(f"a check's name must be 1 to 64 printable characters, not {name!r}")
    return name


def send(record: Record) -> bool:
    """Queue a record for the next heartbeat. False if it is too large."""
    line = json.dumps(asdict(record), ensure_ascii=False).encode(errors="replace") + b"\n"
    return _join_last_note(line) or mailbox.post(TOPIC, line)


def _join_last_note(line: bytes) -> bool:
    """With a note each, the runs of a probe on every step of a fast job would overflow the mailbox."""
    if len(mailbox.outbox) < _BACKLOG:
        return False
    try:
        last = mailbox.outbox.pop()  # atomic: the hook's thread either has this note already, or cannot get it
    except IndexError:
        return False
    has_room = last.topic == TOPIC and last.payload.count(b"\n") < MAX_RECORDS_PER_NOTE
    if has_room and mailbox.post(TOPIC, last.payload + line):
        return True
    mailbox.outbox.append(last)
    return False


def listen(listener: Callable[[Request], None]) -> None:
    """The listener runs on the hook's thread."""

    def on_note(payload: bytes) -> None:
        fields = json.loads(payload)
        listener(Request(str(fields.get("probe", "")), int(fields.get("id", 0))))

    mailbox.subscribe(TOPIC, on_note)


class Throttle:
    """Lets through the first of each kind of problem, then one every few seconds."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def allows(self, kind: str) -> bool:
        now = time.monotonic()
        if now < self._quiet_until.get(kind, now):
            return False
        self._quiet_until[kind] = now + REPEAT_S
        return True
