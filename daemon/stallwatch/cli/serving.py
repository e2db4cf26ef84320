"""Runs an agent or a coordinator until it gets SIGTERM or SIGINT."""

import contextlib
import resource
from collections.abc import Coroutine
from typing import Any

from stallwatch.cli.logs import log_as_daemon
from stallwatch.cli.options import fail


def serve(service: Coroutine[Any, Any, None], log_level: str | None) -> None:
    """Runs the service. If it cannot listen or has bad credentials, the command fails with that error."""
    import asyncio

    from stallwatch.wire.credentials import BadCredentials
    from stallwatch.wire.endpoints import CannotListen

    log_as_daemon(log_level)
    # Each connected rank or agent takes one or two file descriptors, and the usual soft limit is only 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
    try:
        asyncio.run(service)
    except (CannotListen, BadCredentials) as error:
        fail(str(error))
