"""Plays a recording to the agent's own objects, on a clock that the recording drives."""

import asyncio
import json
import lzma
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from stallwatch.agent.inspection.inspector import Inspector
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.cluster import CollectEvidence, RankIdentity
from stallwatch.model.evidence import Evidence, Exit
from stallwatch.model.heartbeat import FromHook
from stallwatch.wire import codec

FOLDER = Path(__file__).parent
_ONE_LOOK_S = 0.2  # answers that come this close together belong to one look at the job
_PROCESS = SimpleNamespace(
    is_alive=lambda: False,
    is_stopped=lambda: False,
    backend_cpu_s=lambda: 0.0,
    unnamed_wakeups=lambda: None,
)


def events_of(backend, scenario):
    """(seconds, rank, a message or an exit), in order."""
    rows = json.loads(lzma.decompress((FOLDER / backend / f"{scenario}.json.xz").read_bytes()))
    return [
        (at, rank, codec.decode(FromHook, bytes.fromhex(value)) if kind == "message" else Exit(*value))
        for at, rank, kind, value in rows
    ]


class Replay:
    """A job whose ranks answer each question as they answered the last recorded one."""

    def __init__(self, world_size):
        self.now = 0.0
        self.ranks = [
            Rank(_PROCESS, RankIdentity("id", "job", number, world_size), lambda: self.now)
            for number in range(world_size)
        ]
        self.sources = {}
        self._inspector = Inspector("node", lambda: self.now)

    def close(self):
        asyncio.run(self._inspector.close())

    def play(self, at, number, event):
        self.now, rank = at, self.ranks[number]
        if isinstance(event, Exit):
            rank.on_exit(event, at)
        elif event.heartbeat:
            rank.on_heartbeat(event.heartbeat)
        elif inspection := event.inspection:
            rank.on_inspection(inspection)
            self.sources.update((source.file, source.content) for source in inspection.sources)
            # The rank keeps the dumps that came with it, so an answer brings none of its own.
            answer = replace(inspection, dumps=(), gaps=())
            rank.send = lambda message: rank.on_inspection(replace(answer, id=message.inspect.id))
            rank.send = rank.send if inspection.id else None

    def is_at_a_look(self):
        """Whether every rank has just answered, and has sent nothing since."""
        return all(
            rank.inspection
            and rank.inspection.heartbeat is rank.heartbeat
            and self.now - rank.inspected_at < _ONE_LOOK_S
            for rank in self.ranks
        )

    def evidence(self, settled):
        async def look():
            request = CollectEvidence((), max_entries=2000, detail=True)
            return [(await self._inspector.evidence(rank, request))[0] for rank in self.ranks]

        ranks = {each.rank: each for each in asyncio.run(look())}
        return Evidence(len(ranks), ranks, live=True, settled=settled, sources=self.sources)
