"""Real jobs that never hang, and are slow or drift apart. The rules themselves are tested on a fake clock."""

import pytest

from tests.scenarios import harness
from tests.scenarios.backends import GLOO, LEGACY_NCCL, NCCL2, ON_RIG

SCRIPT, FOR_EVER, ENOUGH_STEPS = "silent.py", 10**6, 400


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def start(folder, backend, name, steps, **variables):
    command = backend.command(SCRIPT, name, steps, ranks=3)
    return harness.start_run(folder, command, env=backend.environment(**variables))


@pytest.mark.parametrize(
    ("backend", "name", "kind", "rank", "says"),
    [
        (GLOO, "flipped_bit", "diverged", 1, "0.weight on rank 1 differs"),
        exhaustive(GLOO, "never_averaged", "diverged", None, "no collective of more than 1 element"),
        *(exhaustive(x, "other_rate", "diverged", 2, "0.02 on rank 2") for x in (GLOO, *ON_RIG)),
        *(exhaustive(x, "skipped_step", "diverged", 1, "number of optimizer steps") for x in (GLOO, *ON_RIG)),
        *(exhaustive(x, "other_order", "diverged", 2, "in mean_accuracy on rank 2") for x in (GLOO, NCCL2)),
        *(exhaustive(x, "turns_slower", "slow", None, "in log_everything") for x in (GLOO, *ON_RIG)),
        exhaustive(GLOO, "slow_in_turn", "slow", None, "in upload takes about"),
        exhaustive(GLOO, "slow_loader", "slow", None, "the data loader"),
        exhaustive(GLOO, "slow_checkpoints", "slow", None, "saving checkpoints"),
    ],
    ids=str,
)
def test_a_silent_fault_gets_its_warning_and_its_metric(tmp_path, backend, name, kind, rank, says):
    with start(tmp_path, backend, name, FOR_EVER) as run:
        (warning,) = run.until(lambda: [each for each in run.warnings(kind) if says in each["message"]])
        assert warning["rank"] == rank
        run.until(lambda: f"\nstallwatch_job_{kind}" in run.metrics())
        assert run.incidents() == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("backend", "name", "variables"),
    [
        *((GLOO, x, {}) for x in ("accumulation", "local_sgd", "join", "experts", "sharded", "sharded_optimizer")),
        *((x, name, {}) for x in (GLOO, *ON_RIG) for name in ("steady", "pipeline")),
        (GLOO, "flipped_bit", {"STALLWATCH_CHECK_REPLICAS": "off"}),
        (LEGACY_NCCL, "other_order", {}),  # its entries are not read without sample_legacy_nccl
    ],
    ids=str,
)
def test_no_warning(tmp_path, backend, name, variables):
    with start(tmp_path, backend, name, ENOUGH_STEPS, **variables) as run:
        assert (run.wait(), run.warnings(), run.incidents()) == (0, [], []), run.stderr
        assert "hook failed" not in run.stderr
        assert len(list(run.state.glob("step-times/*.json"))) == 1
