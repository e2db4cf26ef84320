"""The checks behind `stallwatch doctor`. Each one actually tries something that stallwatch depends on."""

import asyncio
from collections.abc import Iterator

from stallwatch.service.doctor.coordinator import check_coordinator
from stallwatch.service.doctor.gpus import check_gpus
from stallwatch.service.doctor.node import check_agent, check_ptrace, check_torch
from stallwatch.service.doctor.result import CheckResult
from stallwatch.settings.schema import Settings
from stallwatch.wire.endpoints import find_socket


def run_checks(settings: Settings) -> Iterator[CheckResult]:
    """Checks the hook, the Flight Recorder, the agent, ptrace, the coordinator and the GPUs, one after another."""
    yield from check_torch()
    yield asyncio.run(check_agent(str(settings.socket or find_socket())))
    yield asyncio.run(check_ptrace())
    yield check_coordinator(settings)
    yield from asyncio.run(check_gpus(settings.gpu))
