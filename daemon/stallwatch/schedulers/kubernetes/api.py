"""A small client for the Kubernetes API server.

stallwatch makes only a few kinds of call, and the official client would use more memory than the rest of the agent.
"""

import asyncio
import json
import ssl
import time
from collections.abc import Mapping
from typing import Any

import aiohttp

from stallwatch import __version__
from stallwatch.model.text import printable
from stallwatch.settings.kubernetes import KubernetesSettings

DEADLINE_S = 5.0
MAX_REPLY_BYTES = 16 << 20
Object = dict[str, Any]
# A plain merge patch would erase an object's other conditions, Ready among them.
STRATEGIC_MERGE = {"Content-Type": "application/strategic-merge-patch+json"}


class ApiError(Exception):
    """A call to the API server failed. `status` is the HTTP status, or 0 if there was no usable reply."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_temporary(self) -> bool:
        """Whether the same call may succeed later. That includes 401, because the kubelet renews the token."""
        return self.status in (0, 401, 408, 429) or self.status >= 500


def now() -> str:
    """The current time, in the format of Kubernetes timestamps."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Api:
    """Makes authenticated JSON requests to the API server."""

    def __init__(self, settings: KubernetesSettings) -> None:
        self._server, self._credentials = settings.server, settings.credentials

    async def call(
        self, method: str, path: str, body: Object | None = None, headers: Mapping[str, str] | None = None
    ) -> Object:
        """Makes one request and returns the reply. Raises ApiError.

        Calls are rare, so each one opens a new connection. Each also reads the token again, because the kubelet renews
        it.
        """
        try:
            token = (self._credentials / "token").read_text("utf-8-sig").strip()
            trust = ssl.create_default_context(cadata=(self._credentials / "ca.crt").read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ApiError(f"cannot use the token and ca.crt in {self._credentials}: {error}") from None
        sent = {"Authorization": f"Bearer {token}", "User-Agent": f"stallwatch/{__version__}", **(headers or {})}
        data = bytearray()
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=DEADLINE_S), headers=sent) as session,
                session.request(method, self._server + path, json=body, ssl=trust, allow_redirects=False) as reply,
            ):
                async for chunk in reply.content.iter_any():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        raise ApiError(f"the API server's reply is over {MAX_REPLY_BYTES >> 20} MB")
        except (aiohttp.ClientError, OSError, ValueError, asyncio.TimeoutError) as error:
            why = printable(str(error), 200) or f"no reply within {DEADLINE_S:g} s"
            raise ApiError(f"the API server does not answer: {why}") from None
        return _decode(reply.status, data)


def _decode(status: int, data: bytearray) -> Object:
    try:
        # Drop `fieldsV1` to save memory: it is two thirds of a pod's metadata, and is not used.
        answer = json.loads(data, object_hook=lambda x: {k: v for k, v in x.items() if k != "fieldsV1"})
    except (ValueError, RecursionError):
        answer = None
    if not 200 <= status < 300:
        why = answer.get("message", "") if isinstance(answer, dict) else ""
        raise ApiError(f"the API server said {status} {printable(str(why), 300)}".strip(), status)
    if not isinstance(answer, dict):
        raise ApiError("the API server's reply is not a JSON object")
    return answer
