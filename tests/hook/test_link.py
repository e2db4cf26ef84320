import asyncio
import contextlib
import os
import threading
from collections import deque
from types import SimpleNamespace

from grpclib.const import Cardinality, Handler
from grpclib.server import Server

from stallwatch.hook import link as link_module
from stallwatch.hook import mailbox
from stallwatch.hook.link import Link
from stallwatch.model.heartbeat import ExtensionMessage, FromHook, Heartbeat, Hello, Inspection, InspectRank, ToHook
from stallwatch.wire import codec
from stallwatch.wire.endpoints import ATTACH, SOCKET_VARIABLE
from stallwatch.wire.raw import RawCodec
from tests.scenarios.harness import socket_path
from tests.support.coordinator import in_loop, until


@contextlib.asynccontextmanager
async def listening_agent(monkeypatch, reply):
    """An agent that sends `reply(received)` after each message, unless it is None. Yields what it has received."""
    received = []

    async def attach(stream):
        async for data in stream:
            received.append(codec.decode(FromHook, data))
            if message := reply(received):
                await stream.send_message(codec.encode(message))

    service = SimpleNamespace(__mapping__=lambda: {ATTACH: Handler(attach, Cardinality.STREAM_STREAM, bytes, bytes)})
    agent = Server([service], codec=RawCodec())
    with socket_path() as path:
        monkeypatch.setenv(SOCKET_VARIABLE, str(path))
        monkeypatch.setattr(mailbox, "outbox", deque())
        await agent.start(path=str(path))
        try:
            yield received
        finally:
            agent.close()


@contextlib.asynccontextmanager
async def started_link(inspect=lambda request: Inspection(request.id, Heartbeat())):
    observer = SimpleNamespace(
        heartbeat=lambda timing: Heartbeat(),
        inspect=lambda request, timing: inspect(request),
        look=lambda now: False,
        news=tuple,
        has_stuck_work=False,
        seconds_until_readable=float,
        measurements=SimpleNamespace(take_checks=tuple),
    )
    link = Link(observer, Hello(os.getpid(), 0, 2, "job", "here", "1"))
    link.start()
    try:
        yield link
    finally:
        await asyncio.to_thread(link.stop)


def ask_again(received):
    return ToHook(inspect=InspectRank(id=len(received))) if received[-1].hello or received[-1].inspection else None


def connect_only_once_the_rank_exits(monkeypatch):
    """Holds the link's thread back, as a busy node does. An exit report may then wait for as long as it takes."""
    is_exiting, find_socket = threading.Event(), link_module.find_socket
    call = Link._call_from_other_thread
    monkeypatch.setattr(Link, "_call_from_other_thread", lambda *arguments: (call(*arguments), is_exiting.set()))
    monkeypatch.setattr(link_module, "find_socket", lambda: is_exiting.wait() and find_socket())
    monkeypatch.setattr(link_module, "EXIT_REPORT_S", 3600)


@in_loop
async def test_a_request_and_its_notes_survive_a_change_of_torchs_tables(monkeypatch):
    tries = []

    def inspect(request):
        tries.append(request)
        if len(tries) == 1:
            mailbox.post("checks", b"result")
            raise RuntimeError("dictionary changed size during iteration")
        return Inspection(request.id, Heartbeat())

    async with listening_agent(monkeypatch, ask_again) as received, started_link(inspect):
        answer = await until(lambda: next((message for message in received if message.inspection), None))
    assert (answer.inspection.id, answer.notes) == (1, (ExtensionMessage("checks", b"result"),))


@in_loop
async def test_questions_do_not_put_off_the_heartbeats_that_show_a_rank_at_work(monkeypatch):
    async with listening_agent(monkeypatch, ask_again) as received, started_link():
        await until(lambda: sum(message.heartbeat is not None for message in received) >= 4)
    assert sum(message.inspection is not None for message in received) >= 2


@in_loop
async def test_a_rank_that_crashes_before_it_has_connected_still_sends_its_exit_report(monkeypatch):
    def acknowledge(received):
        return ToHook(heard_last_words=True) if received[-1].inspection else None

    connect_only_once_the_rank_exits(monkeypatch)
    async with listening_agent(monkeypatch, acknowledge) as received, started_link() as link:
        await asyncio.to_thread(link.send_exit_report, InspectRank(entries=True))
        assert [message.inspection.is_exit_report for message in received if message.inspection] == [True]


@in_loop
async def test_entries_that_are_asked_for_after_the_exit_report_have_frames_as_it_did(monkeypatch):
    def ask_cheaply(received):
        is_report = received[-1].inspection and received[-1].inspection.is_exit_report
        return ToHook(inspect=InspectRank(id=1, entries=True), heard_last_words=True) if is_report else None

    def inspect(request):
        return Inspection(request.id, Heartbeat(), has_frames=request.frames)

    async with listening_agent(monkeypatch, ask_cheaply) as received, started_link(inspect) as link:
        await asyncio.to_thread(link.send_exit_report, InspectRank(entries=True, frames=True))
        answer = await until(lambda: next((x.inspection for x in received if x.inspection and x.inspection.id), None))
    assert answer.has_frames


@in_loop
async def test_with_no_agent_an_exit_waits_only_for_the_first_try_to_connect(monkeypatch, tmp_path):
    monkeypatch.setenv(SOCKET_VARIABLE, str(tmp_path / "none"))
    monkeypatch.setattr(link_module, "RETRY_S", 3600)
    connect_only_once_the_rank_exits(monkeypatch)
    async with started_link() as link:
        for _ in range(2):
            exiting = threading.Thread(target=link.send_exit_report, args=[InspectRank()], daemon=True)
            exiting.start()
            await until(lambda exiting=exiting: not exiting.is_alive())
