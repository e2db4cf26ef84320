"""The past, as the commands, the API, the pages and MCP show it. They must all agree."""

import asyncio
import html
import json
import re
import shutil
import zipfile

import pytest
from aiohttp import ClientSession
from typer.testing import CliRunner

from stallwatch.cli.app import app
from stallwatch.incidents.sums import By
from stallwatch.model.incident import JobWarning
from stallwatch.model.vocabulary import WarningKind
from tests.support.coordinator import coordinator_in, in_loop, until
from tests.support.history import DAY, HOUR, MARKUP, copy_released, store
from tests.support.simulated_nodes import Job, joined


async def command(*words):
    result = await asyncio.to_thread(CliRunner().invoke, app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


async def text_of(rig, path):
    await until(lambda: rig.coordinator.past.is_rested)
    status, page = await rig.ask(path)
    assert status == 200, path
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page.partition("</head>")[2])).split())


def with_mcp(use, **settings):
    from tests.mcp.agent import in_process

    def run():
        with in_process(**settings) as agent:
            return use(agent)

    return asyncio.to_thread(run)


@in_loop
async def test_every_surface_gives_the_same_sums_and_lists(tmp_path):
    state = tmp_path / "state"
    released = copy_released(state)
    names = [store(state, age_s, "gpu-07", job=MARKUP, team="vision", user="ada") for age_s in (3 * DAY, HOUR)]
    async with coordinator_in(tmp_path) as rig:
        await until(lambda: not rig.coordinator.past.problem)
        for by in By:
            local = json.loads(await command("summary", "--by", by, "--json", "--state-dir", state))
            assert sum(each["incidents"] for each in local) == len(released) + 2
            assert json.loads(await command("summary", "--by", by, "--json", "--http", rig.http)) == local
            assert "9 min" in await text_of(rig, f"/summary?by={by}&since=2h")
        teams = [
            each.split()[:2] for each in (await command("summary", "--by", "Team", "--http", rig.http)).split("\n")
        ]
        assert teams[1:3] == [["vision", "2"], ["unknown", "5"]]
        for source in (("--state-dir", state), ("--http", rig.http)):
            found = await command("incidents", "--job", MARKUP, "--node", "gpu-07", "--since", "1d", "--json", *source)
            assert [each["id"] for each in json.loads(found)["incidents"]] == names[1:]
            assert (await command("incidents", "--cause", "deadlock", *source)).count("job ended while open") == 1
            assert "(snapshot)" in await command("incidents", "show", "e515", *source)
            shown = await command("incidents", "show", released[0]["id"], *source)
            assert "Owner: unknown\n  Bug: unknown\n  Lost: " in shown

        def ask(agent):
            assert agent.ask("get_summary", by="bug")["summary"] == local
            assert [each["id"] for each in agent.ask("list_incidents", team="vision")["incidents"]] == names[::-1]
            assert agent.ask("list_warnings")["totals"] == {"warnings": 10}
            assert "all_gather" in json.dumps(agent.ask("compare_ranks", incident=released[0]["id"]))
            assert agent.ask("get_verdict", incident="e515")["state"] == "snapshot"
            assert "since" in agent.refusal("get_summary", since="Tuesday")

        await with_mcp(ask, state_dir=state)
        await with_mcp(ask, state_dir=tmp_path / "elsewhere", http=rig.http)
        for each in released:
            assert "Ownerunknown" in await text_of(rig, f"/incidents/{each['id']}")
            assert each["id"] in await text_of(rig, f"/jobs/{each['job']}")
        assert "Seen 2 times" in await text_of(rig, f"/incidents/{names[0]}")
        for path in ("/api/summary?by=rank", "/api/incidents?limit=0", "/incidents?since=x", "/nodes?order=x"):
            assert (await rig.ask(path))[0] == 400


