"""Where the services are found, and how much they accept."""

import os

ATTACH = "/stallwatch.wire.v1.Agent/Attach"
JOIN = "/stallwatch.wire.v1.Coordinator/Join"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"

MAX_HOOK_MESSAGE_BYTES = 32 << 20
MAX_AGENT_MESSAGE_BYTES = 64 << 20
MAX_HOOK_MESSAGE_PARTS = 200_000
MAX_AGENT_MESSAGE_PARTS = 2_000_000

ENABLE_VARIABLE = "STALLWATCH"
SOCKET_VARIABLE = "STALLWATCH_SOCKET"
TMPDIR_VARIABLE = "STALLWATCH_TMPDIR"
SYSTEM_SOCKET = "/run/stallwatch/agent.sock"


class CannotListen(Exception):
    """A socket or a port cannot be opened. The message says why."""


def user_folder(uid: int | None = None) -> str:
    """The folder of a user's own agent. It is not under TMPDIR, which varies between shells and can be too long."""
    parent = os.environ.get(TMPDIR_VARIABLE) or "/tmp"
    return os.path.join(parent, f"stallwatch-{os.geteuid() if uid is None else uid}")


def user_socket() -> str:
    return f"{user_folder()}/agent.sock"


def find_socket() -> str:
    """The socket that a rank of this user would connect to."""
    if named := os.environ.get(SOCKET_VARIABLE):
        return named
    try:
        # Anyone can make a folder of that name, and the agent gets to see source code.
        if os.lstat(user_folder()).st_uid == os.geteuid() and os.path.exists(user_socket()):
            return user_socket()
    except OSError:
        pass
    return SYSTEM_SOCKET
