"""Connects the health checks to the agent: takes the ranks' records, and gives warnings, metrics and routes."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client.metrics_core import Metric

from stallwatch.agent.extension import Extension, ExtensionHost, RankInfo
from stallwatch.agent.health.job import NO_RANK, JobChecks, describe
from stallwatch.agent.health.metrics import check_metrics
from stallwatch.agent.health.on_demand import OnDemandRuns, Reply, send_request
from stallwatch.agent.health.records import read_records
from stallwatch.agent.health.validator import Validator
from stallwatch.model.checks import (
    TOPIC,
    BadNumber,
    Breach,
    Outcome,
    ProbeRefusal,
    ProbeRun,
    ProbeState,
    Request,
    Result,
)
from stallwatch.model.spelling import parse_duration
from stallwatch.model.text import printable
from stallwatch.settings.checks import CheckSettings, Endpoint
from stallwatch.wire.callers import CALLER

TICK_S = 1.0
DRAIN_S = 10.0
MAX_WAIT_S = 600.0


class HealthChecks(Extension):
    """The agent extension for the health checks of all jobs on the node."""

    name = "checks"

    def __init__(self, node: ExtensionHost, settings: CheckSettings) -> None:
        self._node = node
        self._settings = settings
        self._jobs: dict[str, JobChecks] = {}
        self._endpoint_job_ids: set[str] = set()  # made-up ids for endpoints that name no job
        self._asked_for_probes: set[RankInfo] = set()
        self._validator = Validator(settings.validation_seconds)
        self._on_demand = OnDemandRuns(node)

    async def run(self) -> None:
        work = [self._validator.run(), self._keep_ticking(), *map(self._probe_endpoint, self._settings.endpoints)]
        tasks = [asyncio.ensure_future(part) for part in work]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def drain(self) -> None:
        for job in self._jobs.values():
            job.report_bad_number(at_once=True)
        with suppress(asyncio.TimeoutError):  # a backlog of slow validations must not hold up the exit
            await asyncio.wait_for(self._validator.finish(), DRAIN_S + self._settings.validation_seconds)

    def collect(self) -> Iterable[Metric]:
        present = self._present_job_ids()
        return check_metrics(job for job in self._jobs.values() if job.id in present)

    def routes(self) -> Iterable[web.RouteDef]:
        return [web.get("/checks/health/{job:.+}", self._serve_health), web.post("/checks/probe", self._serve_probe)]

    def on_hook_message(self, rank: RankInfo, topic: str, payload: bytes) -> None:
        if topic != TOPIC:
            return
        for record in read_records(payload):
            job = self._job(rank)
            match record:
                case ProbeRun():
                    self._validate(rank, record)
                case ProbeState():
                    job.add_state(rank, record)
                case ProbeRefusal():
                    reply = Reply("refused", f"refused: {printable(record.reason, 200)}")
                    self._on_demand.answer(record.request, rank, reply)
                case BadNumber():
                    job.add_number(rank, record)
                case Breach():
                    job.add_breach(rank, record)

    def tick(self) -> None:
        """Sends the warnings that are due, forgets jobs that have ended, and asks new ranks which probes they have."""
        present = self._present_job_ids()
        for job in list(self._jobs.values()):
            job.report_bad_number(at_once=job.id not in present)
            if job.id not in present and not self._validator.is_busy_with(job.id):
                del self._jobs[job.id]
        live = set(self._node.live_ranks())
        # A rank may have declared its probes before this agent started, or while it was part of an earlier job.
        for rank in live - self._asked_for_probes:
            send_request(self._node, rank, Request())
        self._asked_for_probes = live

    async def _keep_ticking(self) -> None:
        while True:
            self.tick()
            await asyncio.sleep(TICK_S)

    def _present_job_ids(self) -> set[str]:
        return {rank.job_id for rank in self._node.live_ranks()} | self._endpoint_job_ids

    def _ranks_of(self, job: str) -> list[RankInfo]:
        return [rank for rank in self._node.live_ranks() if job in (rank.job, rank.job_id)]

    def _job(self, rank: RankInfo) -> JobChecks:
        if rank.job_id not in self._jobs:
            self._jobs[rank.job_id] = JobChecks(rank, self._node, self._settings)
        return self._jobs[rank.job_id]

    def _validate(self, rank: RankInfo, run: ProbeRun) -> None:
        if run.failure:
            self._record_outcome(rank, run, run.failure)
        elif self._job(rank).probe(run.probe):
            self._validator.submit(rank.job_id, run.schema, run.output, partial(self._record_outcome, rank, run))

    def _record_outcome(self, rank: RankInfo, run: ProbeRun, outcome: Outcome | None) -> None:
        self._job(rank).add_outcome(rank, run, outcome)
        for request in run.requests:
            if outcome is None:
                reply = Reply("unjudged", "the agent could not validate the output")
            else:
                reply = Reply(outcome.result.value, describe(outcome, self._settings.excerpts))
            self._on_demand.answer(request, rank, reply)

    async def _probe_endpoint(self, endpoint: Endpoint) -> None:
        from stallwatch.agent.health.endpoints import EndpointProbe

        probe = EndpointProbe(endpoint)
        while True:
            owner = self._owner(endpoint)
            if owner is None:
                probe.reset()
                await asyncio.sleep(min(TICK_S, endpoint.every_seconds))
                continue
            self._job(owner).probe(endpoint.name)
            run = await probe.run(self._node.now())
            if run and owner.job_id in self._present_job_ids():  # ignore a server that ended with its job
                self._validate(owner, run)
            await asyncio.sleep(endpoint.every_seconds)

    def _owner(self, endpoint: Endpoint) -> RankInfo | None:
        """The job for which an endpoint's results count. None while the endpoint's job has no rank on this node."""
        if endpoint.job is not None:
            return next((replace(rank, rank=NO_RANK) for rank in self._ranks_of(endpoint.job)), None)
        owner = RankInfo("", printable(endpoint.name), f"endpoint-{printable(endpoint.name)}", NO_RANK, 0)
        self._endpoint_job_ids.add(owner.job_id)
        return owner

    async def _serve_health(self, request: web.Request) -> web.Response:
        wanted, caller = request.match_info["job"], CALLER.get()
        jobs = {rank.job_id: self._job(rank) for rank in self._ranks_of(wanted) if caller.may_see(rank.owner_uid)}
        endpoint_ids = self._endpoint_job_ids if caller.sees_all else set()
        jobs |= {key: job for key, job in self._jobs.items() if key in endpoint_ids and wanted in (job.name, key)}
        if not jobs:
            return _error(404, f"no job {printable(wanted, 100)!r} has a rank on this node")
        if len(jobs) > 1:
            return _error(409, f"several jobs have that name; give one of the ids {', '.join(sorted(jobs))}")
        health = jobs.popitem()[1].health()
        return web.json_response(health, status=200 if health["healthy"] else 503)

    async def _serve_probe(self, request: web.Request) -> web.Response:
        name, job = request.query.get("name", ""), request.query.get("job", "")
        try:
            wait_s = parse_duration(request.query.get("wait", "20"))
        except ValueError:
            wait_s = -1
        if not 0 <= wait_s <= MAX_WAIT_S:
            return _error(400, f"wait must be from 0 to {MAX_WAIT_S:g} seconds")
        candidates = self._ranks_of(job) if job else self._node.live_ranks()
        candidates = [rank for rank in candidates if CALLER.get().may_see(rank.owner_uid)]
        ranks = sorted((rank for rank in candidates if name in self._probe_names(rank)), key=lambda rank: rank.rank)
        if not ranks:
            known = ", ".join(sorted({probe for rank in candidates for probe in self._probe_names(rank)})) or "none"
            whose = f"of job {printable(job, 100)!r} " if job else ""
            return _error(
                404, f"no rank {whose}on this node has a probe {printable(name, 100)!r}; known probes: {known}"
            )
        if len(job_ids := sorted({rank.job_id for rank in ranks})) > 1:
            return _error(409, f"several jobs have that probe; choose one of {', '.join(job_ids)} with --job")
        if self._on_demand.is_full:
            return _error(429, "too many on-demand probes are waiting for results; try again later")
        replies = await self._on_demand.ask(name, ranks, wait_s)
        answers: list[dict[str, Any]] = [
            {"rank": rank.rank, **asdict(reply)} for rank, reply in zip(ranks, replies, strict=True)
        ]
        passed = all(reply.result == Result.PASSED for reply in replies)
        return web.json_response({"job": ranks[0].job, "job_id": job_ids[0], "passed": passed, "ranks": answers})

    def _probe_names(self, rank: RankInfo) -> list[str]:
        job = self._jobs.get(rank.job_id)
        return [name for name, tally in job.probes.items() if rank.rank in tally.ranks] if job else []


def _error(status: int, message: str) -> web.Response:
    return web.Response(text=message, status=status)
