"""The state that users see, and the warnings that go with a job."""

import pytest

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.warnings import MAX_OF_ONE_KIND, MAX_RECENT
from stallwatch.coordinator.web.job_state import shown_state
from stallwatch.model.incident import JobWarning
from stallwatch.model.vocabulary import WarningKind
from tests.support.coordinator import coordinator_in, in_loop


@pytest.mark.parametrize(
    ("of_monitor", "facts", "shown"),
    [
        pytest.param("progressing", {}, "progressing", id="moving"),
        pytest.param("progressing", {"still_s": 20, "idle_s": 1}, "progressing", id="a long step"),
        pytest.param("progressing", {"still_s": 3, "idle_s": 3}, "progressing", id="a short sleep"),
        pytest.param("progressing", {"silent": 1}, "progressing", id="one rank is silent while others move"),
        pytest.param("progressing", {"live": 2, "reachable": 2, "lost_s": 9}, "progressing", id="a finished node left"),
        pytest.param("progressing", {"reachable": 2}, "progressing", id="one agent has shut down"),
        pytest.param("progressing", {"still_s": 6, "idle_s": 6}, "suspect", id="every rank sleeps"),
        pytest.param("progressing", {"still_s": 36}, "suspect", id="every rank spins"),
        pytest.param("progressing", {"still_s": 3, "silent": 4}, "suspect", id="every rank holds its GIL"),
        pytest.param("progressing", {"reachable": 2, "lost_s": 1}, "suspect", id="a node is lost"),
        pytest.param("progressing", {"reachable": 0}, "suspect", id="every agent has shut down"),
        pytest.param("progressing", {"live": 0, "reachable": 0, "failed": 4}, "suspect", id="every rank was killed"),
        pytest.param("starting", {"still_s": 99, "idle_s": 99}, "starting", id="a slow start"),
        pytest.param("starting", {"reachable": 0, "lost_s": 20}, "suspect", id="lost while starting"),
        pytest.param("suspended", {"suspended": True, "silent": 4, "still_s": 9}, "suspended", id="Ctrl-Z"),
        pytest.param("incident", {"reachable": 2, "lost_s": 20}, "incident", id="an incident stays one"),
    ],
)
def test_only_a_job_that_is_known_to_move_is_progressing(of_monitor, facts, shown):
    job = JobSummary(**{"world_size": 4, "ranks": 4, "live": 4, "reachable": 4, "joined": True, **facts})
    state = shown_state(of_monitor, job, stall_after_s=60)
    assert state.word == shown
    assert state.detail or shown == of_monitor


@in_loop
async def test_no_flood_of_warnings_hides_a_nan(tmp_path):
    async with coordinator_in(tmp_path) as rig:
        log = rig.coordinator.warnings
        for kind in (WarningKind.DATA_CONTRACT, WarningKind.NON_FINITE, WarningKind.DATA_CONTRACT):
            for number in range(1 if kind is WarningKind.NON_FINITE else MAX_RECENT):
                log.add(JobWarning(kind, str(number), "job", "id"))
        for number in range(MAX_RECENT):
            log.add(JobWarning(WarningKind.NON_FINITE, "", "other", str(number)))
        kinds = [warning.kind for warning in log.of_job("id", since=0)]
        assert sorted(kinds) == [WarningKind.DATA_CONTRACT] * MAX_OF_ONE_KIND + [WarningKind.NON_FINITE]
        assert log.of_job("id", since=rig.coordinator.now()) == []
