"""The bugs that newcomers write, planted in a healthy script. The terminal must quote the line to fix."""

import re
import sys

import pytest

from tests.scenarios.harness import JOBS, environment, free_port, run

# For each bug: the text that it is put in front of, its lines, the culprit, and the line to quote.
BUGS = {
    "reduce_on_the_master": (
        '        print(f"iter',
        "        dist.all_reduce(loss.detach())\n",
        0,
        "if iter_num % log_interval == 0 and master_process:",
    ),
    "skip_a_loss_spike": ("    loss.backward()", "    if loss.item() > 3:\n        continue\n", 1, "continue"),
    "stop_on_the_master": ("        if val_loss < best", "        if val_loss < 2:\n            break\n", 0, "break"),
    "inner_guard": (
        "    time.sleep",
        "    if iter_num == 20:\n        if ddp_rank == 0:\n            dist.barrier()\n",
        0,
        "if ddp_rank == 0:",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "reduce_on_the_master" else [pytest.mark.exhaustive]) for x in BUGS]
)
def test_the_line_to_fix_is_quoted(tmp_path, name):
    before, bug, culprit, line = BUGS[name]
    source = (JOBS / "small_trainer.py").read_text().replace(before, bug + before)
    (script := tmp_path / "train.py").write_text(source)
    start = source[: source.index(bug)].count("\n")
    number = [each.strip() for each in source.splitlines()].index(line, start - 1) + 1

    # Gloo may abort one rank, and torchrun could then kill the other before it is read. Like srun, the shell does not.
    command = ["sh", "-c", 'RANK=0 "$@" & RANK=1 "$@"; wait', "sh", sys.executable, script]
    env = environment(WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port())
    watcher = run(tmp_path, command, "--stall-after", "5", "--on-incident", "abort", env=env)
    [incident] = watcher.incidents()
    assert [each["rank"] for each in incident["culprits"]] == [culprit], watcher.stderr
    assert re.search(rf"train\.py:{number} +{re.escape(line)}", watcher.stderr), watcher.stderr
    assert number in [quote["line"] for quote in incident["quotes"][:2]], watcher.stderr
