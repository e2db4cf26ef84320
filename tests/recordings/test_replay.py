"""The table of scenarios from recordings of real runs: every backend, in seconds, and without torch."""

import lzma
import re
from contextlib import closing

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.evidence import Exit
from stallwatch.model.incident import Incident
from stallwatch.report.terminal import verdict_text
from tests.recordings.replay import FOLDER, Replay, events_of
from tests.scenarios.table import scenarios_on

CASES = [(x, scenario) for x in ("gloo", "nccl", "nccl2") for scenario in scenarios_on(x) if scenario.is_recorded]


@pytest.mark.parametrize(("backend", "scenario"), [case for case in CASES if case[1].cause], ids=str)
def test_a_fault_gets_its_verdict(backend, scenario):
    with closing(Replay(scenario.ranks)) as job:
        for event in events_of(backend, scenario.name):
            job.play(*event)
        verdict = diagnose(job.evidence(settled=True))
    found = verdict.cause, verdict.reason, verdict.culprit_ranks, verdict.proven
    assert found == (scenario.cause, scenario.reason, scenario.culprits, scenario.proven), verdict.summary
    assert scenario.words in verdict_text(IncidentRecord.of(Incident("id", "job", scenario.ranks, verdict)))
    for culprit in verdict.culprits if scenario.has_line else ():
        if verdict.finished:  # no rank was left to send its source
            assert culprit.place.function == scenario.name
        else:
            assert job.sources[culprit.place.file].splitlines()[culprit.place.line - 1].endswith(scenario.marker)


@pytest.mark.parametrize(("backend", "scenario"), [case for case in CASES if not case[1].cause], ids=str)
def test_no_look_at_a_healthy_job_proves_a_fault(backend, scenario):
    looks = 0
    with closing(Replay(scenario.ranks)) as job:
        for event in events_of(backend, scenario.name):
            job.play(*event)
            if job.is_at_a_look():
                looks += 1
                verdict = diagnose(job.evidence(settled=True))
                assert not (verdict and verdict.proven), verdict.summary
        assert looks
        assert all(rank.has_exit_report for rank in job.ranks)
        assert diagnose(job.evidence(settled=True)) is None


@pytest.mark.parametrize(("scenario", "is_read"), [("deep_run_ahead", False), ("late_in_a_ring", True)])
def test_legacy_nccl_is_read_only_once_it_has_stopped(scenario, is_read):
    answers = [x.inspection for _, _, x in events_of("nccl", scenario) if not isinstance(x, Exit) and x.inspection]
    assert any(answer.dumps for answer in answers if answer.id) == is_read


def test_every_recording_is_used_and_names_only_made_up_folders():
    paths = set(FOLDER.glob("*/*.json.xz"))
    assert paths == {FOLDER / backend / f"{scenario.name}.json.xz" for backend, scenario in CASES}
    for path in paths:
        messages = b"".join(
            bytes.fromhex(x) for x in re.findall(r'"([0-9a-f]+)"', lzma.decompress(path.read_bytes()).decode())
        )
        folders = set(re.findall(rb"(?<![\w./-])/(\w+)/[\w./-]+\.(?:py|cpp|cc|h)\b", messages))
        assert folders <= {b"srv", b"usr", b"opt", b"__w"}, path  # torch's own builds are made in /__w
