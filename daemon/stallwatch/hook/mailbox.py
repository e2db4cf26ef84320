"""A bounded mailbox between code on the training thread and the hook's thread."""

import contextlib
from collections import deque
from collections.abc import Callable

from stallwatch.model.heartbeat import ExtensionMessage

MAX_QUEUED = 64
MAX_PAYLOAD_BYTES = 256 * 1024

outbox: deque[ExtensionMessage] = deque(maxlen=MAX_QUEUED)
_handlers: dict[str, Callable[[bytes], None]] = {}


def post(topic: str, payload: bytes) -> bool:
    """Queues a message for the next heartbeat or the exit report. Never blocks; a full queue drops its oldest."""
    if len(payload) > MAX_PAYLOAD_BYTES:
        return False
    outbox.append(ExtensionMessage(topic, payload))
    return True


def take() -> tuple[ExtensionMessage, ...]:
    taken = []
    with contextlib.suppress(IndexError):  # the training thread may take one back to add to it
        for _ in range(len(outbox)):
            taken.append(outbox.popleft())
    return tuple(taken)


def subscribe(topic: str, handler: Callable[[bytes], None]) -> None:
    """The handler runs on the hook's thread."""
    _handlers[topic] = handler


def deliver(note: ExtensionMessage) -> None:
    if handler := _handlers.get(note.topic):
        handler(note.payload)
