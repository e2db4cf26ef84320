"""Calls to the API server. The official client would take more memory than the rest of the agent, for three calls."""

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


class ApiError(Exception):
    """`status` is 0 where there was no usable reply."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status in (0, 401, 408, 429) or self.status >= 500


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


class Api:
    def __init__(self, settings: KubernetesSettings) -> None:
        self._server, self._credentials = settings.server, settings.credentials

    async def call(
        self, method: str, path: str, body: Object | None = None, headers: Mapping[str, str] | None = None
    ) -> Object:
        """Calls are rare, so each has its own connection and reads the token, which the kubelet replaces."""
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
            why = printable(str(error), 200) or f"nothing in {DEADLINE_S:g} s"
            raise ApiError(f"the API server does not answer: {why}") from None
        return _decode(reply.status, data)


def _decode(status: int, data: bytearray) -> Object:
    try:
        # Two thirds of a pod's metadata, and of no use here.
        answer = json.loads(data, object_hook=lambda x: {k: v for k, v in x.items() if k != "fieldsV1"})
    except (ValueError, RecursionError):
        answer = None
    if not 200 <= status < 300:
        why = answer.get("message", "") if isinstance(answer, dict) else ""
        raise ApiError(f"the API server said {status} {printable(str(why), 300)}".strip(), status)
    if not isinstance(answer, dict):
        raise ApiError("the API server's reply is not a JSON object")
    return answer
