"""Passes users' queries on to the coordinator, so that commands such as `status` work on every node."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from stallwatch.model.queries import Query, QueryReply, Subject
from stallwatch.wire.remote import MAX_OPEN_QUERIES

# Each is a little less than a command waits for its answer.
READ_S, DUMP_S = 18.0, 85.0
MAX_OPEN_FOR_ONE_USER = MAX_OPEN_QUERIES // 2


@dataclass
class _OpenQuery:
    """A query whose reply has not fully arrived."""

    uid: int | None
    reply: asyncio.Future[QueryReply]
    pieces: list[bytes] = field(default_factory=list)


class Relay:
    """The queries that await a reply from the coordinator at `address`. `send` must not wait."""

    def __init__(self, address: str, send: Callable[[Query], object]) -> None:
        self._address, self._send = address, send
        self._open: dict[int, _OpenQuery] = {}
        self._ids = itertools.count(1)

    async def ask(self, query: Query) -> QueryReply:
        by_user = Counter(each.uid for each in self._open.values())
        if len(self._open) >= MAX_OPEN_QUERIES or by_user[query.caller.uid] >= MAX_OPEN_FOR_ONE_USER:
            return QueryReply.refusal(HTTPStatus.TOO_MANY_REQUESTS, "too many requests are waiting; try again later")
        number, loop = next(self._ids), asyncio.get_running_loop()
        waiting = self._open[number] = _OpenQuery(query.caller.uid, loop.create_future())
        deadline_s = DUMP_S if query.subject in (Subject.DUMP, Subject.PROFILE) else READ_S
        timer = loop.call_later(deadline_s, self._give_up, waiting, f"it did not answer in {deadline_s:.0f} s")
        try:
            self._send(replace(query, id=number))
            return await waiting.reply
        finally:
            timer.cancel()
            del self._open[number]

    def on_reply(self, piece: QueryReply) -> None:
        if (waiting := self._open.get(piece.id)) and not waiting.reply.done():
            waiting.pieces.append(piece.body)
            if piece.status:
                waiting.reply.set_result(QueryReply(piece.status, b"".join(waiting.pieces)))

    def on_disconnect(self, why: str) -> None:
        for waiting in self._open.values():
            self._give_up(waiting, why)

    def unreachable(self, why: str) -> QueryReply:
        message = f"this agent cannot reach its coordinator at {self._address}: {why}"
        return QueryReply.refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)

    def _give_up(self, waiting: _OpenQuery, why: str) -> None:
        if not waiting.reply.done():
            waiting.reply.set_result(self.unreachable(why))
