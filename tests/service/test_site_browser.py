"""The pages in real Chromium, behind a TLS proxy with a path prefix."""

import json
import subprocess

import pytest

from tests.agent.gpu.fakes import FakeDriver, uuid_of
from tests.scenarios import harness
from tests.support.browser import DESKTOP, PHONE, check_layout, site_on
from tests.support.history import DAY, HOUR, MARKUP, copy_released, store

pytestmark = pytest.mark.slow
LONG_NAME = "llama_" * 16


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return FakeDriver(tmp_path_factory.mktemp("gpu") / "driver", gpus=2)


@pytest.fixture(scope="module")
def site(tmp_path_factory, driver):
    folder = tmp_path_factory.mktemp("site")
    copy_released(state := folder / "state")
    for n in range(12):
        times = {"restarted_at": 100 + 30 * n, "resumed_at": 300 + 30 * n}
        store(state, HOUR + n * DAY // 2, job_id=f"launch{n}", team="vision", user="ada", world_size=64, **times)
    store(state, 2 * HOUR, "gpu-02", job=LONG_NAME, job_id="long", fingerprint="b" * 12, reason="signal")
    texts = dict.fromkeys(("job", "job_id", "team", "user", "summary", "fingerprint"), MARKUP)
    store(state, 3 * HOUR, MARKUP, **texts, advice=f"Call `{MARKUP}`.")
    gpu = {"STALLWATCH_GPU_INTERVAL": 0.25, "STALLWATCH_GPU_KERNEL_LOG": "", "STALLWATCH_GPU_INFINIBAND": ""}
    with site_on(folder, state, **driver.env, **gpu, STALLWATCH_GPU_FAULTS_DIR=folder / "faults") as opened:
        yield opened


@pytest.mark.parametrize(
    "path", ["", "incidents/", "summary?by=bug", "summary", "nodes", "warnings", "snapshots", "jobs/sft", "jobs/long"]
)
def test_each_page_fits_and_shows_text_as_text(site, path):
    page = site.open(path)
    check_layout(page, "".join(filter(str.isalpha, path)) or "front")
    assert (page.locator("img").count(), page.url.startswith(site.url)) == (0, True)


def test_a_long_name_leaves_room_for_the_summary(site):
    page = site.open("incidents")
    for width, least in ((DESKTOP, 400), (PHONE, 350)):
        page.set_viewport_size({"width": width, "height": 850})
        assert page.locator("td.text").first.bounding_box()["width"] > least


def test_search_leads_to_an_incident_its_job_and_its_node_whatever_their_names(site):
    page = site.open("incidents")
    page.fill("[name=search]", MARKUP)
    site.follow("button")
    assert (page.input_value("[name=search]"), page.locator("tbody tr").count()) == (MARKUP, 1)
    site.follow("tbody a")
    assert page.inner_text("tr:has(th:text-is('Next')) code") == MARKUP
    site.follow("tr:has(th:text-is('Job')) a")
    assert page.inner_text("h1") == f"Job {MARKUP}"
    site.follow("[data-label=Node] a")
    assert (page.input_value("[name=node]"), page.locator("tbody tr").count()) == (MARKUP, 1)


def test_the_worst_node_comes_first_and_links_to_its_incidents(site):
    page = site.open("nodes")
    assert page.inner_text(".nodes tbody td") == "gpu-01"
    site.follow(".nodes tbody a")
    assert page.locator("tbody tr").count() == 12


def test_a_snapshot_of_the_released_version_opens(site):
    page = site.open("snapshots")
    for link in ("tbody a", "text=Open the report"):
        site.follow(link)
    assert page.inner_text("#site b") == "snapshot"


def test_a_page_keeps_its_focus_and_comes_back_after_a_restart(site):
    page = site.open()
    link = page.locator("#week a").first
    link.focus()
    site.agent.kill()
    page.locator("#offline").wait_for()
    store(site.state, 600, job="while-it-was-down", job_id="down")
    site.start()
    page.locator("text=while-it-was-down").first.wait_for()
    assert page.locator("#offline").is_hidden()
    assert link.evaluate("link => link === document.activeElement")


def test_a_gpu_fault_from_the_front_page_to_its_archive(site, driver, tmp_path):
    page, trigger = site.open(), tmp_path / "trigger"
    gpus = f"{uuid_of(0)},{uuid_of(1)}"
    env = harness.hooked(site.socket, CUDA_VISIBLE_DEVICES=gpus, STALLWATCH_STALL_AFTER=3, STALLWATCH_TEAM="speech")
    with harness.Started(harness.torchrun("gpu_fault.py", "stalled", trigger), tmp_path, "job", env):
        page.locator("#jobs .progressing").wait_for()
        site.agent.until(lambda: site.agent.metrics().count("\nstallwatch_gpu_rank_info{") == 2)
        driver.xid(1, 79)
        site.agent.until(lambda: site.agent.warnings("gpu"))
        trigger.touch()
        page.locator("#broken a[href^=incidents]").wait_for()
        assert "not fit" in page.inner_text("#broken")
        check_layout(page, "front-broken")
        site.follow("#broken a")
        check_layout(page, "job-hung")
        site.follow(".alarm a")
        page.locator("text=Open the report").wait_for()
        assert "team speech" in page.inner_text(".facts")
        check_layout(page, "incident")
        with page.expect_download() as download:
            page.click("text=Download all evidence")
        download.value.save_as(archive := tmp_path / download.value.suggested_filename)
    page.locator("text=job ended while open").wait_for()
    site.follow("text=Open the report")
    assert "fell off the bus" in page.inner_text("#hardware")
    assert page.inner_text("#site b") == "job ended while open"
    check_layout(page, "report-gpu-fault")
    site.follow("text=Back to the incident")
    found = json.loads(subprocess.check_output([*harness.STALLWATCH, "analyze", archive, "--json"]))
    assert (found["reason"], found["dumps"]) == ("gpu_fault", 2)
