"""What the agent's and the coordinator's processes both do as they start and end."""

import asyncio
import os
import signal


def prepare_grpcio() -> None:
    """Before it is imported. Its fork handlers and its log line for each failed handshake are of no use here."""
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


async def until_told_to_end() -> None:
    told = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, told.set)
    await told.wait()
