"""The life of incidents and warnings under real jobs."""

import json
import re
import subprocess

from tests.scenarios.harness import (
    STALLWATCH,
    Started,
    environment,
    free_port,
    hooked,
    run,
    socket_path,
    start_agent,
    start_run,
    torchrun,
)


def cli(*arguments):
    return subprocess.check_output([*STALLWATCH, *map(str, arguments)], env=environment(), text=True)


def metric(text, name, labels=""):
    return [float(value) for value in re.findall(rf"^stallwatch_{name}{{[^}}]*{labels}[^}}]*}} (\S+)$", text, re.M)]


def test_a_stall_resolves_and_the_next_one_is_a_new_incident(tmp_path):
    with start_run(tmp_path, torchrun("faults.py", "stalls_twice", tmp_path), "--stall-after", "3") as watcher:
        watcher.until(watcher.incidents)
        metrics = watcher.metrics()
        assert metric(metrics, "rank_up") == [1, 1]
        assert metric(metrics, "rank_sequence_lag", 'rank="1"') == [1]
        assert metric(metrics, "job_stall_seconds")[0] >= 3
        assert 0 < metric(metrics, "job_timeout_left_seconds")[0] < 1800
        assert metric(metrics, "incident_open", 'culprits="1"') == [1]
        assert "incident, 2 of 2 ranks watched" in cli("status", "--http", watcher.http)

        (tmp_path / "first").touch()
        watcher.until(lambda: len(watcher.incidents()) == 2)
        assert [x["status"] for x in watcher.incidents()] == ["resolved", "open"]
        (tmp_path / "second").touch()
        assert watcher.wait() == 0
    assert [(x["status"], x["culprits"][0]["rank"]) for x in watcher.incidents()] == [("resolved", 1)] * 2
    assert cli("incidents", "--state-dir", watcher.state).count("resolved") == 2


def test_a_working_rank_is_warned_of_at_half_the_timeout_and_reported_before_it(tmp_path):
    watcher = run(tmp_path, torchrun("faults.py", "busy_past_its_timeout"), "--stall-after", "5")
    [warning] = watcher.warnings("near_timeout")
    assert warning["rank"] == 1
    assert len(list(watcher.state.glob("snapshots/*/dumps/trace_*"))) == 2
    [incident] = watcher.incidents()
    assert (incident["cause"], incident["culprits"][0]["rank"], incident["status"]) == ("stalled", 1, "open")
    assert "The job may only be slow" in incident["notes"][0]


def test_a_job_that_is_quiet_everywhere_gets_a_warning_and_survives_a_dump(tmp_path):
    # An idle job gets an incident after four times this threshold, so the commands below have over 20 s.
    with start_run(tmp_path, torchrun("faults.py", "all_quiet", tmp_path), "--stall-after", "8") as watcher:
        watcher.until(lambda: any("in wait_for" in x["message"] for x in watcher.warnings("no_progress")))
        assert [x["world_size"] for x in json.loads(cli("status", "--json", "--http", watcher.http))["jobs"]] == [2]
        assert "dumps from 2 of 2 ranks" in cli("dump", "faults", "--http", watcher.http)
        (tmp_path / "go").touch()
        assert watcher.wait() == 0
    assert not watcher.incidents()


def test_abort_leads_to_a_restart_with_clean_state(tmp_path):
    options = ("--standalone", "--local-addr", "127.0.0.1", "--max-restarts", "1")
    watcher = run(tmp_path, torchrun("restarted.py", options=options), "--on-incident", "abort")
    assert [x["cause"] for x in watcher.incidents()] == ["mismatch"], watcher.stderr
    assert watcher.process.returncode == 0


def test_two_jobs_with_the_default_run_id_stay_apart_and_their_series_go_away(tmp_path):
    def start(name, script, *arguments):
        options = ("--master-addr", "127.0.0.1", "--master-port", str(free_port()))
        return Started(torchrun(script, *arguments, options=options), tmp_path, name, hooked(path))

    with socket_path() as path, start_agent(tmp_path, path) as agent:
        with start("healthy", "endless.py") as healthy, start("faulty", "faults.py", "two_opinions") as faulty:
            agent.until(lambda: agent.incidents() and [x["watched_ranks"] for x in agent.jobs()] == [2, 2])
            for job in (healthy, faulty):
                job.process.terminate()
                job.wait()
        # The first stays for two minutes more, and the second is a counter.
        lasting = {("stallwatch_incident_recent", "faults"), ("stallwatch_lost_gpu_seconds_total", "faults")}
        series = re.compile(r'^(\w+)\{.*job_name="(\w*)"', re.MULTILINE)
        agent.until(lambda: set(series.findall(agent.metrics())) == lasting)
        assert [(x["job"], x["cause"]) for x in agent.incidents()] == [("faults", "mismatch")]
