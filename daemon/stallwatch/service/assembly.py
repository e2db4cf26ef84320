"""Builds agents and coordinators from settings, and joins the two: within one process, or over the network."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import AsyncIterator, Coroutine
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from aiohttp import web

from stallwatch.agent import metrics as agent_metrics
from stallwatch.agent.core import Agent
from stallwatch.agent.gpu import GpuMonitor
from stallwatch.agent.health import HealthChecks
from stallwatch.agent.socket import server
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
from stallwatch.model.cluster import Answer, Command, NodeReport
from stallwatch.model.vocabulary import OnIncident
from stallwatch.schedulers.kubernetes import add_kubernetes_to_agent, add_kubernetes_to_coordinator
from stallwatch.service import http
from stallwatch.service.clock import AwakeClock
from stallwatch.settings.schema import Settings, is_loopback

DRAIN_S = 30.0
LAST_POST_S = 10.0


class InProcessLink:
    """Both ends of the link, for an agent that has its coordinator inside itself."""

    report_every_s = 1.0
    report_gap_s = 0.02
    connected = True

    def __init__(self, agent: Agent, coordinator: Coordinator) -> None:
        self._agent, self._coordinator = agent, coordinator
        self._node = coordinator.join(agent.name, self)

    async def report(self, report: NodeReport) -> None:
        self._coordinator.on_report(self._node, report)

    async def request(self, command: Command) -> Answer:
        return await self._agent.execute(command)


def build_store(settings: Settings) -> Store:
    return Store(settings.state_dir, settings.max_state_mb * 1e6, settings.max_state_days * 86400)


def build_agent(settings: Settings, clock: AwakeClock) -> Agent:
    agent = Agent(settings.node or socket.gethostname(), clock, settings.sample_legacy_nccl)
    agent.extensions += [GpuMonitor(agent, settings.gpu), HealthChecks(agent, settings.checks)]
    add_kubernetes_to_agent(agent, settings.kubernetes)
    return agent


def prepare_grpcio() -> None:
    """Before it is imported. Its fork handlers and its log line for each failed handshake are of no use here."""
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


@contextlib.asynccontextmanager
async def running(*work: Coroutine[Any, Any, None]) -> AsyncIterator[list[asyncio.Task[None]]]:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=5)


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
            async with running(coordinator.run(), fetcher.run()):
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


@contextlib.asynccontextmanager
async def open_agent(
    settings: Settings, path: Path, default_http: str | None = None, recover: bool = True, must_listen: bool = True
) -> AsyncIterator[Agent]:
    """With its own coordinator, unless the settings name one. On the way out, jobs that have ended are judged."""
    clock, site = AwakeClock(), http.HttpServer(settings, default_http, must_listen)
    agent = build_agent(settings, clock)
    site.routes += [route for extension in agent.extensions for route in extension.routes()]
    if settings.coordinator:
        link = _join_cluster(settings, settings.coordinator, agent, site)
    else:
        link = _stand_alone(settings, clock, agent, site, recover)
    async with server.serve(agent, path), running(clock.keep_running()), link:
        yield agent
        await agent.drain()


@contextlib.asynccontextmanager
async def _stand_alone(
    settings: Settings, clock: AwakeClock, agent: Agent, site: http.HttpServer, recover: bool
) -> AsyncIterator[None]:
    async with open_coordinator(settings, clock, site, recover) as coordinator:
        link = InProcessLink(agent, coordinator)
        site.sources.append(lambda: agent_metrics.collect(agent, link))
        async with site.serve(), running(agent.run(link)):
            yield
            await link.report(agent.report())
            await coordinator.drain(DRAIN_S)


@contextlib.asynccontextmanager
async def _join_cluster(settings: Settings, address: str, agent: Agent, site: http.HttpServer) -> AsyncIterator[None]:
    prepare_grpcio()
    from stallwatch.service.member import ClusterAgent

    async def elsewhere(request: web.Request) -> web.Response:
        advice = f"this agent reports to the coordinator at {address}; give its --http address"
        raise web.HTTPMisdirectedRequest(text=advice)

    member = ClusterAgent(agent, settings, address, build_store(settings))
    site.routes.append(web.route("*", "/{rest:.*}", elsewhere))
    site.sources.append(lambda: agent_metrics.collect(agent, member))
    async with site.serve(), running(member.link.run(), member.keep_pruning(), agent.run(member)):
        yield
        await member.leave()


async def until_told_to_end() -> None:
    told = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, told.set)
    await told.wait()
