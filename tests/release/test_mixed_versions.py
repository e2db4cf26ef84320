"""During an upgrade, released hooks, agents and coordinators work with today's. Each case is a real gloo job."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release import released
from tests.release.steering import Stage, incident_with, line_of, until_training
from tests.scenarios.harness import environment

RELEASED, TODAY = "released", "today"


@pytest.fixture(scope="module")
def released_code(tmp_path_factory):
    if not released.is_in_clone():
        pytest.skip(f"needs git, and the released commit {released.COMMIT[:7]} in this clone")
    folder = tmp_path_factory.mktemp("released")
    released.extract(folder, "daemon")
    return folder


@pytest.fixture(scope="module")
def versions(released_code):
    """The variables that choose each version."""
    return {RELEASED: released.variables_for(released_code), TODAY: {}}


def test_the_two_versions_are_different_code(versions, released_code):
    for version, variables in versions.items():
        command = [sys.executable, "-c", "import stallwatch.cli; print(stallwatch.cli.__file__)"]
        file = subprocess.check_output(command, env=environment(**variables), text=True)
        assert Path(file).is_relative_to(released_code) == (version == RELEASED)


@pytest.mark.parametrize(
    ("hooks", "agents", "coordinator"),
    [
        pytest.param([RELEASED] * 3, [TODAY], None, id="released-hook-todays-agent"),
        pytest.param([TODAY] * 3, [RELEASED], None, id="todays-hook-released-agent"),
        # The job spans a node of each version. Its culprit is on the first, which differs from the coordinator.
        pytest.param([RELEASED, TODAY, RELEASED], [RELEASED, TODAY], TODAY, id="released-agent-todays-coordinator"),
        pytest.param([TODAY, RELEASED, TODAY], [TODAY, RELEASED], RELEASED, id="todays-agent-released-coordinator"),
    ],
)
def test_a_mismatch_gets_the_right_verdict(tmp_path, versions, released_code, hooks, agents, coordinator):
    with Stage(tmp_path) as stage:
        joins = coordinator is not None
        nodes = [stage.agent(f"node-{number}", versions[each], joins) for number, each in enumerate(agents)]
        judge = stage.coordinator(versions[coordinator]) if joins else nodes[0]
        ranks = [stage.rank(rank, 3, nodes[rank % len(nodes)], versions[each]) for rank, each in enumerate(hooks)]
        until_training(judge, ranks=3)
        assert [str(released_code) in rank.stdout for rank in ranks] == [each == RELEASED for each in hooks]
        assert "non-finite at $.confidence" in judge.warnings("probe_failed")[0]["message"]
        assert (judge.incidents(), len(judge.jobs())) == ([], 1)

        (tmp_path / "mismatch").touch()
        incident = incident_with(judge)

    assert (incident["cause"], incident["reason"], incident["proven"]) == ("mismatch", "branch", True)
    culprits = [(each["rank"], each["host"], each["line"]) for each in incident["culprits"]]
    assert (culprits, incident["undecided"]) == ([(2, "node-0", line_of("mismatch"))], False)
    assert (incident["dumps"], incident["missing_dumps"]) == (3, [])
    for rank in range(3):
        assert pickle.loads((judge.folder_of(incident) / "dumps" / f"trace_{rank}").read_bytes())["entries"]
