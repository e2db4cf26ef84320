"""Probes an HTTP endpoint that is listed in the agent's settings."""

import asyncio
import json
import os
import time
from dataclasses import replace
from typing import Any

import aiohttp

from stallwatch.agent.health import chat
from stallwatch.agent.health.syntax import EXCERPT_CHARS
from stallwatch.checks.schemas import schema_text
from stallwatch.model.checks import MAX_OUTPUT_BYTES, Outcome, ProbeRun, Result
from stallwatch.runtime.worker import Worker
from stallwatch.settings.checks import Endpoint


class _Failed(Exception):
    """The endpoint gave no output to validate."""

    def __init__(self, result: Result, detail: str, excerpt: str = "", starting: bool = False) -> None:
        self.outcome = Outcome(result, "", detail, excerpt)
        self.starting = starting  # a server also fails this way while it loads its model


class ServerBusy(Exception):
    """The server has answered with status 429. That says nothing about its output."""


class EndpointProbe:
    """Requests outputs from one endpoint, and allows its server time to start."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._first_try: float | None = None
        self._has_answered = False
        self._schema_reader = Worker("schema_reader")

    def reset(self) -> None:
        """Allows the server its startup time again, for the next job that starts it."""
        self._first_try, self._has_answered = None, False

    async def run(self, now: float) -> ProbeRun | None:
        """Makes one request. Returns None if it failed while the server may still be starting. Raises ServerBusy."""
        if self._first_try is None:
            self._first_try = now
        began = time.monotonic()
        run = ProbeRun(self.endpoint.name, 0, 0.0)
        try:
            schema = await self._schema()
            run = replace(run, schema=schema, output=await self._output(schema))
        except _Failed as failed:
            if failed.starting and not self._has_answered and now - self._first_try < self.endpoint.startup_seconds:
                return None
            run = replace(run, failure=failed.outcome)
        self._has_answered = True
        return replace(run, seconds=time.monotonic() - began)

    async def _schema(self) -> str:
        """The schema as text.

        Its file may be on a file system that hangs, so the read has its own thread and a deadline.
        """
        endpoint = self.endpoint
        try:
            return await self._schema_reader.run(lambda: schema_text(endpoint.json_schema), endpoint.timeout_seconds)
        except (OSError, TypeError, ValueError) as error:
            raise _Failed(Result.PROBE_ERROR, f"its schema cannot be read: {error}") from None

    async def _output(self, schema: str) -> str:
        # Messages leave out the address and the library's own text, either of which may hold a secret.
        try:
            status, body = await self._request(self._payload(schema))
        except asyncio.TimeoutError:
            raise _Failed(Result.TIMEOUT, f"no answer in {self.endpoint.timeout_seconds:g} s", starting=True) from None
        except aiohttp.ClientPayloadError:
            raise _Failed(Result.TRUNCATED, "the connection closed before the answer was complete") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _Failed(Result.PROBE_ERROR, f"the request failed ({type(error).__name__})", starting=True) from None
        text = body.decode("utf-8-sig", errors="replace")
        if status == 429:
            self._has_answered = True
            raise ServerBusy
        if not 200 <= status < 300:
            raise _Failed(Result.PROBE_ERROR, f"HTTP status {status}", text[:EXCERPT_CHARS], status in (502, 503))
        if len(body) > MAX_OUTPUT_BYTES:
            raise _Failed(Result.TOO_LARGE, f"the answer is larger than {MAX_OUTPUT_BYTES:,} bytes")
        output = chat.output_of(text) if self.endpoint.openai else text
        if isinstance(output, Outcome):
            raise _Failed(output.result, output.detail, output.excerpt)
        return output

    async def _request(self, payload: dict[str, Any] | None) -> tuple[int, bytes]:
        timeout = aiohttp.ClientTimeout(total=self.endpoint.timeout_seconds)
        async with (
            aiohttp.ClientSession(timeout=timeout, headers=self._headers(), auto_decompress=False) as session,
            session.request(
                "GET" if payload is None else "POST",
                str(self.endpoint.url),
                data=None if payload is None else aiohttp.JsonPayload(payload, dumps=_dumps),
                allow_redirects=False,  # only the settings choose where the agent connects
            ) as response,
        ):
            body = b""
            while len(body) <= MAX_OUTPUT_BYTES and (chunk := await response.content.read(MAX_OUTPUT_BYTES)):
                body += chunk
            return response.status, body

    def _headers(self) -> dict[str, str]:
        headers = {"Accept": "application/json", "Accept-Encoding": "identity"}
        if variable := self.endpoint.token_env:
            if not (token := os.environ.get(variable, "").strip()):
                raise _Failed(Result.PROBE_ERROR, f"the agent's environment has no {variable}, which token_env names")
            headers["Authorization"] = f"Bearer {token}"
        return headers

    def _payload(self, schema: str) -> dict[str, Any] | None:
        if self.endpoint.openai is None:
            return self.endpoint.body
        return {**chat.request(self.endpoint.openai, schema), **(self.endpoint.body or {})}


def _dumps(payload: Any) -> str:
    return json.dumps(payload, default=str)  # a body from YAML can hold dates
