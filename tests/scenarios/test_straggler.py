"""How soon a straggler is named, and how rarely an equal rank is, are measured by benchmarks/stragglers.py."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from stallwatch.cli.app import app
from tests.scenarios import harness
from tests.scenarios.backends import GLOO, LEGACY_NCCL, NCCL2, ON_RIG

LINE = f"straggler.py:{harness.line_of('straggler.py')} in augment"
exhaustive = pytest.mark.exhaustive


def start(folder, backend, *arguments, **variables):
    command = backend.command("straggler.py", *arguments, ranks=3)
    return harness.start_run(folder, command, env=backend.environment(**variables))


def test_a_slow_rank_is_named_with_its_line_and_shows_in_a_profile(tmp_path):
    def command(*words):
        result = CliRunner().invoke(app, [*words, "--http", run.http])
        return result.exit_code, result.output

    with start(tmp_path, GLOO, "ddp", 0.15, 1.5) as run:
        (warning,) = run.until(lambda: run.warnings("straggler"))
        assert warning["rank"] == 2 and LINE in warning["message"]
        run.until(lambda: "\nstallwatch_rank_straggler_cost_ratio{" in run.metrics())
        run.until(lambda: "\nstallwatch_job_step_seconds{" in run.metrics())
        assert "(by the pattern of its collectives)" in command("status")[1]
        assert " a step" in harness.get(run.http, f"/jobs/{run.jobs()[0]['id']}")

        status, printed = command("profile", "straggler", "--seconds", "2s")
        assert status == 0 and "Rank 2 kept the others waiting" in printed and LINE in printed
        report = Path(printed.rpartition("Report: ")[2].strip())
        assert LINE in report.read_text()
        assert json.loads(report.with_name("profile.json").read_text())["slow_ranks"] == [2]
        assert command("profile", "straggler", "--seconds", "2h")[0] == 2
        assert run.incidents() == []


@exhaustive
@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
@pytest.mark.parametrize("backend", [GLOO, *ON_RIG], ids=str)
def test_a_rank_that_is_30_percent_slower_is_named(tmp_path, backend, layout):
    with start(tmp_path, backend, layout, 0.1, 0.3) as run:
        (warning,) = run.until(lambda: run.warnings("straggler"))
        assert warning["rank"] == 2 and LINE in warning["message"]


@exhaustive
@pytest.mark.parametrize("backend", [LEGACY_NCCL, NCCL2], ids=str)
def test_a_slow_gpu_is_named_where_timing_is_on(tmp_path, backend):
    variables = {"RIG_SLOW": "1:10", "TORCH_NCCL_ENABLE_TIMING": 1, "STALLWATCH_SAMPLE_LEGACY_NCCL": "true"}
    with start(tmp_path, backend, "ddp", 0.05, 0, **variables) as run:
        (warning,) = run.until(lambda: run.warnings("straggler"))
        assert warning["rank"] == 1 and "Its GPU is slow" in warning["message"]
