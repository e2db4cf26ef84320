"""The process behind `stallwatch agent`."""

import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from stallwatch.agent import metrics as agent_metrics
from stallwatch.agent.core import Agent
from stallwatch.agent.gpu import GpuMonitor
from stallwatch.agent.health import HealthChecks
from stallwatch.agent.socket import server
from stallwatch.coordinator.core import Coordinator
from stallwatch.model.cluster import Answer, Command, NodeReport
from stallwatch.runtime.clock import AwakeClock
from stallwatch.schedulers.kubernetes import add_kubernetes_to_agent
from stallwatch.service import http
from stallwatch.service.coordinator import build_store, open_coordinator
from stallwatch.service.process import prepare_grpcio, until_told_to_end
from stallwatch.service.security import agent_credentials
from stallwatch.service.sockets import private_folder
from stallwatch.settings.schema import AGENT_HTTP, Settings
from stallwatch.wire.endpoints import SYSTEM_SOCKET, CannotListen, user_folder, user_socket

log = logging.getLogger(__name__)


DRAIN_S = 30.0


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


def build_agent(settings: Settings, clock: AwakeClock) -> Agent:
    agent = Agent(settings.node or socket.gethostname(), clock, settings.sample_legacy_nccl)
    agent.extensions += [GpuMonitor(agent, settings.gpu), HealthChecks(agent, settings.checks)]
    add_kubernetes_to_agent(agent, settings.kubernetes)
    return agent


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
    async with server.serve(agent, path), site.supervisor.running(clock=clock.keep_running), link:
        yield agent
        await agent.drain()


@contextlib.asynccontextmanager
async def _stand_alone(
    settings: Settings, clock: AwakeClock, agent: Agent, site: http.HttpServer, recover: bool
) -> AsyncIterator[None]:
    async with open_coordinator(settings, clock, site, recover) as coordinator:
        link = InProcessLink(agent, coordinator)
        site.sources.append(lambda: agent_metrics.collect(agent, link))
        async with site.serve(), site.supervisor.running(agent=lambda: agent.run(link)):
            yield
            await link.report(agent.report())
            await coordinator.drain(DRAIN_S)


@contextlib.asynccontextmanager
async def _join_cluster(settings: Settings, address: str, agent: Agent, site: http.HttpServer) -> AsyncIterator[None]:
    prepare_grpcio()
    from stallwatch.agent.uplink.cluster_agent import ClusterAgent

    async def elsewhere(request: web.Request) -> web.Response:
        advice = f"this agent reports to the coordinator at {address}; give its --http address"
        raise web.HTTPMisdirectedRequest(text=advice)

    member = ClusterAgent(agent, settings, address, agent_credentials(settings, address), build_store(settings))
    site.routes.append(web.route("*", "/{rest:.*}", elsewhere))
    site.sources.append(lambda: agent_metrics.collect(agent, member))
    async with (
        site.serve(),
        site.supervisor.running(
            uplink=member.link.run, node_dump_pruning=member.keep_pruning, agent=lambda: agent.run(member)
        ),
    ):
        yield
        await member.leave()


def socket_path(settings: Settings) -> Path:
    if settings.socket:
        return settings.socket
    if os.geteuid() == 0:
        return Path(SYSTEM_SOCKET)
    if private_folder() is None:
        raise CannotListen(f"{user_folder()} is not a private folder of this user; name a socket with --socket")
    return Path(user_socket())


async def serve_agent(settings: Settings) -> None:
    path = socket_path(settings)
    async with open_agent(settings, path, AGENT_HTTP):
        kept = "dumps" if settings.coordinator else "incidents"
        log.info("listening for ranks on %s; %s go to %s", path, kept, settings.state_dir)
        await until_told_to_end()
