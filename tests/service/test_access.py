"""Without a token, each local user sees only what is theirs. The users are real, and the nodes are simulated."""

import asyncio
import json
import os
import socket
import subprocess

import pytest

from stallwatch.coordinator.jobs.attempt import AgentConnection, JobAttempt, RankProcess
from stallwatch.coordinator.web.routes import site_routes
from stallwatch.model.cluster import RankIdentity
from stallwatch.model.incident import JobWarning
from stallwatch.model.vocabulary import WarningKind
from stallwatch.service import sockets
from stallwatch.wire.callers import tcp_client_uid
from tests.scenarios.harness import Watcher, socket_path
from tests.support.certificates import token
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, joined
from tests.support.users import ALICE, BOB, as_user, ask_as, python_for_others


def every_request(rig, job, incident, snapshot):
    """One for each route, so that a new route is tested without being listed here."""
    routes = [x for x in site_routes(rig.coordinator, None, None) if not x.path.endswith(("/", ".js")) or x.path == "/"]
    return [(x.method, x.path.format(job=job.id, incident=snapshot if "snap" in x.path else incident)) for x in routes]


def names_in(answer):
    return [job["name"] for job in json.loads(answer[1])["jobs"]]


@pytest.mark.slow
@in_loop
async def test_every_route_shows_a_job_to_its_owner_and_root_and_to_nobody_else(tmp_path):
    job = Job("secret-plan", stall_after=0.5, owner_uid=ALICE)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        rig.coordinator.warnings.add(JobWarning(WarningKind.NON_FINITE, "loss is NaN", job.name, job.id, 0, ALICE))
        job.strike("stalled", 1)
        incident = (await rig.incident_of(job))["id"]
        snapshot = (await rig.coordinator.find(job.id)[0].snapshot(force=True)).record.id
        requests = every_request(rig, job, incident, snapshot)
        claims = {"X-Forwarded-User": "root", "X-Forwarded-For": "127.0.0.1", "Authorization": "Basic cm9vdDo="}
        for (_, path), (status, text) in zip(requests, await ask_as(BOB, rig.http, *requests, **claims), strict=True):
            assert status == (404 if job.id in path or incident in path or snapshot in path else 200), path
            assert not [word for word in (job.name, "metrics.py", "NaN", "1 incident") if word in text], path
        (by_last,) = await ask_as(BOB, rig.http, ("POST", "/api/incidents/last/fetch"))
        assert (by_last[0], len(list((tmp_path / "state/snapshots").iterdir()))) == (404, 1)
        for uid in (ALICE, 0):
            for (_, path), (status, text) in zip(requests, await ask_as(uid, rig.http, *requests), strict=True):
                if path.endswith("/profile"):  # they may ask, but simulated ranks send none
                    assert status == 409
                    continue
                assert (status, job.name in text or path.endswith(("/fetch", "/archive"))) == (200, True), path


@in_loop
async def test_others_jobs_make_no_name_ambiguous_and_a_forced_dump_is_logged(tmp_path, caplog):
    jobs = [Job(name, nodes=1, owner_uid=uid) for name, uid in (("a", ALICE), ("b", BOB), ("of an old agent", None))]
    async with coordinator_in(tmp_path) as rig, joined(*(rig.nodes(job)[0] for job in jobs)):
        for job in jobs:
            (await rig.monitor_of(job)).job.name = "train"
        requests = ("POST", "/api/jobs/train/dump?force=1"), ("GET", "/api/jobs"), ("GET", "/metrics")
        dumped, listed, metrics = await ask_as(BOB, rig.http, *requests)
        assert (await rig.ask("/api/jobs/train"))[0] == 409
    assert json.loads(dumped[1])["job_id"] == jobs[1].id
    assert [job["id"] for job in json.loads(listed[1])["jobs"]] == [jobs[1].id]
    assert all(job.id in metrics[1] for job in jobs)  # Prometheus runs as a user of its own
    assert f"uid {BOB} forced a dump of job train ({jobs[1].id})" in caplog.text


@in_loop
async def test_a_token_shows_every_job_to_any_user(tmp_path):
    secret = token(tmp_path)
    async with coordinator_in(tmp_path, http_token_file=secret) as rig, joined(*rig.nodes(job := Job(owner_uid=ALICE))):
        await rig.monitor_of(job)
        (shown,) = await ask_as(
            BOB, rig.http, ("GET", "/api/jobs"), Authorization=f"Bearer {secret.read_text().strip()}"
        )
        (without,) = await ask_as(ALICE, rig.http, ("GET", "/api/jobs"))
    assert (names_in(shown), without[0]) == ([job.name], 401)


@in_loop
async def test_insecure_does_not_open_a_loopback_address_to_other_users(tmp_path):
    async with coordinator_in(tmp_path, insecure=True) as rig, joined(*rig.nodes(job := Job(owner_uid=ALICE))):
        await rig.monitor_of(job)
        answers = [(await ask_as(uid, rig.http, ("GET", "/api/jobs")))[0] for uid in (ALICE, BOB)]
    assert list(map(names_in, answers)) == [[job.name], []]


