"""The process behind `stallwatch coordinator`."""

import gc
import logging

from aiohttp import web

from stallwatch.service.assembly import open_coordinator, prepare_grpcio, running, until_told_to_end
from stallwatch.service.clock import AwakeClock
from stallwatch.service.http import HttpServer
from stallwatch.service.security import coordinator_credentials
from stallwatch.service.sockets import check_free
from stallwatch.settings.schema import COORDINATOR_HTTP, Settings, join_address, split_address

log = logging.getLogger(__name__)

_ALLOCATIONS_PER_COLLECTION = 200_000


async def _ask_the_agent(request: web.Request) -> web.Response:
    raise web.HTTPMisdirectedRequest(text="a coordinator knows no probes or checks; ask the agent on the job's node")


async def serve_coordinator(settings: Settings) -> None:
    prepare_grpcio()
    from stallwatch.coordinator import rpc as server

    credentials, site, clock = coordinator_credentials(settings), HttpServer(settings, COORDINATOR_HTTP), AwakeClock()
    site.routes.append(web.route("*", "/checks/{rest:.*}", _ask_the_agent))
    host, port = split_address(settings.listen)
    # A second coordinator must fail before it takes over the first one's unfinished incidents.
    check_free(host, port)
    # A look at a large job makes millions of objects and no cycles, which the collector would scan again and again.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    async with (
        running(clock.keep_running()),
        open_coordinator(settings, clock, site) as coordinator,
        server.serve(coordinator, join_address(host, port), credentials) as port,
        site.serve(),
    ):
        how = "with TLS" if credentials.use_tls else "without TLS"
        log.info("listening for agents on %s %s; incidents go to %s", join_address(host, port), how, settings.state_dir)
        await until_told_to_end()
        await coordinator.incidents.flush()
