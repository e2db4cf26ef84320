"""What the coordinator's gRPC address refuses."""

import asyncio
import shutil

import grpc
import pytest
from grpclib.health.v1.health_pb2 import HealthCheckResponse
from typer.testing import CliRunner

from stallwatch.agent.uplink.remote import open_channel
from stallwatch.cli.app import app
from stallwatch.model.cluster import FromAgent
from stallwatch.service.security import agent_credentials, coordinator_credentials
from stallwatch.settings.schema import Settings
from stallwatch.wire import codec
from stallwatch.wire.credentials import BadCredentials, Credentials, read_tokens
from stallwatch.wire.endpoints import HEALTH_CHECK, JOIN, MAX_AGENT_MESSAGE_BYTES
from tests.support.certificates import certificate, token
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, joined

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")


async def outcome(rig, credentials):
    """'' if an agent with these credentials joins, or else why not."""
    (node,) = rig.nodes(Job(nodes=1), credentials)
    async with joined(node):
        await until(lambda: node.link.connected or node.link.problem)
        return node.link.problem


@in_loop
async def test_an_agent_needs_the_right_authority_and_the_right_token(tmp_path):
    (chain, key), secret = certificate(tmp_path, "ours", "127.0.0.1"), token(tmp_path)
    other_chain, _ = certificate(tmp_path, "theirs", "127.0.0.1")
    async with coordinator_in(tmp_path, tls_cert=chain, tls_key=key, agent_token_file=secret) as rig:
        assert "UNAVAILABLE" in await outcome(rig, Credentials(True, authority=other_chain, token_file=secret))
        assert "UNAVAILABLE" in await outcome(rig, Credentials(False, token_file=secret))
        assert await outcome(rig, Credentials(True, authority=chain)) == "no token (UNAUTHENTICATED)"
        wrong = Credentials(True, authority=chain, token_file=token(tmp_path, "wrong"))
        assert await outcome(rig, wrong) == "wrong token (UNAUTHENTICATED)"
        assert not rig.coordinator.agents
        assert await outcome(rig, Credentials(True, authority=chain, token_file=secret)) == ""


@in_loop
async def test_without_a_token_an_agent_needs_a_certificate_from_the_authority(tmp_path):
    authority = certificate(tmp_path, "authority")
    chain, key = certificate(tmp_path, "coordinator", "127.0.0.1", signer=authority)
    async with coordinator_in(tmp_path, tls_cert=chain, tls_key=key, tls_ca=authority[0]) as rig:
        assert await outcome(rig, Credentials(True, authority=authority[0]))
        assert await outcome(rig, Credentials(True, *certificate(tmp_path, "stranger"), authority[0]))
        assert not rig.coordinator.agents
        signed = certificate(tmp_path, "agent", signer=authority)
        assert await outcome(rig, Credentials(True, *signed, authority[0])) == ""


@in_loop
async def test_a_certificate_for_another_address_is_refused(tmp_path):
    chain, key = certificate(tmp_path, "elsewhere", "127.0.0.2")
    async with coordinator_in(tmp_path, tls_cert=chain, tls_key=key) as rig:
        assert "UNAVAILABLE" in await outcome(rig, Credentials(True, authority=chain))


@in_loop
async def test_certificate_and_token_are_rotated_without_a_restart(tmp_path):
    (chain, key), secret = certificate(tmp_path, "tls", "127.0.0.1"), token(tmp_path)
    old = shutil.copy(secret, tmp_path / "old")
    async with coordinator_in(tmp_path, tls_cert=chain, tls_key=key, agent_token_file=secret) as rig:
        certificate(tmp_path, "tls", "127.0.0.1")
        token(tmp_path)
        (node,) = rig.nodes(Job(nodes=1), Credentials(True, authority=chain, token_file=secret))
        async with joined(node):
            await until(lambda: node.link.connected)
        assert "wrong token" in await outcome(rig, Credentials(True, authority=chain, token_file=old))


@pytest.mark.parametrize(
    ("make", "code", "words"),
    [
        (lambda: bytes(MAX_AGENT_MESSAGE_BYTES + 1), grpc.StatusCode.RESOURCE_EXHAUSTED, "larger than max"),
        (lambda: b"\xff\xff\xff", grpc.StatusCode.INVALID_ARGUMENT, "bad FromAgent"),
        (lambda: b"\x7a\x00" * 2_100_000, grpc.StatusCode.INVALID_ARGUMENT, "parts"),
    ],
    ids=["oversized", "garbled", "too many parts"],
)
@in_loop
async def test_a_bad_message_ends_only_its_own_stream(tmp_path, make, code, words):
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job := Job())):
        await rig.monitor_of(job)
        async with open_channel(rig.address) as channel:

            async def messages():
                yield codec.encode(FromAgent(node="bad"))
                yield make()
                await asyncio.Event().wait()

            call = channel.stream_stream(JOIN)(messages())
            with pytest.raises(grpc.RpcError):
                [reply async for reply in call]
            assert await call.code() == code
            assert words in await call.details()
            health = await channel.unary_unary(HEALTH_CHECK)(b"")
            assert HealthCheckResponse.FromString(health).status == HealthCheckResponse.SERVING
        await until(lambda: {node.name for node in rig.coordinator.agents} == {"simulated-0", "simulated-1"})


def test_off_loopback_nothing_is_open_by_accident(tmp_path):
    (chain, key), secret = certificate(tmp_path, "tls"), token(tmp_path)
    for half in ({}, {"tls_cert": chain, "tls_key": key}, {"agent_token_file": secret}):
        with pytest.raises(BadCredentials, match="--insecure"):
            coordinator_credentials(Settings(listen="0.0.0.0:1", **half))
    assert not coordinator_credentials(Settings(listen="0.0.0.0:1", insecure=True)).use_tls
    with pytest.raises(BadCredentials, match="--insecure"):
        agent_credentials(Settings(tls_ca=chain), "coordinator.invalid:1")
    assert agent_credentials(Settings(agent_token_file=secret), "coordinator.invalid:1").use_tls
    assert not agent_credentials(Settings(), "localhost:1").use_tls
    result = CliRunner().invoke(app, ["coordinator", "--listen", "192.0.2.1:1", "--state-dir", str(tmp_path)])
    assert (result.exit_code, "--insecure" in result.output) == (2, True)


def test_a_bad_file_is_named(tmp_path):
    (chain, key), (_, other_key) = certificate(tmp_path, "one"), certificate(tmp_path, "two")
    (tmp_path / "short").write_text("abc\n")
    (tmp_path / "empty").touch()
    for chosen, words in [
        ({"tls_cert": chain}, "go together"),
        ({"tls_cert": chain, "tls_key": other_key}, "two.key are not"),
        ({"tls_cert": chain, "tls_key": key, "tls_ca": key}, "one.key holds no PEM certificate"),
        ({"agent_token_file": tmp_path / "absent"}, "absent: No such file"),
        ({"agent_token_file": tmp_path / "empty"}, "empty holds no token"),
        ({"agent_token_file": tmp_path / "short"}, "short: a token is 16"),
    ]:
        with pytest.raises(BadCredentials, match=words):
            coordinator_credentials(Settings(**chosen))


def test_a_token_file_from_windows_reads_like_a_clean_one(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf" + b"a" * 16 + b"\r\n\r\n" + b"b" * 16 + b"\r\n")
    assert read_tokens(tmp_path / "token") == ["a" * 16, "b" * 16]
