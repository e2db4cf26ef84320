"""The tutorial's scripts do what its page says, and print what the manual quotes."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.scenarios import harness

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "examples/tutorial"
TUTORIAL = ROOT / "docs/tutorial.md"


def blocks_of(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def without_what_varies(verdict):
    """Leaves out the time to the proof, the host, the script's folder and the incident's folder."""
    verdict = re.sub(r"proven [\d.]+ s", "proven", verdict)
    verdict = re.sub(r" on \S+, at \S*/", " at ", verdict)
    return re.sub(r"\S*incidents/\S+", "FOLDER", verdict)


def job(script, *arguments):
    return harness.torchrun(SCRIPTS / script, *arguments, ranks=3)


def test_the_broken_job_gets_the_verdict_that_the_manual_quotes(tmp_path):
    with harness.start_run(tmp_path, job("train.py", "--bad-batch")) as run:
        run.until(lambda: "dumps from" in run.stderr)
        printed = without_what_varies(run.stderr)
    for page in (TUTORIAL, ROOT / "docs/how-to/read-a-verdict.md"):
        (quoted,) = blocks_of(page, "text")
        assert without_what_varies(quoted) in printed


@pytest.mark.parametrize("command", ["train.py", "fixed.py --bad-batch"])
@pytest.mark.slow
def test_the_healthy_and_the_fixed_job_finish(tmp_path, command):
    run = harness.run(tmp_path, job(*command.split()))
    assert (run.process.returncode, run.incidents(), run.warnings()) == (0, [], [])
    shown = f"$ stallwatch run -- torchrun --standalone --nproc-per-node 3 {command}\n{run.printed}"
    assert shown in blocks_of(TUTORIAL, "console")


def test_the_fix_on_the_page_is_the_only_change_in_the_fixed_script():
    loop, fix = blocks_of(TUTORIAL, "python")
    broken, fixed = ((SCRIPTS / name).read_text().partition("\n")[2] for name in ("train.py", "fixed.py"))
    assert loop in broken
    assert broken.replace("    is_bad = batch.isnan().any()\n", fix) == fixed


def test_lint_prints_what_the_manual_quotes():
    def lint(script):
        return subprocess.run([*harness.STALLWATCH, "lint", script], cwd=SCRIPTS, capture_output=True, text=True)

    shown = f"$ stallwatch lint train.py\n{lint('train.py').stdout}"
    assert shown in blocks_of(TUTORIAL, "console")
    assert shown in blocks_of(ROOT / "docs/how-to/lint.md", "console")
    assert lint("fixed.py").returncode == 0
