"""Queries that an agent passes on to a real coordinator, and what `status` and `stack` make of the replies."""

import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from typer.testing import CliRunner

from stallwatch.agent.uplink.relay import MAX_OPEN_FOR_ONE_USER
from stallwatch.cli.app import app
from stallwatch.coordinator.relay import RelayPolicy
from stallwatch.model.cluster import Answer, RankStack
from stallwatch.model.evidence import Thread
from stallwatch.model.frames import Frame
from stallwatch.model.incident import JobWarning
from stallwatch.model.queries import Caller, Query, Subject
from stallwatch.model.vocabulary import WarningKind
from stallwatch.wire.credentials import Credentials
from stallwatch.wire.remote import MAX_COMMAND_BYTES
from tests.support.certificates import token
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.simulated_nodes import Job, joined
from tests.support.users import ALICE, BOB

ROOT = Caller(0, sees_all=True)


async def command(address, *words):
    result = await asyncio.to_thread(CliRunner().invoke, app, [*words, "--http", address])
    return result.exit_code, result.output


@pytest.mark.parametrize(("has_http_token", "root_sees"), [(False, ["far", "near"]), (True, ["near"])])
@in_loop
async def test_users_see_their_jobs_from_any_node_and_root_is_no_token(tmp_path, has_http_token, root_sees):
    secret = token(tmp_path)
    near, far = Job("near", nodes=1, owner_uid=ALICE), Job("far", nodes=1, owner_uid=BOB)
    async with coordinator_in(
        tmp_path, agent_token_file=secret, http_token_file=secret if has_http_token else None
    ) as rig:
        nodes = [rig.nodes(job, Credentials(token_file=secret))[0] for job in (near, far)]
        async with joined(*nodes):
            await asyncio.gather(rig.monitor_of(near), rig.monitor_of(far))
            for caller, names in ((Caller(ALICE), ["near"]), (Caller(BOB), ["far"]), (ROOT, root_sees), (Caller(), [])):
                reply = await nodes[0].link.ask(Query(Subject.JOBS, caller))
                assert sorted(job["name"] for job in json.loads(reply.body)["jobs"]) == names
            for subject in (Subject.JOB, Subject.STACK, Subject.DUMP):
                replies = [await nodes[0].link.ask(Query(subject, Caller(uid), "far")) for uid in (ALICE, BOB)]
                assert [reply.status for reply in replies] == [404, 200]


@pytest.mark.parametrize("peer", ["ipv4:192.0.2.1:5", "ipv6:%5B2001:db8::1%5D:5"])
@in_loop
async def test_an_agent_that_insecure_lets_in_cannot_get_around_the_http_token(peer):
    callers = [await RelayPolicy(False, has_token).agent_as_caller(peer) for has_token in (False, True)]
    assert callers == [Caller(sees_all=True), Caller()]


@in_loop
async def test_a_reply_may_be_larger_than_a_command(tmp_path):
    job = Job(nodes=1, per_node=400)
    async with coordinator_in(tmp_path) as rig, joined(*(nodes := rig.nodes(job))):
        monitor = await rig.monitor_of(job)
        monitor.job.ranks[0].agent.name = "x" * 4000
        reply = await nodes[0].link.ask(Query(Subject.JOBS_WITH_RANKS, ROOT))
    assert len(reply.body) > MAX_COMMAND_BYTES
    assert [rank["rank"] for rank in json.loads(reply.body)["jobs"][0]["ranks"]] == list(range(400))


@in_loop
async def test_one_user_cannot_take_every_place_and_nobody_waits_for_a_coordinator_that_is_gone(tmp_path):
    job = Job(nodes=1, owner_uid=ALICE)
    running = coordinator_in(tmp_path)
    rig = await running.__aenter__()
    async with joined(*(nodes := rig.nodes(job))):
        try:
            await rig.monitor_of(job)
            nodes[0].responsive.clear()
            link, query = nodes[0].link, Query(Subject.STACK, Caller(ALICE), job.id)
            waiting = [asyncio.create_task(link.ask(query)) for _ in range(MAX_OPEN_FOR_ONE_USER)]
            await until(lambda: sum(bool(x.read_stacks) for x in nodes[0].commands) == len(waiting))
            assert [(await link.ask(x)).status for x in (query, Query(Subject.JOBS, Caller(BOB)))] == [429, 200]
        finally:
            await running.__aexit__(None, None, None)
        replies = [*await asyncio.gather(*waiting), await link.ask(query)]
    assert {reply.status for reply in replies} == {503}
    assert f"cannot reach its coordinator at {rig.address}" in replies[0].body.decode()


