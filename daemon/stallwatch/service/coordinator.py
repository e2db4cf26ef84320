"""Builds a coordinator from the settings, and runs it as the process behind `stallwatch coordinator`."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from urllib.parse import urlsplit

from aiohttp import web

import stallwatch.lint.text  # noqa: F401  # the diagnosis imports it only when needed, which would delay a verdict
from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.evidence.dump_fetcher import DumpFetcher
from stallwatch.coordinator.monitor.policy import Policy
from stallwatch.coordinator.notify.console import Console
from stallwatch.coordinator.notify.webhook import Webhook
from stallwatch.coordinator.recovery.command import OperatorCommand
from stallwatch.coordinator.web.metrics import CoordinatorMetrics
from stallwatch.coordinator.web.routes import site_routes
from stallwatch.incidents.files import Store
from stallwatch.model.vocabulary import OnIncident
from stallwatch.runtime.clock import AwakeClock
from stallwatch.runtime.worker import Worker
from stallwatch.schedulers.kubernetes import add_kubernetes_to_coordinator
from stallwatch.schedulers.slurm import add_slurm_to_coordinator
from stallwatch.service.http import HttpServer
from stallwatch.service.process import prepare_grpcio, until_told_to_end
from stallwatch.service.security import coordinator_credentials
from stallwatch.service.sockets import check_free
from stallwatch.settings.schema import COORDINATOR_HTTP, Settings, is_loopback, join_address, split_address

log = logging.getLogger(__name__)

LOAD_S = 60.0  # after this long, watching starts although the stored incidents have not been read
LAST_WRITE_S = 5.0
LAST_POST_S = 10.0
_ALLOCATIONS_PER_COLLECTION = 200_000


def build_store(settings: Settings) -> Store:
    return Store(settings.state_dir, settings.max_state_mb * 1e6, settings.max_state_days * 86400)


@contextlib.asynccontextmanager
async def open_coordinator(
    settings: Settings,
    clock: Callable[[], float],
    http: HttpServer,
    recover: bool = True,
    job_log: Console | None = None,
) -> AsyncIterator[Coordinator]:
    """Runs a coordinator, and adds its routes and metrics to `http`.

    With `recover`, it takes over the incidents that it finds in the state folder. `job_log` is given where this
    process shares standard error with the job.
    """
    store, supervisor = build_store(settings), http.supervisor
    policy = Policy(
        stall_after=settings.stall_after,
        abort=settings.on_incident is not OnIncident.REPORT,
        recover=settings.on_incident is OnIncident.RECOVER,
        sample_every=settings.sample_every,
        gather_all_up_to=settings.gather_all_up_to,
        recovery=settings.recovery,
    )
    policy = replace(policy, hard_limit=settings.hard_limit)
    coordinator = Coordinator(store, policy, supervisor, clock)
    fetcher, metrics = DumpFetcher(coordinator, settings.max_state_mb * 1e6 / 2), CoordinatorMetrics(coordinator)
    http.routes += site_routes(coordinator, fetcher, supervisor.add_worker(Worker("disk_pages", threads=2)))
    http.before_scrape.append(metrics.prepare)
    http.sources.append(metrics.collect)

    async with contextlib.AsyncExitStack() as stack:
        listeners = coordinator.notifier.listeners
        if job_log:
            coordinator.job_log.write_own = job_log.say
        else:
            listeners.append(stack.enter_context(contextlib.closing(Console())))
        if settings.recovery.command:
            disk = supervisor.add_worker(Worker("disk_command"))
            coordinator.recovery.actuators.append(OperatorCommand(settings.recovery, store, disk))
        add_kubernetes_to_coordinator(coordinator, settings.kubernetes)
        add_slurm_to_coordinator(coordinator)
        if webhook := _build_webhook(settings, store, http):
            listeners.append(webhook)
            stack.push_async_callback(webhook.close, LAST_POST_S)
            if settings.webhook_format == "alertmanager":
                repeating = webhook.keep_alerts_firing(coordinator.open_incidents, coordinator.nodes.by_node)
                stack.callback(asyncio.create_task(repeating).cancel)

        async def load() -> None:
            if webhook:
                await webhook.load(owns_folder=recover)
            if recover:
                coordinator.past.owns_folder = True
                await coordinator.incidents.load()
                await coordinator.warnings.load()
                await coordinator.past.refresh(first_wait_s=0)
            else:
                with contextlib.suppress(OSError):
                    await coordinator.incidents.load_shared()
            stack.callback(asyncio.create_task(coordinator.close_abandoned(may_reconnect=recover)).cancel)

        loading = asyncio.create_task(load())
        stack.callback(loading.cancel)
        await asyncio.wait([loading], timeout=LOAD_S)
        if loading.done():
            loading.result()
        else:
            log.warning("%s does not answer, so the incidents in it are not known yet", settings.state_dir)
        stack.callback(coordinator.stop)
        async with supervisor.running(
            pruning=coordinator.incidents.retention.run,
            dump_fetching=fetcher.run,
            abort_retries=coordinator.recovery.run,
            readmission=coordinator.readmit_refused_ranks,
        ):
            yield coordinator


def _build_webhook(settings: Settings, store: Store, http: HttpServer) -> Webhook | None:
    if not (url := settings.webhook_url):
        return None
    use_proxy = not is_loopback(urlsplit(url).hostname or "")
    webhook = Webhook(url, settings.webhook_format, store, lambda: http.url, use_proxy)
    http.supervisor.add_worker(webhook.disk)
    http.sources.append(webhook.collect)
    http.on_serving.append(webhook.start)
    return webhook


async def _ask_the_agent(request: web.Request) -> web.Response:
    raise web.HTTPMisdirectedRequest(text="a coordinator knows no probes or checks; ask the agent on the job's node")


async def serve_coordinator(settings: Settings) -> None:
    prepare_grpcio()
    from stallwatch.coordinator import rpc

    credentials, http, clock = coordinator_credentials(settings), HttpServer(settings, COORDINATOR_HTTP), AwakeClock()
    http.routes.append(web.route("*", "/checks/{rest:.*}", _ask_the_agent))
    host, port = split_address(settings.listen)
    # A second coordinator must fail before it takes over the first one's unfinished incidents.
    check_free(host, port)
    # Inspecting a large job makes millions of objects without cycles, which the garbage collector would keep scanning.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    async with (
        http.supervisor.running(clock=clock.keep_running),
        open_coordinator(settings, clock, http) as coordinator,
        rpc.serve(coordinator, join_address(host, port), credentials, settings.http_token_file is not None) as port,
        http.serve(),
    ):
        how = "with TLS" if credentials.use_tls else "without TLS"
        log.info("listening for agents on %s %s; incidents go to %s", join_address(host, port), how, settings.state_dir)
        await until_told_to_end()
        await coordinator.recovery.finish(LAST_WRITE_S)
        await coordinator.incidents.flush(LAST_WRITE_S)
