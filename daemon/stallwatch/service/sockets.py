"""Helpers for listening on a TCP port, and for finding the unix sockets of this user's stallwatch processes."""

import os
import socket
import stat
from pathlib import Path

from stallwatch.settings.schema import join_address
from stallwatch.wire.endpoints import SOCKET_VARIABLE, SYSTEM_SOCKET, CannotListen, user_folder


def private_folder() -> Path | None:
    """The folder for this user's sockets, created if needed. None if another user owns it or can enter it."""
    folder = Path(user_folder())
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        info = folder.lstat()
    except OSError:
        return None
    return folder if stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid() and not info.st_mode & 0o077 else None


def shared_api_socket(rank_socket: Path) -> Path:
    """Where an agent answers the commands of other users. It lies beside the socket for ranks, which they know."""
    return Path(f"{rank_socket}.api")


def api_sockets() -> list[Path]:
    """The API socket of each `run`, agent and coordinator that this user has on this node, and of the node's agent."""
    folder, user = private_folder(), os.geteuid()
    own = _private_sockets(folder) if folder else []
    shared = shared_api_socket(Path(os.environ.get(SOCKET_VARIABLE) or SYSTEM_SOCKET))
    try:
        agent_user = shared.lstat().st_uid
    except OSError:
        return own
    # The agent's user and root see all jobs only through its private socket.
    if agent_user == user:
        return own or [shared]
    return own + ((user == 0 and _private_sockets(Path(user_folder(agent_user)))) or [shared])


def _private_sockets(folder: Path) -> list[Path]:
    return sorted(folder.glob("api-*.sock"))


def cannot_listen(host: str, port: int, error: OSError) -> CannotListen:
    """The error to raise when binding to an address has failed."""
    why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
    return CannotListen(f"cannot listen on {join_address(host, port)}: {why}")


def check_free(host: str, port: int) -> None:
    """Raises CannotListen if the address cannot be bound, for example because it is in use."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        raise cannot_listen(host, port, error) from None
