"""A real coordinator in the test's own event loop, on loopback."""

import asyncio
import contextlib
import functools
import time
from dataclasses import dataclass

import aiohttp

from stallwatch.service.coordinator import open_coordinator
from stallwatch.service.process import prepare_grpcio

prepare_grpcio()

from stallwatch.coordinator import rpc as server  # noqa: E402
from stallwatch.coordinator.core import Coordinator  # noqa: E402
from stallwatch.coordinator.monitor.states import State  # noqa: E402
from stallwatch.service.http import HttpServer  # noqa: E402
from stallwatch.service.security import coordinator_credentials  # noqa: E402
from stallwatch.settings.schema import Settings  # noqa: E402
from tests.scenarios.harness import PATIENCE_S, free_port  # noqa: E402
from tests.support.simulated_nodes import Node  # noqa: E402


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **options):
        asyncio.run(test(*arguments, **options))

    return run


async def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        await asyncio.sleep(0.02)
    return value


@dataclass
class Rig:
    coordinator: Coordinator
    address: str
    http: str

    def nodes(self, job, *credentials):
        return [Node(job, index, self.address, *credentials) for index in range(job.nodes)]

    async def monitor_of(self, job, ranks=None):
        def found():
            for monitor in self.coordinator.find(job.id):
                is_watching = monitor.machine.state is not State.WAITING_FOR_NODES
                if is_watching and monitor.job.summary(self.coordinator.now()).reachable == (ranks or job.size):
                    return monitor
            return None

        return await until(found)

    async def incident_of(self, job):
        """The JSON of the job's incident, once its evidence is saved."""
        repository = self.coordinator.incidents.repository

        def saved():
            records = (monitor.incident for monitor in self.coordinator.find(job.id))
            return next((each for each in records if each and each.id not in repository.pending), None)

        record = await until(saved)
        await repository.flush()
        return record.to_json()

    @property
    def records(self):
        return list(self.coordinator.incidents.repository.records.values())

    async def ask(self, path, method="GET", **headers):
        url = f"http://{self.http}{path}"
        async with aiohttp.ClientSession() as session, session.request(method, url, headers=headers) as reply:
            return reply.status, await reply.text(errors="replace")


@contextlib.asynccontextmanager
async def coordinator_in(folder, **chosen):
    port = free_port()
    settings = Settings(
        **{"state_dir": folder / "state", "listen": "127.0.0.1:0", "http": f"127.0.0.1:{port}", **chosen}
    )
    site = HttpServer(settings)
    async with (
        open_coordinator(settings, time.monotonic, site) as coordinator,
        server.serve(
            coordinator, settings.listen, coordinator_credentials(settings), bool(settings.http_token_file)
        ) as bound,
        site.serve(),
    ):
        yield Rig(coordinator, f"127.0.0.1:{bound}", f"127.0.0.1:{port}")
