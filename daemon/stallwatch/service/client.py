"""The HTTP client that the commands and the MCP server use to ask a running agent or coordinator."""

import contextlib
import http.client
import json
import shutil
import socket
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, urlsplit

from stallwatch.model.incident import Document
from stallwatch.service.sockets import api_sockets, private_folder
from stallwatch.settings.schema import Settings, split_address
from stallwatch.wire.credentials import BadCredentials, Credentials, read_tokens

TIMEOUT_S = 90.0
CONNECT_S = 5.0
MAX_ANSWER_BYTES = 256 << 20
NOT_STALLWATCH = "the server that answered is not stallwatch; check the address in --http"


class Unreachable(Exception):
    """Nothing answered the request."""


class Rejected(Exception):
    """The request was refused, or the answer was not usable. The message says why."""


class Misdirected(Rejected):
    """The request went to an agent when only its coordinator can answer it, or the reverse."""


def ask_all(settings: Settings, method: str, path: str) -> list[Any]:
    """Sends a request and returns the decoded JSON of each answer. Raises Unreachable or Rejected if there is none.

    The request goes to `settings.http`. If that is not set, it goes to every `run`, agent and coordinator that this
    user has on this node and to the node's agent, and refusals are ignored as long as one of them answers.
    """
    if settings.http:
        try:
            return [_ask_address(settings, settings.http, method, path)]
        except BadCredentials as error:
            raise Rejected(str(error)) from None
    return list(_ask_sockets(api_sockets(), method, path).values())


def download(settings: Settings, path: str, into: IO[bytes]) -> None:
    """Writes the file that the first server to have it sends. Raises Unreachable or Rejected."""
    if settings.http:
        try:
            _ask_address(settings, settings.http, "GET", path, into)
        except BadCredentials as error:
            raise Rejected(str(error)) from None
    else:
        _ask_sockets(api_sockets(), "GET", path, into)


def list_jobs(settings: Settings, with_ranks: bool) -> list[Document]:
    """The live jobs that this user may see. Raises Unreachable or Rejected."""
    answers = ask_all(settings, "GET", "/api/jobs" if with_ranks else "/api/jobs?ranks=0")
    return [job for jobs in _without_repeats(answers) for job in jobs]


def post_to_job(settings: Settings, job: str, action: str) -> list[Any]:
    """Sends a request once to each coordinator that has this job, however many sockets lead to it."""
    path = f"/api/jobs/{quote(job, safe='', errors='surrogateescape')}/{action}"
    if settings.http or len(sockets := api_sockets()) < 2:
        return ask_all(settings, "POST", path)
    answers = _ask_sockets(sockets, "GET", "/api/jobs?ranks=0")
    listings = zip(answers, _without_repeats(answers.values()), strict=True)
    chosen = [place for place, jobs in listings if any(job in (x["id"], x["name"]) for x in jobs)]
    return list(_ask_sockets(chosen or sockets, "POST", path).values())


def _without_repeats(answers: Iterable[Any]) -> list[list[Document]]:
    """The jobs in each answer. An agent and its coordinator both list a job, and only the first of them counts."""
    listings: list[list[Document]] = []
    seen: set[tuple[object, str]] = set()
    try:
        for number, answer in enumerate(answers):
            source = answer.get("coordinator", number)
            listings.append([job for job in answer["jobs"] if (source, job["id"]) not in seen])
            seen.update((source, job["id"]) for job in answer["jobs"])
    except (AttributeError, KeyError, TypeError):
        raise Rejected(NOT_STALLWATCH) from None
    return listings


def _ask_sockets(places: list[Path], method: str, path: str, into: IO[bytes] | None = None) -> dict[Path, Any]:
    answers, problems, referrals = {}, [], []
    for place in places:
        try:
            answers[place] = _ask(_UnixConnection(place), str(place), method, path, {}, into)
            if into:
                break
        except Misdirected as error:
            referrals.append(str(error))
        except Rejected as error:
            problems.append(str(error))
        except Unreachable:
            continue
    if answers:
        return answers
    if reasons := problems or referrals:
        raise Rejected("\n".join(dict.fromkeys(reasons)))
    raise Unreachable(
        "you have no `stallwatch run`, agent or coordinator running on this node, and no other user's agent answers; "
        "to ask one on another node or one that has a token, give --http HOST:PORT"
    )


class _UnixConnection(http.client.HTTPConnection):
    """HTTP over the unix socket of a stallwatch process."""

    def __init__(self, path: Path) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(CONNECT_S)
        try:
            self.sock.connect(str(self._path))
        except ConnectionRefusedError:
            if self._path.parent == private_folder():
                self._path.unlink(missing_ok=True)  # a process that was killed left this socket behind
            raise


def _ask_address(settings: Settings, address: str, method: str, path: str, into: IO[bytes] | None = None) -> Any:
    token_file = settings.http_token_file
    headers = {"Authorization": f"Bearer {read_tokens(token_file)[0]}"} if token_file else {}
    port: int | None
    if "://" in address:
        url = urlsplit(address)
        host, port, path = url.hostname or "", url.port, url.path.rstrip("/") + path
    else:
        host, port = split_address(address)
    connection: http.client.HTTPConnection
    if address.lower().startswith("https://"):
        context = ssl.create_default_context()
        if trusted := Credentials(authority=settings.tls_ca).trusted():
            context.load_verify_locations(cadata=trusted.decode("ascii", "ignore"))
        connection = http.client.HTTPSConnection(host, port or 443, timeout=CONNECT_S, context=context)
    else:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        connection = http.client.HTTPConnection(host, port or 80, timeout=CONNECT_S)
    return _ask(connection, address, method, path, headers, into)


def _ask(
    connection: http.client.HTTPConnection,
    place: str,
    method: str,
    path: str,
    headers: dict[str, str],
    into: IO[bytes] | None = None,
) -> Any:
    """The decoded JSON, or None if the answer was written `into` a file."""
    with contextlib.closing(connection):
        try:
            connection.connect()
            connection.sock.settimeout(CONNECT_S * 4 if method == "GET" else TIMEOUT_S)
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            if into and response.status < 300:
                into.seek(0)
                into.truncate()
                shutil.copyfileobj(response, into)
                return None
            body = response.read(MAX_ANSWER_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            why = getattr(error, "strerror", None) or error
            raise Unreachable(f"cannot reach {place}: {why}; check that stallwatch serves HTTP there") from None
    if response.status >= 300:
        is_page = response.headers.get_content_type() == "text/html"  # an error page of a proxy or another server
        reason = "" if is_page else body[:1000].decode(errors="replace")
        refusal = Misdirected if response.status == http.client.MISDIRECTED_REQUEST else Rejected
        raise refusal(reason or f"{place} answered with status {response.status}")
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        raise Rejected(f"the server at {place} is not stallwatch: its answer is not JSON") from None
