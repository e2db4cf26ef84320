import pytest
import torch  # noqa: F401 - before STALLWATCH is set, so that the real hook stays out of this process

from stallwatch.agent.health.records import read_records
from stallwatch.hook import mailbox, readback


@pytest.fixture
def sent(monkeypatch):
    """Turns the checks on. Calling it takes the records that they have sent since the last call."""

    def take(kind=object):
        records = [record for note in mailbox.outbox for record in read_records(note.payload)]
        mailbox.outbox.clear()
        return [record for record in records if isinstance(record, kind)]

    monkeypatch.setenv("STALLWATCH", "1")
    mailbox.outbox.clear()
    yield take
    mailbox.outbox.clear()
    readback._pending.clear()
