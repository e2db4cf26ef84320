"""The process behind `stallwatch coordinator`."""

import contextlib
import gc
import logging
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from aiohttp import web

from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.dump_fetcher import DumpFetcher
from stallwatch.coordinator.incidents import Incidents
from stallwatch.coordinator.monitor.timing import Policy
from stallwatch.coordinator.notify.console import Console
from stallwatch.coordinator.notify.webhook import Webhook
from stallwatch.coordinator.web import api
from stallwatch.coordinator.web import metrics as coordinator_metrics
from stallwatch.coordinator.web.pages import Pages
from stallwatch.incidents.files import Store
from stallwatch.model.vocabulary import OnIncident
from stallwatch.runtime.clock import AwakeClock
from stallwatch.schedulers.kubernetes import add_kubernetes_to_coordinator
from stallwatch.service import http
from stallwatch.service.http import HttpServer
from stallwatch.service.process import prepare_grpcio, until_told_to_end
from stallwatch.service.security import coordinator_credentials
from stallwatch.service.sockets import check_free
from stallwatch.settings.schema import COORDINATOR_HTTP, Settings, is_loopback, join_address, split_address

log = logging.getLogger(__name__)

_ALLOCATIONS_PER_COLLECTION = 200_000


LAST_POST_S = 10.0


def build_store(settings: Settings) -> Store:
    return Store(settings.state_dir, settings.max_state_mb * 1e6, settings.max_state_days * 86400)


@contextlib.asynccontextmanager
async def open_coordinator(
    settings: Settings, clock: AwakeClock, site: http.HttpServer, recover: bool = True
) -> AsyncIterator[Coordinator]:
    """Adds its routes and its metrics to `site`."""
    incidents = Incidents(build_store(settings), clock)
    webhook = _build_webhook(settings, incidents, site, recover)
    if recover:
        incidents.recover()
    policy = Policy(
        settings.stall_after, settings.on_incident is OnIncident.ABORT, settings.sample_every, settings.gather_all_up_to
    )
    coordinator = Coordinator(incidents, policy, clock)
    add_kubernetes_to_coordinator(coordinator, settings.kubernetes)
    fetcher = DumpFetcher(coordinator, settings.max_state_mb * 1e6 / 2)
    site.routes += [*api.routes(coordinator, fetcher), *Pages(coordinator).routes()]
    site.sources.append(lambda: coordinator_metrics.collect(coordinator))
    with contextlib.closing(Console()) as console:
        incidents.listeners.append(console)
        try:
            async with site.supervisor.running(pruning=coordinator.run, dump_fetcher=fetcher.run):
                yield coordinator
        finally:
            if webhook:
                await webhook.close(LAST_POST_S)


def _build_webhook(
    settings: Settings, incidents: Incidents, site: http.HttpServer, owns_folder: bool
) -> Webhook | None:
    if not (url := settings.webhook_url):
        return None
    use_proxy = not is_loopback(urlsplit(url).hostname or "")
    webhook = Webhook(url, settings.webhook_format, incidents.store, lambda: site.url, use_proxy)
    webhook.recover(owns_folder)
    incidents.listeners.append(webhook)
    site.sources.append(webhook.collect)
    site.on_serving.append(webhook.start)
    return webhook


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
        site.supervisor.running(clock=clock.keep_running),
        open_coordinator(settings, clock, site) as coordinator,
        server.serve(coordinator, join_address(host, port), credentials) as port,
        site.serve(),
    ):
        how = "with TLS" if credentials.use_tls else "without TLS"
        log.info("listening for agents on %s %s; incidents go to %s", join_address(host, port), how, settings.state_dir)
        await until_told_to_end()
        await coordinator.incidents.flush()