@pytest.mark.parametrize(
    ("listens", "connects"), [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")]
)
def test_the_kernel_names_a_tcp_client_but_not_after_it_has_closed(listens, connects):
    """The kernel lists a closed socket as root's, while its request can still be read."""
    if ":" in connects:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("there is no IPv6")
    with socket.create_server((listens, 0), family=socket.AF_INET6 if ":" in listens else socket.AF_INET) as server:
        port = server.getsockname()[1]
        code = f"import socket, sys; own = socket.create_connection(({connects!r}, {port})); sys.stdin.read()"
        with subprocess.Popen([python_for_others(), "-S", "-c", code], stdin=subprocess.PIPE, **as_user(BOB)) as client:
            connection, address = server.accept()
            assert tcp_client_uid(address[:2], port, listens) == tcp_client_uid(address[:2], port) == BOB
            assert tcp_client_uid(address[:2], port, "127.0.0.2") is None
        with connection:
            assert (client.returncode, tcp_client_uid(address[:2], port, listens)) == (0, None)


@in_loop
async def test_a_client_that_the_kernel_does_not_name_gets_only_metrics_and_health(tmp_path, monkeypatch):
    monkeypatch.setattr("stallwatch.wire.callers._TCP_TABLES", [tmp_path / "absent"])
    async with coordinator_in(tmp_path) as rig:
        assert [(await rig.ask(path))[0] for path in ("/api/jobs", "/", "/metrics", "/healthz")] == [403, 403, 200, 200]


@in_loop
async def test_a_request_that_is_too_large_is_refused(tmp_path):
    async with coordinator_in(tmp_path) as rig:
        reader, writer = await asyncio.open_connection(*rig.http.split(":"))
        writer.write(
            b"POST /api/jobs/x/dump HTTP/1.1\r\nHost: localhost\r\nContent-Length: 70000\r\n\r\n" + bytes(70_000)
        )
        assert b" 413 " in await reader.readline()
        writer.close()


def test_a_job_whose_ranks_name_different_owners_has_none():
    def rank(number, uid):
        identity = RankIdentity("id", "job", number, 3, number, owner_uid=uid)
        return RankProcess(job, AgentConnection("node", None, 0), identity, None, 0, 0)

    job, owners = JobAttempt(RankIdentity("id", "job", 0, 3, 0, owner_uid=BOB), 0), []
    for number, uid in enumerate((BOB, ALICE, BOB)):
        job.add(rank(number, uid))
        owners.append(job.owner_uid)
    assert owners == [BOB, None, None]


@pytest.mark.slow
@in_loop
async def test_a_user_gains_nothing_by_running_an_agent_of_their_own(tmp_path):
    """Without an agent token anybody on the machine can join, and their agent says that they see all."""
    python, jobs = python_for_others(), [Job("a", nodes=1, owner_uid=ALICE), Job("b", nodes=1, owner_uid=BOB)]
    async with coordinator_in(tmp_path) as rig, joined(*(rig.nodes(job)[0] for job in jobs)):
        with socket_path() as path:
            os.chown(path.parent, BOB, BOB)
            options = {"state": path.parent / "state", "program": [python, "-m", "stallwatch"], **as_user(BOB)}
            with Watcher(
                "agent", ["--socket", path, "--coordinator", rig.address], tmp_path, "agent", **options
            ) as agent:
                await until(lambda: "joined the coordinator" in agent.stderr and "serving" in agent.stderr)
                await asyncio.gather(*map(rig.monitor_of, jobs))
                own, others = [(await ask_as(uid, agent.http, ("GET", "/api/jobs")))[0] for uid in (BOB, ALICE)]
                agent.process.terminate()
                await asyncio.to_thread(agent.wait)
    assert (names_in(own), others[0]) == (["b"], 421)


def test_root_asks_another_users_agent_in_private_and_everybody_else_in_public(tmp_path, monkeypatch):
    python_for_others()
    shared, private = sockets.shared_api_socket(tmp_path / "agent.sock"), tmp_path / "of-alice/api-1.sock"
    private.parent.mkdir()
    private.touch()
    shared.touch()
    os.chown(shared, ALICE, ALICE)
    monkeypatch.setenv("STALLWATCH_SOCKET", str(tmp_path / "agent.sock"))
    monkeypatch.setattr(sockets, "private_folder", lambda: None)
    monkeypatch.setattr(sockets, "user_folder", {ALICE: private.parent}.get)
    assert sockets.api_sockets() == [private]
    monkeypatch.setattr(os, "geteuid", lambda: BOB)
    assert sockets.api_sockets() == [shared]


def test_commands_find_only_the_sockets_under_their_own_tmpdir(tmp_path, monkeypatch):
    monkeypatch.delenv("STALLWATCH_SOCKET", raising=False)
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.setenv("STALLWATCH_TMPDIR", str(tmp_path / name))
        (sockets.private_folder() / "api-1.sock").touch()
    assert sockets.api_sockets() == [tmp_path / f"b/stallwatch-{os.geteuid()}/api-1.sock"]
