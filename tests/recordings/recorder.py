"""Records what the ranks of a live job send to their agent. As a program, it is stallwatch with the recorder on.

A recording is a JSON list of [seconds, rank, kind, message], in which a message is protobuf, in hex. It ends where the
job is aborted. Paths and the host's name are replaced, so that it says nothing of the machine.
"""

import dataclasses
import json
import lzma
import os
import pickle
import re
import socket
import sys
import time
from pathlib import Path

from stallwatch.agent.abort import RankEnder
from stallwatch.agent.core import Agent
from stallwatch.agent.ranks.state import Rank
from stallwatch.cli import main
from stallwatch.model.heartbeat import FromHook, RawDump
from stallwatch.recorder.decode import decode
from stallwatch.service.run import command
from stallwatch.wire import codec
from tests.scenarios.harness import STALLWATCH

ROOT = Path(__file__).parents[2]
_REPLACEMENTS = (
    (re.compile(r"/[^\s\"'()]*(?=/lib/python3\.\d+/)"), "/usr"),
    (re.compile(re.escape(str(ROOT / "tests/scenarios/jobs"))), "/srv"),
    (re.compile(re.escape(str(ROOT))), "/opt/stallwatch"),
    (re.compile(rf"\b{re.escape(socket.gethostname())}\b"), "node"),
)


def program(backend, scenario):
    """The command that starts stallwatch. It records if RECORD_TO names a folder."""
    if "RECORD_TO" not in os.environ or not scenario.is_recorded:
        return STALLWATCH
    target = Path(os.environ["RECORD_TO"], str(backend), f"{scenario}.json.xz").resolve()
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path.append({str(ROOT)!r}); import {__name__} as r; r.run()",
        target,
    ]


def scrubbed(value):
    if isinstance(value, RawDump):
        return RawDump(value.backend, pickle.dumps(scrubbed(decode(value.data)), 2))
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: scrubbed(getattr(value, name)) for name in fields})
    if type(value) is str:
        for pattern, replacement in _REPLACEMENTS:
            value = pattern.sub(replacement, value)
        return value
    if isinstance(value, dict):
        return {key: scrubbed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(scrubbed, value))
    return value


def _before(owner, name, listener):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (listener(*arguments), original(*arguments))[1])


def run():
    target, events, started = Path(sys.argv.pop(1)), [], time.monotonic()

    def note(rank, kind, value):
        events.append((round(time.monotonic() - started, 3), rank.identity.rank, kind, value))

    def save(status):
        rows = [
            (
                at,
                rank,
                kind,
                codec.encode(scrubbed(codec.decode(FromHook, value))).hex() if kind == "message" else value,
            )
            for at, rank, kind, value in events[: [*events, None].index(None)]
        ]
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(lzma.compress(json.dumps(rows).encode()))

    _before(Agent, "on_message", lambda agent, rank, message: note(rank, "message", codec.encode(message)))
    _before(Rank, "on_exit", lambda rank, end, ended_at: note(rank, "exit", [end.code, end.signal]))
    _before(RankEnder, "abort", lambda ender, ranks, order: events.append(None))
    _before(command, "end_with", save)  # it ends the process at once
    main()
