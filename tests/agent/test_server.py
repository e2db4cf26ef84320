"""The node's socket, which every job can open."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from grpclib.client import Channel
from grpclib.const import Cardinality, Status
from grpclib.exceptions import GRPCError

from stallwatch.agent.core import Agent
from stallwatch.agent.identity import Refused, identify
from stallwatch.agent.socket import connections, server
from stallwatch.model.cluster import Workload
from stallwatch.model.heartbeat import FromHook, Hello
from stallwatch.wire import codec
from stallwatch.wire.endpoints import ATTACH, MAX_HOOK_MESSAGE_BYTES
from stallwatch.wire.raw import RawCodec
from tests.scenarios.harness import socket_path
from tests.support.coordinator import in_loop, until

HELLO = Hello(os.getpid(), 0, 2, "job", "127.0.0.1", "29500")
RANK = """
import asyncio, os, sys
from grpclib.client import Channel
from grpclib.const import Cardinality
from stallwatch.model.heartbeat import FromHook, Hello
from stallwatch.wire import codec, endpoints, raw

async def main():
    channel = Channel(path=sys.argv[1], codec=raw.RawCodec())
    async with channel.request(endpoints.ATTACH, Cardinality.STREAM_STREAM, bytes, bytes) as stream:
        await stream.send_message(codec.encode(FromHook(Hello(os.getpid(), 1, 2, "child", "127.0.0.1", "29500"))))
        while True:
            await stream.send_message(b"")
            await asyncio.sleep(float(sys.argv[2]))

asyncio.run(main())
"""


@contextlib.asynccontextmanager
async def served():
    agent = Agent("node", time.monotonic)
    with socket_path() as path:
        async with server.serve(agent, path):
            yield agent, str(path)


@contextlib.contextmanager
def child(path, *wrapper, pause_s=0.5):
    with subprocess.Popen([*wrapper, sys.executable, "-c", RANK, path, str(pause_s)]) as process:
        try:
            yield process
        finally:
            process.kill()


async def refusal(channel, hello, raw=b""):
    """`raw` follows the hello, with its own gRPC header."""
    with contextlib.closing(channel), pytest.raises(GRPCError) as caught:
        async with channel.request(ATTACH, Cardinality.STREAM_STREAM, bytes, bytes) as stream:
            await stream.send_message(codec.encode(FromHook(hello)))
            await stream._stream.send_data(raw) if raw else None
            await stream.recv_message()
            stream._end_done = True
            await stream.recv_trailing_metadata()
    return caught.value.status, caught.value.message


@in_loop
async def test_a_claim_on_the_pid_of_another_process_is_refused():
    async with served() as (agent, path):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
            outcome = await refusal(Channel(path=path, codec=RawCodec()), replace(HELLO, pid=other.pid))
        assert outcome == (Status.PERMISSION_DENIED, f"pid {other.pid} is not the process that connected")
        assert not agent.ranks


@in_loop
async def test_a_socket_that_has_outlived_its_process_is_refused():
    class Inherited(Channel):
        async def _create_connection(self):
            return (await self._loop.create_unix_connection(self._protocol_factory, sock=shared))[1]

    async with served() as (agent, path):
        shared = socket.socket(socket.AF_UNIX)
        script = f"import socket; socket.socket(fileno={shared.fileno()}).connect({path!r})"
        with subprocess.Popen([sys.executable, "-c", script], pass_fds=[shared.fileno()]) as gone:
            await asyncio.to_thread(gone.wait)
        outcome = await refusal(Inherited(path=path, codec=RawCodec()), replace(HELLO, pid=gone.pid))
        assert outcome == (Status.PERMISSION_DENIED, "the process that connected is gone")
        assert not agent.ranks


@pytest.mark.parametrize(
    ("size", "body", "status", "words"),
    [
        (MAX_HOOK_MESSAGE_BYTES + 1, b"", Status.RESOURCE_EXHAUSTED, "over the limit"),
        (500_000, b"\x22\x00" * 250_000, Status.INVALID_ARGUMENT, "parts"),
        (2, b"\xff\xff", Status.INVALID_ARGUMENT, "bad FromHook"),
    ],
    ids=["oversized", "too many parts", "garbled"],
)
@in_loop
async def test_a_bad_message_is_refused(size, body, status, words):
    async with served() as (_, path):
        got = await refusal(Channel(path=path, codec=RawCodec()), HELLO, size.to_bytes(5, "big") + body)
    assert (got[0], words in got[1]) == (status, True)


@in_loop
async def test_a_rank_in_another_pid_namespace_is_known_by_its_pid_in_ours():
    wrapper = ["unshare", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("pid namespaces are not allowed")
    async with served() as (agent, path):
        with child(path, *wrapper):
            (rank,) = await until(lambda: list(agent.ranks))
            assert rank.process.own_pid() == 1 != rank.identity.pid


@in_loop
async def test_a_flooding_rank_is_slowed():
    async with served() as (agent, path):
        heard, began, burst = [], time.monotonic(), server.MESSAGES_PER_S / connections.BUSY_SHARE
        agent.on_message = lambda rank, message: heard.append(rank)
        with child(path, pause_s=0):
            await until(lambda: len(heard) > burst + server.MESSAGES_PER_S)
        assert len(heard) <= burst + server.MESSAGES_PER_S * (time.monotonic() - began) + 1


@in_loop
async def test_a_process_with_too_many_connections_keeps_nobody_else_out():
    async with served() as (agent, path):
        opened = [await asyncio.open_unix_connection(path) for _ in range(connections.MAX_PER_PROCESS + 1)]
        greetings = [bool(await reader.read(1)) for reader, _ in opened]
        assert greetings == [True] * connections.MAX_PER_PROCESS + [False]
        with child(path):
            await until(lambda: agent.ranks)
        for _, writer in opened:
            writer.close()


def job_id(network="1", workload=None, **claims):
    process = SimpleNamespace(pid=os.getpid(), uid=os.geteuid(), own_pid=os.getpid, network_namespace=lambda: network)
    return identify(replace(HELLO, **claims), process, workload).job_id


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "localhost", "[::1]", "::ffff:127.0.0.1", "0.0.0.0", ""])
def test_a_loopback_master_counts_only_within_one_boot_and_network_namespace(host, monkeypatch):
    here = job_id(master_host=host)
    assert here == job_id(master_host=host, rank=1) != job_id("2", master_host=host)
    monkeypatch.setattr("stallwatch.agent.identity.boot_id", lambda: "another boot")
    assert job_id(master_host=host) != here


def test_a_job_spans_nodes_but_not_kubernetes_namespaces():
    assert job_id("1", master_host="Node-A") == job_id("2", master_host="node-a") != job_id(master_host="node-b")
    ours, theirs = Workload("ours", "pod-0"), Workload("theirs", "pod-0")
    assert job_id(workload=ours) == job_id(workload=Workload("ours", "pod-1"))
    assert job_id(workload=ours) != job_id(workload=theirs, namespace="ours") != job_id(namespace="theirs")


def test_a_pid_that_has_passed_to_another_user_is_refused():
    process = SimpleNamespace(pid=os.getpid(), uid=os.geteuid() + 1, own_pid=os.getpid)
    with pytest.raises(Refused, match="no longer belongs to the user"):
        identify(HELLO, process, None)