@in_loop
async def test_stack_folds_equal_ranks_and_accounts_for_every_other_one(tmp_path):
    job = Job(nodes=5, culprit=3)
    async with coordinator_in(tmp_path) as rig:
        *usual, old, lost, _ = rig.nodes(job)

        async def know_no_stacks(command):
            return Answer(command.id)

        old.execute = know_no_stacks
        async with joined(*usual, old):
            async with joined(lost):
                await rig.monitor_of(job, ranks=8)
            await rig.monitor_of(job, ranks=6)
            status, text = await command(rig.http, "stack", job.name)
            chosen = await command(rig.http, "stack", job.id, "--rank", "0-1", "--rank", "3", "--json")
            refused = [await command(rig.http, "stack", job.name, "--rank", ranks) for ranks in ("10", "a", "3-1")]
            listed = (await command(rig.http, "status"))[1]
            pages = [(await rig.ask(path))[1] for path in ("/", f"/jobs/{job.id}")]
    assert status == 0
    assert [line for line in text.splitlines() if line.startswith("rank")] == [
        "ranks 0-2 at train.py:33 in train_step",
        "ranks 4-5 last seen at train.py:33 in train_step (its agent sent no stack, and may need an upgrade)",
        "ranks 6-7 last seen at train.py:33 in train_step (its agent cannot be reached)",
        "ranks 8-9 (no agent watches it)",
        "rank 3 at metrics.py:25 in compute",
    ]
    assert text.endswith("  > /srv/train.py:82 in <module>\n  > /srv/metrics.py:25 in compute\n")
    assert [shared["ranks"] for shared in json.loads(chosen[1])["stacks"]] == [[0, 1], [3]]
    assert [status for status, _ in refused] == [1, 1, 1]
    assert "there is no rank 10" in refused[0][1]
    assert not any(x.look or x.save_dumps for node in usual for x in node.commands)
    for shown in (listed, *pages):
        assert ("suspect" in shown, "contact is lost with 2 ranks" in shown) == (True, True)
    for shown in (listed, pages[1]):
        assert (shown.count("last seen at"), shown.count("metrics.py:25 in compute")) == (2, 1)


@in_loop
async def test_a_jobs_text_stays_text_in_status_stack_and_the_page(tmp_path):
    text = "<b>\x1b]0;x\x07\nrank 9\r\u202e"
    job, frames = Job(text, nodes=1), (Frame(text, 1, text),)
    async with coordinator_in(tmp_path) as rig:
        (node,) = rig.nodes(job)
        usual_status = node.status

        async def send_stacks(command):
            return Answer(command.id, stacks=(RankStack(0, frames, (Thread(text, frames),), text),))

        node.execute, node.status = send_stacks, lambda *x: replace(usual_status(*x), place=frames[0])
        async with joined(node):
            await rig.monitor_of(job)
            rig.coordinator.warnings.add(JobWarning(WarningKind.NON_FINITE, f"NaN in {text}", job.name, job.id))
            printed = [
                (await command(rig.http, *words))[1] for words in (["status"], ["stack", job.id], ["stack", "x"])
            ]
            page = (await rig.ask(f"/jobs/{job.id}"))[1]
    for output in printed:
        assert "\\x1b" in output
        assert all(line.isprintable() and not line.startswith("rank 9") for line in output.split("\n"))
    assert "progressing, 2 of 2 ranks watched, with warnings (non_finite)\n  warning (non_finite) at " in printed[0]
    assert ("NaN in &lt;b&gt;" in page, "<b>\\x1b" in page, "\x1b" in page) == (True, False, False)


@pytest.mark.parametrize("body", [[], {}, {"jobs": [{"id": "x"}]}, {"jobs": 3}])
@in_loop
async def test_json_from_another_program_gets_a_message(body):
    async def other(request):
        return web.json_response(body)

    async with RawTestServer(other) as server:
        for words in (["status"], ["stack", "x"]):
            status, text = await command(f"127.0.0.1:{server.port}", *words)
            assert (status, "is not stallwatch" in text) == (1, True)
