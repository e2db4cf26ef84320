"""The examples of broken jobs, their repaired twins, and the checks of a live job."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.scenarios import harness

EXAMPLES = Path(__file__).parents[2] / "examples" / "checks"


def warnings_of(run):
    # On a loaded machine a rank can really be a straggler.
    return [warning for warning in run.warnings() if warning["kind"] != "straggler"]


def run_example(folder, name, *arguments):
    return harness.run(folder, harness.torchrun(EXAMPLES / f"{name}.py", *arguments), "--on-incident", "abort")


def test_an_overflow_into_nan(tmp_path):
    run = run_example(tmp_path, "overflowing_confidence")
    (warning,) = warnings_of(run)
    assert (run.process.returncode, warning["kind"]) == (0, "probe_failed")
    assert "non-finite at $.confidence" in warning["message"]


def test_a_wrapped_index(tmp_path):
    run = run_example(tmp_path, "wrapped_index")
    length, wrap = sorted(warnings_of(run), key=lambda warning: "wrap-around" in warning["message"])
    assert (run.process.returncode, length["kind"], length["rank"]) == (0, "data_contract", 1)
    assert "not 8,193" in length["message"]
    assert "likely an integer wrap-around" in wrap["message"]


def test_a_validation_limit_inside_a_global_batch(tmp_path):
    run = run_example(tmp_path, "validation_limit")
    (warning,) = warnings_of(run)
    assert warning["kind"] == "data_contract"
    assert "nearest multiple is 8" in warning["message"]
    assert run.incidents()[0]["reason"] == "data_imbalance"


def test_samples_dropped_on_one_rank(tmp_path):
    run = run_example(tmp_path, "dropped_samples")
    (warning,) = warnings_of(run)
    assert warning["kind"] == "uneven_data"
    assert "27 batches on rank 1" in warning["message"]
    incident = run.incidents()[0]
    assert incident["reason"] == "data_imbalance"
    assert "(12 samples skipped)" in json.dumps(incident)
    assert run.stderr.index(warning["message"]) < run.stderr.index("cannot continue")


@pytest.mark.parametrize("name", ["overflowing_confidence", "wrapped_index", "validation_limit", "dropped_samples"])
def test_the_repaired_twin_gives_no_warning(tmp_path, name):
    run = run_example(tmp_path, name, "--repaired")
    assert (run.process.returncode, warnings_of(run), run.incidents()) == (0, [], [])
    assert "unwatched" not in run.stderr


def test_a_live_job(tmp_path):
    with harness.start_run(tmp_path, harness.torchrun("checks_live.py", tmp_path)) as run:

        def probe(name):
            command = [*harness.STALLWATCH, "probe", name, "--http", run.http, "--wait", "80"]
            done = subprocess.run(command, env=harness.environment(), capture_output=True, text=True)
            return done.returncode, done.stdout.partition("\n")[2] + done.stderr

        run.until(lambda: run.metrics().count("stallwatch_probe_pass_ratio{") == 4)
        assert probe("answer") == (0, "  rank 0: passed\n  rank 1: passed\n")
        (tmp_path / "overconfident").touch()
        failure = 'schema at $.confidence: it breaks "maximum": 1. Excerpt: 1.5'
        assert probe("answer") == (1, f"  rank 0: passed\n  rank 1: {failure}\n")
        assert probe("total")[1].count("refused: it calls collectives") == 2
        assert "known probes: answer, total" in probe("anwser")[1]
        (tmp_path / "end").touch()
        assert run.wait() == 0

    switched_off, failed = run.warnings("probe_failed")
    nan = run.warnings("non_finite")[-1]  # if rank 1's report is late, rank 0's gradients are reported first
    assert "'total' is switched off" in switched_off["message"]
    assert (failed["kind"], failed["rank"], failed["message"].endswith(failure)) == ("probe_failed", 1, True)
    assert (nan["kind"], nan["rank"]) == ("non_finite", 1)
    assert "at step 7" in nan["message"]
    assert not run.incidents()