@in_loop
async def test_the_archive_has_the_whole_folder_and_follows_no_link(tmp_path):
    name = copy_released(tmp_path / "state")[0]["id"]
    folder, saved = tmp_path / "state/incidents" / name, tmp_path / "got.zip"
    expected = {f"{name}/{x.relative_to(folder)}": x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    (folder / "link").symlink_to(__file__)
    async with coordinator_in(tmp_path) as rig, ClientSession() as session:
        reply = await session.head(f"http://{rig.http}/incidents/{name}/archive")
        assert reply.headers["Content-Disposition"] == f'attachment; filename="stallwatch-{name}.zip"'
        await command("incidents", "fetch", name, "--http", rig.http, "--output", saved)
        with zipfile.ZipFile(saved) as archive:
            assert {each: archive.read(each) for each in archive.namelist()} == expected
        assert (await rig.ask("/incidents/..%2Fsnapshots/archive"))[0] == 404
        shutil.rmtree(folder)
        assert (await rig.ask(f"/incidents/{name}/archive"))[0] == 404
        page = await text_of(rig, f"/incidents/{name}")
        assert ("Its folder does not exist" in page, "3 of 3" in page) == (True, False)


@in_loop
async def test_a_job_has_one_page_for_all_its_launches_and_for_what_other_processes_store(tmp_path):
    state = tmp_path / "state"
    async with coordinator_in(tmp_path) as rig:
        names = [store(state, HOUR * n, job_id=f"launch{n}") for n in (1, 2, 3)]
        culprit = {"rank": 2, "file": "t.py", "line": 15, "function": "f", "approximate": True}
        other = store(state, 100, job_id="b", namespace="theirs", culprits=[culprit], ended_at=None)
        page = await text_of(rig, "/jobs/launch2")
        assert [name in page for name in (*names, other)] == [True, True, True, False]
        assert "near t.py:15 in f Approximate" in await text_of(rig, f"/incidents/{other}")
        assert "Broken now sft: open" in await text_of(rig, "/")
        assert names[0] in await text_of(rig, "/incidents/?job=launch1")


@pytest.mark.slow
@in_loop
async def test_warnings_attempts_and_sums_outlive_the_job_pruning_and_the_coordinator(tmp_path):
    job = Job(stall_after=0.5)
    async with coordinator_in(tmp_path) as rig, joined(*rig.nodes(job)):
        await rig.monitor_of(job)
        # A fault's start is an estimate, and the metric leaves out any time before the coordinator's own start.
        started_at = rig.coordinator.now()
        await until(lambda: rig.coordinator.now() > started_at + 2)
        rig.coordinator.warnings.add(JobWarning(WarningKind.NON_FINITE, "loss is NaN", job.name, job.id))
        job.strike("stalled", 1)
        name = (await rig.incident_of(job))["id"]
        job.recover()
        await until(lambda: rig.records[0].resolved_at)
        assert "Status now: resolved" in await text_of(rig, f"/incidents/{name}/report")
        job.end()
        await until(lambda: not rig.coordinator.monitors)
        await rig.coordinator.incidents.flush(5)
        (before,) = json.loads((await rig.ask("/api/summary"))[1])["summary"]
        metric = re.search(r'lost_gpu_seconds_total{job_name="simulated".*} (.*)', (await rig.ask("/metrics"))[1])
        assert float(metric[1]) == pytest.approx(before["lost_gpu_s"], abs=0.1)
    async with coordinator_in(tmp_path, max_state_days=1e-9) as rig:
        await until(lambda: not rig.records and not (tmp_path / "state/incidents" / name).exists())
        page = await text_of(rig, f"/jobs/{job.id}")
        assert all(words in page for words in ("not running", "loss is NaN", "Latest attempts", "evidence deleted"))
        assert json.loads((await rig.ask("/api/summary"))[1])["summary"] == [before]
        assert json.loads((await rig.ask("/api/incidents"))[1])["incidents"] == []
        assert [each.message for each in rig.coordinator.warnings.of_job(job.id, since=0)] == ["loss is NaN"]
