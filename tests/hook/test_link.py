import asyncio
import contextlib
import os
from collections import deque
from types import SimpleNamespace

from grpclib.const import Cardinality, Handler
from grpclib.server import Server

from stallwatch.hook import mailbox
from stallwatch.hook.link import Link
from stallwatch.model.heartbeat import ExtensionMessage, FromHook, Heartbeat, Hello, Inspection, InspectRank, ToHook
from stallwatch.wire import codec
from stallwatch.wire.endpoints import ATTACH, SOCKET_VARIABLE
from stallwatch.wire.raw import RawCodec
from tests.scenarios.harness import socket_path
from tests.support.coordinator import in_loop, until


@contextlib.asynccontextmanager
async def questioned(monkeypatch, inspect):
    """A link whose agent asks again after each answer. Yields what the agent has received."""
    received = []

    async def attach(stream):
        async for data in stream:
            received.append(message := codec.decode(FromHook, data))
            if message.hello or message.inspection:
                await stream.send_message(codec.encode(ToHook(inspect=InspectRank(id=len(received)))))

    service = SimpleNamespace(__mapping__=lambda: {ATTACH: Handler(attach, Cardinality.STREAM_STREAM, bytes, bytes)})
    agent = Server([service], codec=RawCodec())
    observer = SimpleNamespace(
        heartbeat=lambda timing: Heartbeat(),
        inspect=lambda request, timing: inspect(request),
        look=lambda now: False,
        news=tuple,
        has_stuck_work=False,
        measurements=SimpleNamespace(take_checks=tuple),
    )
    link = Link(observer, Hello(os.getpid(), 0, 2, "job", "here", "1"))
    with socket_path() as path:
        monkeypatch.setenv(SOCKET_VARIABLE, str(path))
        monkeypatch.setattr(mailbox, "outbox", deque())
        await agent.start(path=str(path))
        link.start()
        try:
            yield received
        finally:
            await asyncio.to_thread(link.stop)
            agent.close()


@in_loop
async def test_a_request_and_its_notes_survive_a_change_of_torchs_tables(monkeypatch):
    tries = []

    def inspect(request):
        tries.append(request)
        if len(tries) == 1:
            mailbox.post("checks", b"result")
            raise RuntimeError("dictionary changed size during iteration")
        return Inspection(request.id, Heartbeat())

    async with questioned(monkeypatch, inspect) as received:
        answer = await until(lambda: next((message for message in received if message.inspection), None))
    assert (answer.inspection.id, answer.notes) == (1, (ExtensionMessage("checks", b"result"),))


@in_loop
async def test_questions_do_not_put_off_the_heartbeats_that_show_a_rank_at_work(monkeypatch):
    async with questioned(monkeypatch, lambda request: Inspection(request.id, Heartbeat())) as received:
        await until(lambda: sum(message.heartbeat is not None for message in received) >= 4)
    assert sum(message.inspection is not None for message in received) >= 2
