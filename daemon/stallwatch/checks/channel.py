"""Sends the checks' records to the agent through the hook, and receives the agent's requests."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict

from stallwatch.hook import mailbox
from stallwatch.model.checks import MAX_RECORDS_PER_NOTE, TOPIC, Record, Request, is_name
from stallwatch.model.spelling import is_on
from stallwatch.wire.endpoints import ENABLE_VARIABLE

REPEAT_S = 5.0
_BACKLOG = 8


def hook_is_on() -> bool:
    return is_on(os.environ.get(ENABLE_VARIABLE))


def checked_name(name: str) -> str:
    if not is_name(name):
        raise ValueError(f"a check's name must be 1 to 64 printable characters, not {name!r}")
    return name


def send(record: Record) -> bool:
    """Queue a record for the next heartbeat. False if it is too large."""
    line = json.dumps(asdict(record), ensure_ascii=False).encode(errors="replace") + b"\n"
    return _append_to_last_message(line) or mailbox.post(TOPIC, line)


def _append_to_last_message(line: bytes) -> bool:
    """Appends the record to the last queued message, if many are queued. Returns whether it did.

    With one message per record, a probe on every step of a fast job would overflow the mailbox.
    """
    if len(mailbox.outbox) < _BACKLOG:
        return False
    try:
        last = mailbox.outbox.pop()  # atomic: the hook's thread either has this message already, or cannot get it
    except IndexError:
        return False
    has_room = last.topic == TOPIC and last.payload.count(b"\n") < MAX_RECORDS_PER_NOTE
    if has_room and mailbox.post(TOPIC, last.payload + line):
        return True
    mailbox.outbox.append(last)
    return False


def listen(listener: Callable[[Request], None]) -> None:
    """Calls `listener`, on the hook's thread, with each request from the agent."""

    def on_message(payload: bytes) -> None:
        fields = json.loads(payload)
        listener(Request(str(fields.get("probe", "")), int(fields.get("id", 0))))

    mailbox.subscribe(TOPIC, on_message)


class Throttle:
    """Limits reports of each kind of problem to one every few seconds. The first is always allowed."""

    def __init__(self) -> None:
        self._quiet_until: dict[str, float] = {}

    def allows(self, kind: str) -> bool:
        now = time.monotonic()
        if now < self._quiet_until.get(kind, now):
            return False
        self._quiet_until[kind] = now + REPEAT_S
        return True
