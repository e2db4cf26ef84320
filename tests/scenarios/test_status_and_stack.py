"""`status`, `stack` and `dump` on real jobs, from real agents, as real users."""

import contextlib
import signal
import subprocess

import pytest
from typer.testing import CliRunner

from stallwatch.cli.app import app
from stallwatch.service import client
from stallwatch.service.sockets import api_sockets, shared_api_socket
from stallwatch.settings.schema import Settings
from tests.scenarios.backends import GLOO, ON_RIG
from tests.scenarios.harness import (
    JOBS,
    STALLWATCH,
    Started,
    Watcher,
    free_port,
    get,
    line_of,
    socket_path,
    start_agent,
    start_run,
)
from tests.support.users import ALICE, BOB, as_user, python_for_others

pytestmark = pytest.mark.slow
SCRIPT = "looked_at.py"
ASLEEP, HOLDS = (f"{SCRIPT}:{line_of(SCRIPT, marker)} in <module>" for marker in ("# asleep", "# holds the GIL"))


def command_of(uid, path, *words):
    """Runs a command that has only STALLWATCH_SOCKET to find the agent by. Returns its status and all its output."""
    command, options = [python_for_others(), "-m", "stallwatch", *words], as_user(uid, STALLWATCH_SOCKET=path)
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    return done.returncode, done.stdout + done.stderr


def job_on(watcher, ranks, **facts):
    def found():
        return [job for job in watcher.jobs() if {"watched_ranks": ranks, **facts}.items() <= job.items()]

    return watcher.until(found)[0]


def test_a_user_looks_at_their_job_from_any_node_and_another_user_cannot(tmp_path, monkeypatch):
    python, address, port = python_for_others(), f"127.0.0.1:{free_port()}", free_port()
    with contextlib.ExitStack() as stack:
        paths = [stack.enter_context(socket_path()) for _ in "ab"]
        monkeypatch.setenv("STALLWATCH_TMPDIR", str(paths[1].parent))  # without the sockets that other tests left
        coordinator = stack.enter_context(Watcher("coordinator", ["--listen", address], tmp_path, "coordinator"))
        agents = []
        for number, path in enumerate(paths):
            path.parent.chmod(0o1777)
            flags = "--coordinator", address, "--node", f"node-{number}"
            agents.append(stack.enter_context(start_agent(tmp_path, path, *flags, name=f"agent-{number}")))
        folder, ranks = paths[0].parent, []
        for rank, path in enumerate((paths[0], paths[0], paths[1])):
            variables = {"RANK": rank, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            options = as_user(ALICE, STALLWATCH=1, STALLWATCH_SOCKET=path, STALLWATCH_JOB="private", **variables)
            ranks.append(stack.enter_context(Started([python, JOBS / SCRIPT, folder], tmp_path, f"{rank}", **options)))
        job_id = job_on(agents[1], 3, state="progressing")["id"]
        agents[1].until(lambda: agents[1].jobs()[0]["warnings"])

        status, text = command_of(ALICE, paths[1], "status")
        assert (status, "3 of 3 ranks watched, with warnings (non_finite)" in text) == (0, True), text
        assert text.count("node-0") >= 2
        assert command_of(BOB, paths[1], "status", "--json") == (0, '{\n "jobs": []\n}\n')
        for words in (["stack", job_id], ["dump", job_id, "--force", "--http", agents[0].http]):
            status, text = command_of(BOB, paths[0], *words)
            assert (status, "(your live jobs: none)" in text) == (1, True), text
        assert command_of(ALICE, paths[1], "dump", "private", "--force")[0] == 0
        assert f"uid {ALICE} forced a dump of job private" in agents[1].stderr
        assert f"uid {ALICE}, through the agent on node-1, forced a dump of job private" in coordinator.stderr
        assert f"uid {BOB}" not in agents[0].stderr + coordinator.stderr
        # Root reaches the coordinator through three sockets here.
        assert (len(api_sockets()), CliRunner().invoke(app, ["status"]).output.count(f"({job_id})")) == (3, 1)
        assert CliRunner().invoke(app, ["dump", job_id]).output.count("Snapshot of job") == 1
        assert len(list((coordinator.state / "snapshots").iterdir())) == 2
        # Root in a container has only the shared socket.
        shared = client._UnixConnection(shared_api_socket(paths[0]))
        assert client._ask(shared, "", "GET", "/api/jobs", {})["jobs"] == []

        (folder / "hold").touch()
        job_on(agents[0], 3, state="suspect", state_detail="no heartbeat from 1 rank")
        ranks[0].process.send_signal(signal.SIGSTOP)
        agents[0].until(lambda: agents[0].jobs()[0]["ranks"][0]["state"] == "stopped")
        agents[0].until(lambda: agents[0].jobs()[0]["ranks"][2]["place"]["current"])
        text = command_of(ALICE, paths[0], "status")[1]
        assert ("progressing" in text, text.count(ASLEEP), text.count(HOLDS)) == (False, 2, 1), text
        text = command_of(ALICE, paths[0], "stack", "private")[1]
        assert [line for line in text.splitlines() if line.startswith("rank")] == [
            f"rank 0 at {ASLEEP} (its process is stopped)",
            f"rank 1 at {ASLEEP}",
            f"rank 2 at {HOLDS} (native code holds its GIL)",
        ]

        coordinator.kill()
        status, text = command_of(ALICE, paths[0], "status")
        assert (status, f"cannot reach its coordinator at {address}" in text) == (1, True), text


@pytest.mark.parametrize("backend", [GLOO, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ON_RIG)], ids=str)
@pytest.mark.parametrize("order", ["sleep", pytest.param("stop", marks=pytest.mark.exhaustive)])
def test_stacks_are_read_from_a_moving_job_without_harm_and_a_sleeping_job_is_not_progressing(tmp_path, backend, order):
    def stacks():
        return client.post_to_job(Settings(http=run.http), "looked_at", "stack")[0]["stacks"]

    with start_run(tmp_path, backend.command(SCRIPT, tmp_path), env=backend.environment()) as run:
        job_on(run, 2, state="progressing")
        run.until(lambda: run.jobs()[0]["warnings"])
        for _ in range(100):
            found = stacks()
            assert sorted(rank for shared in found for rank in shared["ranks"]) == [0, 1]
            assert all(shared["current"] and shared["frames"][-1]["file"].endswith(SCRIPT) for shared in found)
        (tmp_path / order).touch()
        if order == "stop":
            assert (run.wait(), sorted(run.printed.splitlines())) == (0, ["rank 0 mean 3.0", "rank 1 mean 3.0"])
        else:
            job = job_on(run, 2, state="suspect", state_detail="no rank shows a sign of work")
            assert all('<span class="suspect">' in get(run.http, path) for path in ("/", f"/jobs/{job['id']}"))
            text = subprocess.check_output([*STALLWATCH, "stack", "looked_at", "--http", run.http], text=True)
            assert f"ranks 0-1 at {ASLEEP}\n" in text
        assert run.incidents() == []
