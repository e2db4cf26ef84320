"""Checks that an agent with these settings could join its coordinator.

It opens the stream that an agent joins by, and closes it without naming a node. The coordinator checks the token, but
does not count a new agent.
"""

import asyncio

from stallwatch import __version__
from stallwatch.service.doctor.result import CheckResult
from stallwatch.service.process import prepare_grpcio
from stallwatch.service.security import agent_credentials
from stallwatch.settings.schema import Settings, split_address
from stallwatch.wire import versions
from stallwatch.wire.credentials import BadCredentials, Credentials
from stallwatch.wire.endpoints import JOIN

ANSWER_S = 5.0
_ALONE = "none is set, so each agent sees only its own node; to check one, give --coordinator or the agent's --config"
_FIX_CREDENTIALS = "give doctor the agent's settings, with --config, and run it as a user who may read those files"
_FIX_ADDRESS = "start `stallwatch coordinator` there, give its --listen address, and open that port in the firewall"
_FIX_TOKEN = "set agent_token_file to a file whose first line is one of the tokens in the coordinator's own file"
_FIX_TLS = (
    "give the coordinator's --listen port, not its --http port. Use TLS on both sides or on neither. With TLS, tls_ca "
    "must have signed the coordinator's certificate, that must name this host, and tls_cert must be one it accepts"
)


def check_coordinator(settings: Settings) -> CheckResult:
    if not settings.coordinator:
        return CheckResult("coordinator", True, _ALONE)
    try:
        return asyncio.run(_try_to_join(settings.coordinator, agent_credentials(settings, settings.coordinator)))
    except BadCredentials as error:
        return CheckResult("coordinator", False, " ".join(str(error).splitlines()), _FIX_CREDENTIALS)


async def _try_to_join(address: str, credentials: Credentials) -> CheckResult:
    prepare_grpcio()
    import grpc

    from stallwatch.agent.uplink.remote import open_channel, read_secrets

    metadata, tls = read_secrets(credentials)
    async with open_channel(address, tls) as channel:
        join: grpc.aio.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(JOIN)
        call = join(iter(()), metadata=metadata, timeout=ANSWER_S)
        code, details, trailers = await call.code(), await call.details(), await call.trailing_metadata()
    if code is grpc.StatusCode.OK:
        about = {name: str(value) for name, value in trailers}
        return CheckResult("coordinator", True, f"{address} accepts this node. {_compare_versions(about)}")
    if code is grpc.StatusCode.UNAUTHENTICATED:
        return CheckResult("coordinator", False, f"{address} refuses this node: {details}", _FIX_TOKEN)
    if code is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return CheckResult("coordinator", False, f"{address} refuses this node: {details}", "use another coordinator")
    if problem := await _why_unreachable(address):
        return CheckResult("coordinator", False, f"cannot reach {address}: {problem}", _FIX_ADDRESS)
    how = "with" if credentials.use_tls else "without"
    return CheckResult("coordinator", False, f"{address} is open, but no coordinator answers {how} TLS", _FIX_TLS)


async def _why_unreachable(address: str) -> str:
    """gRPC gives the same status for a closed port and a failed handshake, and their fixes differ."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(*split_address(address)), ANSWER_S)
    except asyncio.TimeoutError:
        return f"no answer within {ANSWER_S:g} s"
    except ConnectionRefusedError:
        return "nothing listens on that port"
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    writer.close()
    return ""


def _compare_versions(about: dict[str, str]) -> str:
    ours = f"{__version__}, protocol {versions.PROTOCOL}"
    theirs = f"an older release, protocol {versions.FIRST}"
    if versions.RELEASE_KEY in about:
        theirs = f"{about[versions.RELEASE_KEY][:40]}, protocol {about.get(versions.PROTOCOL_KEY, '?')[:10]}"
    if theirs == ours:
        return f"Both run {ours}"
    return f"It runs {theirs}, and this node {ours}. They work together, but new features need both to be upgraded"
