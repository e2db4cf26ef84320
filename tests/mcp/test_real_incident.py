"""From a real hang to the line that caused it, over stdio."""

import shutil
import subprocess
from pathlib import Path

from tests.mcp.agent import over_stdio
from tests.scenarios.harness import STALLWATCH, environment, line_of, start_run, torchrun

JOB = Path(__file__).parent / "jobs" / "metric_on_rank_zero.py"


def test_an_agent_gets_from_a_real_incident_to_the_guarding_line(tmp_path):
    project = tmp_path.resolve() / "project"
    project.mkdir()
    script = Path(shutil.copy(JOB, project / "train.py"))
    guard, gather, reduce = (line_of(JOB, f"# {marker}") for marker in ("guard", "culprit", "peers"))

    with start_run(tmp_path, torchrun(script, ranks=3)) as run:
        run.until(run.incidents)
        with over_stdio(project, "--state-dir", run.state, "--http", run.http) as agent:
            (job,) = agent.ask("list_jobs")["jobs"]
            assert [rank["rank"] for rank in agent.every("ranks", "list_jobs", job=job["id"], limit=2)] == [0, 1, 2]
            assert "no live jobs are called" in agent.refusal("list_jobs", job="../incidents")
            (listed,) = agent.ask("list_incidents", job=job["name"])["incidents"]
            assert (listed["cause"], listed["culprit_ranks"]) == ("mismatch", "0")
            incident = listed["id"]

            verdict = agent.ask("get_verdict", incident=incident)
            assert [(x["rank"], x["file"], x["line"]) for x in verdict["culprits"]] == [(0, str(script), gather)]
            (quote,) = verdict["quotes"]
            assert (quote["file"], quote["line"]) == (str(script), guard)

            rows = agent.ask("compare_ranks", incident=incident, around=1)["collectives"]
            assert [(x["collective"], x["ranks"], x["operation"], x["state"], x["line"]) for x in rows] == [
                (6, "0", "all_reduce", "done", reduce),
                (6, "1-2", "all_reduce", "done", reduce),
                (7, "0", "all_gather", "outstanding", gather),
                (7, "1-2", "all_reduce", "outstanding", reduce),
            ]
            stack = agent.ask("get_stacks", incident=incident)["stacks"][0]
            assert (stack["ranks"], stack["role"]) == ("0", "culprit")
            assert [frame["line"] for frame in stack["frames"] if frame.get("user_code")][:2] == [gather, guard + 1]
            assert "totals" in agent.ask("get_gpu_history", incident=incident)
            again = agent.ask("analyze_dumps", path=f"{verdict['folder']}/dumps")
            assert [(x["rank"], x["line"]) for x in again["culprits"]] == [(0, gather)]

            (finding,) = agent.ask("lint", path=".")["findings"]
            assert (finding["file"], finding["line"]) == (str(script), guard)
            script.write_text(script.read_text().replace("dist.get_rank() == 0 and ", ""))
            assert agent.ask("lint", path=".")["findings"] == []

            place = {"file": quote["file"], "line": quote["line"], "around": 0}
            ran, now = agent.ask("get_source", incident=incident, **place), agent.ask("get_source", **place)
            assert (ran["origin"], now["origin"]) == ("incident", "disk")
            assert ran["lines"][0]["text"].strip() == "if dist.get_rank() == 0 and step % 6 == 0:  # guard"
            assert now["lines"][0]["text"].strip() == "if step % 6 == 0:  # guard"

        def brief(*flags):
            command = [*STALLWATCH, "incidents", "show", incident, "--markdown", *flags]
            return subprocess.run(command, env=environment(), capture_output=True, text=True, check=True).stdout

        assert f">{guard:5} | " in brief("--state-dir", run.state)
        remote = brief("--http", run.http)
        assert f"train.py:{guard}" in remote
        assert "Only the verdict is shown" in remote
