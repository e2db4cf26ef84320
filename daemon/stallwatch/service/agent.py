"""The process behind `stallwatch agent`."""

import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from aiohttp import web

from stallwatch.agent import metrics as agent_metrics
from stallwatch.agent.commands import always_answer
from stallwatch.agent.core import Agent
from stallwatch.agent.gpu import GpuMonitor
from stallwatch.agent.gpu.fitness import faults_file
from stallwatch.agent.health import HealthChecks
from stallwatch.agent.socket import server
from stallwatch.coordinator.core import Coordinator
from stallwatch.coordinator.notify.console import Console
from stallwatch.coordinator.web.api import job_routes
from stallwatch.model.cluster import Answer, Command, NodeReport
from stallwatch.runtime.clock import AwakeClock
from stallwatch.runtime.supervisor import Supervisor
from stallwatch.schedulers.kubernetes import add_kubernetes_to_agent
from stallwatch.schedulers.slurm import add_slurm_to_agent
from stallwatch.service import http
from stallwatch.service.coordinator import build_store, open_coordinator
from stallwatch.service.process import prepare_grpcio, until_told_to_end
from stallwatch.service.security import agent_credentials
from stallwatch.service.sockets import private_folder, shared_api_socket
from stallwatch.settings.schema import AGENT_HTTP, Settings
from stallwatch.wire.endpoints import SYSTEM_SOCKET, CannotListen, user_folder, user_socket

log = logging.getLogger(__name__)

DRAIN_S = 30.0  # how long a stopping agent waits for its own coordinator to diagnose the jobs that have ended


class InProcessLink:
    """The link between an agent and a coordinator in the same process. It calls each from the other directly."""

    report_every_s = 1.0
    report_gap_s = 0.02
    connected = True

    def __init__(self, agent: Agent, coordinator: Coordinator) -> None:
        self._agent, self._coordinator = agent, coordinator
        self._node = coordinator.join(agent.name, self)

    async def report(self, report: NodeReport) -> None:
        self._coordinator.on_report(self._node, report)

    async def request(self, command: Command) -> Answer:
        return await always_answer(command, self._agent.commands.execute(command), self._agent.supervisor)


def build_agent(settings: Settings, clock: AwakeClock, supervisor: Supervisor) -> Agent:
    agent = Agent(settings.node or socket.gethostname(), clock, settings.sample_legacy_nccl, supervisor)
    faults = faults_file(settings.faults_folder, agent.name)
    agent.extensions += [GpuMonitor(agent, settings.gpu, faults), HealthChecks(agent, settings.checks)]
    add_kubernetes_to_agent(agent, settings.kubernetes)
    return agent


@contextlib.asynccontextmanager
async def open_agent(
    settings: Settings,
    path: Path,
    default_http: str | None = None,
    recover: bool = True,
    must_listen: bool = True,
    beside_job: bool = False,
    listener: socket.socket | None = None,
    shared_socket: Path | None = None,
) -> AsyncIterator[Agent]:
    """Runs an agent that accepts hooks at `path` until the block ends.

    It has a coordinator of its own, unless the settings name one. Jobs that have ended are diagnosed before it stops.
    `beside_job` says that this process shares standard error with the job.
    """
    clock, http_server = AwakeClock(), http.HttpServer(settings, default_http, must_listen)
    http_server.shared_socket = shared_socket
    agent = build_agent(settings, clock, http_server.supervisor)
    add_slurm_to_agent(agent, settings.slurm, beside_job)
    http_server.routes += [route for extension in agent.extensions for route in extension.routes()]
    with _shared_log(agent) if beside_job else contextlib.nullcontext() as job_log:
        if settings.coordinator:
            running = _with_remote_coordinator(settings, settings.coordinator, agent, http_server)
        else:
            running = _with_own_coordinator(settings, clock, agent, http_server, recover, job_log)
        async with server.serve(agent, path, listener), agent.supervisor.running(clock=clock.keep_running), running:
            yield agent
            await agent.drain()


@contextlib.contextmanager
def _shared_log(agent: Agent) -> Iterator[Console]:
    """Prints the messages for the job. It repeats the verdict last, as the launcher's own summary has buried it."""
    with contextlib.closing(Console(beside_job=True)) as console:
        agent.job_logs.write_own = console.say
        yield console
        for verdict in agent.root_causes.latest_verdicts.values():
            console.say(verdict)


@contextlib.asynccontextmanager
async def _with_own_coordinator(
    settings: Settings,
    clock: AwakeClock,
    agent: Agent,
    http_server: http.HttpServer,
    recover: bool,
    job_log: Console | None,
) -> AsyncIterator[None]:
    async with open_coordinator(settings, clock, http_server, recover, job_log) as coordinator:
        link = InProcessLink(agent, coordinator)
        http_server.sources.append(lambda: agent_metrics.collect(agent, link))
        async with http_server.serve(), agent.running(link):
            yield
            await link.report(agent.reporter.next_report())
            await coordinator.drain(DRAIN_S)


@contextlib.asynccontextmanager
async def _with_remote_coordinator(
    settings: Settings, address: str, agent: Agent, http_server: http.HttpServer
) -> AsyncIterator[None]:
    prepare_grpcio()
    from stallwatch.agent.uplink.cluster_agent import ClusterAgent

    async def refer_to_coordinator(request: web.Request) -> web.Response:
        advice = f"this agent reports to the coordinator at {address}; give its --http address"
        raise web.HTTPMisdirectedRequest(text=advice)

    cluster_agent = ClusterAgent(agent, settings, address, agent_credentials(settings, address), build_store(settings))
    http_server.routes += [*job_routes(cluster_agent.ask), web.route("*", "/{rest:.*}", refer_to_coordinator)]
    http_server.sources.append(lambda: agent_metrics.collect(agent, cluster_agent))
    async with http_server.serve(), cluster_agent.running():
        yield


def socket_path(settings: Settings) -> Path:
    """Where the agent accepts hooks. Raises CannotListen."""
    if settings.socket:
        return settings.socket
    if os.geteuid() == 0:
        return Path(SYSTEM_SOCKET)
    if private_folder() is None:
        raise CannotListen(f"{user_folder()} is not a private folder of this user; name a socket with --socket")
    return Path(user_socket())


async def serve_agent(settings: Settings) -> None:
    path = socket_path(settings)
    # In Kubernetes a uid is no person: the pods of different teams run under the same one.
    shared_socket = None if settings.kubernetes.enabled else shared_api_socket(path)
    async with open_agent(settings, path, AGENT_HTTP, shared_socket=shared_socket):
        kept = "dumps" if settings.coordinator else "incidents"
        log.info("listening for ranks on %s; %s go to %s", path, kept, settings.state_dir)
        await until_told_to_end()
