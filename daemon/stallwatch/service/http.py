"""Serves /metrics, the pages and the API: on an address if there is one, and on unix sockets for commands."""

import asyncio
import base64
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.http_exceptions import BadHttpMessage
from aiohttp.log import server_logger
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from stallwatch.agent.socket.peer import peer_of
from stallwatch.model.queries import Caller
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.service.sockets import cannot_listen, private_folder
from stallwatch.settings.schema import Settings, is_loopback, join_address, split_address
from stallwatch.wire.callers import CALLER, local_caller, tcp_client_uid
from stallwatch.wire.credentials import BadCredentials, TokenCheck, bearer
from stallwatch.wire.endpoints import CannotListen

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 << 10
MetricSource = Callable[[], Iterable[Metric]]
_Identify = Callable[[web.Request], Awaitable[Caller]]  # raises an HTTP error to refuse the request
_UNKNOWN_USER = "the kernel does not say which local user has connected; set http_token_file on the server"
_NEEDS_TOKEN = "off loopback, pages and API need a token: set http_token_file on the server, or start it --insecure"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class _Sources(Collector):
    """Joins the metrics of all sources for prometheus_client."""

    def __init__(self, sources: Sequence[MetricSource]) -> None:
        self._sources = sources

    def collect(self) -> Iterable[Metric]:
        return [metric for source in self._sources for metric in source()]


class _MalformedRequests(logging.Filter):
    """Replaces aiohttp's traceback for each malformed request with one warning.

    An agent that was given the HTTP port by mistake sends such a request every second.
    """

    _has_warned = False

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.exc_info or not isinstance(record.exc_info[1], BadHttpMessage):
            return True
        if not self._has_warned:
            self._has_warned = True
            log.warning("the HTTP port got a malformed request; an agent needs the coordinator's --listen port")
        return False


