"""The real extension and its worker on a node whose ranks and clock the test controls."""

import asyncio
import functools
import json
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from stallwatch.agent.extension import RankInfo
from stallwatch.agent.health import HealthChecks
from stallwatch.model.checks import TOPIC, ProbeRun
from stallwatch.model.queries import Caller
from stallwatch.settings.checks import CheckSettings
from stallwatch.wire.callers import CALLER

SCHEMA = {"type": "object", "required": ["confidence"], "properties": {"confidence": {"type": "number", "maximum": 1}}}
GOOD, NAN = '{"confidence": 0.5}', '{"confidence": NaN}'


def ranks_of(job, count, world_size=None):
    return [RankInfo(f"{job}-{rank}", job, f"{job}-id", rank, world_size or count) for rank in range(count)]


def run_of(output, step=1, schema=SCHEMA, probe="answer", **fields):
    return ProbeRun(probe, step, 0.2, json.dumps(schema), output, **fields)


class Rig:
    name = "node"

    def __init__(self, **settings):
        self.time = 0.0
        self.ranks = ranks_of("sft", 2)
        self.warnings = []
        self.requests = []
        self.checks = HealthChecks(self, CheckSettings(**settings))

    def now(self):
        return self.time

    def live_ranks(self):
        return self.ranks

    def warn(self, kind, message, rank=None):
        self.warnings.append((kind.value, rank.rank, message))

    def send_to_hook(self, process, topic, payload):
        self.requests.append((process, json.loads(payload)))

    def send(self, rank, *records):
        self.checks.on_hook_message(
            self.ranks[rank], TOPIC, "".join(json.dumps(asdict(r)) + "\n" for r in records).encode()
        )

    def metric(self, name, **labels):
        samples = [sample for family in self.checks.collect() for sample in family.samples]
        return [sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()]

    @asynccontextmanager
    async def running(self):
        """Yields a client of its routes."""
        CALLER.set(Caller(sees_all=True))
        app = web.Application()
        app.add_routes(self.checks.routes())
        task = asyncio.ensure_future(self.checks.run())
        try:
            async with TestClient(TestServer(app)) as client:
                yield client
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run
