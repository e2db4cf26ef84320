"""Runs one scenario of the table as a real job, and checks what stallwatch says of it."""

import os
from pathlib import Path

import pytest

from tests.recordings import recorder
from tests.scenarios.harness import JOBS, line_of, start_run


def may_trace_siblings():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return os.geteuid() == 0 or not scope.exists() or scope.read_text().strip() == "0"


def run_scenario(folder, scenario, backend):
    if scenario.needs_ptrace and not may_trace_siblings():
        pytest.skip("kernel.yama.ptrace_scope keeps py-spy from reading a rank")
    command = backend.command(scenario.script, scenario.function or scenario.name, folder, ranks=scenario.ranks)
    stall_after = backend.stall_after + scenario.extra_patience_s
    env = backend.environment(LONG_S=stall_after + 3, **scenario.variables)
    flags = ("--stall-after", stall_after, "--on-incident", "abort")
    with start_run(folder, command, *flags, env=env, program=recorder.program(backend, scenario)) as watcher:
        watcher.wait()
    return watcher


def check(watcher, scenario):
    incidents, said = watcher.incidents(), watcher.stderr
    assert "the hook failed" not in said
    if not scenario.cause:
        assert (incidents, watcher.process.returncode) == ([], 0), said
        return
    found = [(x["cause"], x["reason"], tuple(each["rank"] for each in x["culprits"]), x["proven"]) for x in incidents]
    assert found == [(scenario.cause, scenario.reason, scenario.culprits, scenario.proven)], said
    assert scenario.words in said
    [incident] = incidents
    if scenario.has_line and scenario.culprits:
        places = {(x["file"], x["line"]) for x in incident["culprits"]}
        assert places == {(str(JOBS / scenario.script), line_of(scenario.script, scenario.marker))}, said
    dumps = list(watcher.folder_of(incident).glob("dumps/trace_*"))
    assert len(dumps) + len(incident["missing_dumps"]) == scenario.ranks
    assert len(dumps) >= (scenario.ranks if scenario.dumps is None else scenario.dumps), said
    for missing in incident["missing_dumps"] if scenario.no_dump_because else ():
        assert missing["reason"] == scenario.no_dump_because
        assert f"rank {missing['rank']}: {scenario.no_dump_because}" in said