class HttpServer:
    """The HTTP side of an agent or a coordinator. Its parts add their routes and metrics before it is served.

    Raises CannotListen or BadCredentials. If the default address is taken, it only warns, so a second agent can start.
    """

    def __init__(self, settings: Settings, default: str | None = None, must_listen: bool = True) -> None:
        if settings.http and "://" in settings.http:
            raise CannotListen(f"cannot listen on {settings.http}: a server takes HOST:PORT, not a URL")
        self.routes: list[web.RouteDef] = []
        self.supervisor = Supervisor()
        self.sources: list[MetricSource] = [self.supervisor.collect]
        self.before_scrape: list[Callable[[], Awaitable[None]]] = []
        self.on_serving: list[Callable[[], None]] = []
        self.shared_socket: Path | None = None  # where each local user may ask about their own jobs
        self.url = (settings.external_url or "").rstrip("/")  # for links; else known once it is served
        self._settings, self._address = settings, settings.http or default
        self._must_listen = must_listen and bool(settings.http)
        self._tokens = TokenCheck(settings.http_token_file) if settings.http_token_file else None
        if settings.metrics_need_token and not self._tokens:
            raise BadCredentials("metrics_need_token is set, but there is no token: set http_token_file too")
        self._open_paths = ("/healthz",) if settings.metrics_need_token else ("/metrics", "/healthz")

    @contextlib.asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            server_logger.addFilter(malformed := _MalformedRequests())
            stack.callback(server_logger.removeFilter, malformed)

            async def runner(identify: _Identify) -> web.AppRunner:
                started = web.AppRunner(self._application(identify), access_log=None, shutdown_timeout=1)
                await started.setup()
                stack.push_async_callback(started.cleanup)
                return started

            if self._address:
                host, port = split_address(self._address)
                await self._listen(await runner(partial(self._tcp_caller, host=host)), host, port)
            if folder := private_folder():
                path = folder / f"api-{os.getpid()}-{secrets.token_hex(2)}.sock"
                with contextlib.suppress(OSError):
                    await web.UnixSite(await runner(_private_caller), str(path)).start()
                    stack.callback(path.unlink, missing_ok=True)
            if (shared := self.shared_socket) and not self._tokens:
                try:
                    await web.UnixSite(await runner(_shared_caller), str(shared)).start()
                    stack.callback(shared.unlink, missing_ok=True)
                    shared.chmod(0o666)
                except OSError as error:
                    log.warning("other users' commands need --http, as %s cannot be opened: %s", shared, error)
            for callback in self.on_serving:
                callback()
            yield

    async def _listen(self, runner: web.AppRunner, host: str, port: int) -> None:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            if self._must_listen:
                raise cannot_listen(host, port, error) from None
            log.warning("%s; give another address with --http", cannot_listen(host, port, error))
            return
        port = runner.addresses[0][1]
        log.info("serving http://%s/metrics", join_address(host, port))
        if self._settings.insecure and not (self._tokens or is_loopback(host)):
            log.warning("with --insecure and no http_token_file, whoever reaches that address sees and dumps every job")
        if is_loopback(host) or self._tokens or self._settings.insecure:
            name = socket.gethostname() if host in ("0.0.0.0", "::") else host
            self.url = self.url or f"http://{join_address(name, port)}"
        else:
            log.info("only /metrics and /healthz answer there: %s", _NEEDS_TOKEN)

    def _application(self, identify: _Identify) -> web.Application:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(_Sources(self.sources))
        ProcessCollector(namespace="stallwatch", registry=registry)

        async def metrics(request: web.Request) -> web.Response:
            for prepare in self.before_scrape:
                await prepare()
            return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

        async def health(request: web.Request) -> web.Response:
            # Kubernetes probes ask for `?liveness`: a restart does not mend a hung disk, and interrupts the watching.
            found = {} if "liveness" in request.query else self.supervisor.problems()
            problems = "".join(f"{name}: {why}\n" for name, why in found.items())
            return web.Response(text=problems or "ok\n", status=503 if problems else 200)

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            CALLER.set(Caller() if request.path in self._open_paths else await identify(request))
            await request.read()  # aiohttp enforces the size limit only on a body that is read
            return await handler(request)

        async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(_HEADERS)

        application = web.Application(middlewares=[guard], client_max_size=MAX_REQUEST_BYTES)
        application.on_response_prepare.append(add_headers)
        application.add_routes([web.get("/metrics", metrics), web.get("/healthz", health), *self.routes])
        return application

    async def _tcp_caller(self, request: web.Request, host: str) -> Caller:
        """`host` is the address that the server listens on."""
        self._admit(request, host)
        client, server = request.get_extra_info("peername"), request.get_extra_info("sockname")
        sees_all = bool(self._tokens) or not is_loopback(host)
        uid = None
        # Of those who see all anyway, the user is needed only for the log of what they do.
        if client and server and (not sees_all or request.method == "POST"):
            uid = await asyncio.to_thread(tcp_client_uid, client[:2], server[1], server[0])
        if sees_all:
            return Caller(uid, sees_all=True, address=request.remote or "")
        if uid is None:
            raise web.HTTPForbidden(text=_UNKNOWN_USER)
        return local_caller(uid)

    def _admit(self, request: web.Request, host: str) -> None:
        # A web page can make the user's browser send a request here. The Origin and Host headers show that.
        if request.method not in ("GET", "HEAD") and "Origin" in request.headers:
            raise web.HTTPForbidden(text="a web page may not send this request")
        if self._tokens:
            if not self._tokens.accepts(_shown_token(request.headers.get("Authorization", ""))):
                raise web.HTTPUnauthorized(
                    text="the token is missing or wrong: set http_token_file, or give it to a browser as the password",
                    headers={"WWW-Authenticate": 'Basic realm="stallwatch: any name, and the token as the password"'},
                )
        elif not self._settings.insecure and not (is_loopback(host) and is_loopback(_host_name(request.host))):
            raise web.HTTPForbidden(text=_NEEDS_TOKEN)


async def _private_caller(request: web.Request) -> Caller:
    return local_caller(_unix_client_uid(request))


async def _shared_caller(request: web.Request) -> Caller:
    """Not even root sees all here, because containers mount this socket's folder, and many of them run as root."""
    return Caller(_unix_client_uid(request))


def _unix_client_uid(request: web.Request) -> int:
    if (connection := request.get_extra_info("socket")) is None:
        raise web.HTTPForbidden(text="the connection has closed")
    return peer_of(connection)[1]


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _shown_token(authorization: str) -> str:
    scheme, _, value = authorization.partition(" ")
    if scheme.lower() != "basic":
        return bearer(authorization)
    try:
        return base64.b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""
