"""`stallwatch node-check`, the metric, the page and the webhook, on a real agent with a scripted driver."""

import json
import subprocess

from tests.agent.gpu.fakes import FakeDriver, uuid_of
from tests.cluster.receiver import Receiver
from tests.scenarios import harness


def test_all_give_one_answer_until_an_operator_clears_it(tmp_path):
    driver, state = FakeDriver(tmp_path / "driver"), tmp_path / "state"

    def check(agent, *flags):
        command = [*harness.STALLWATCH, "node-check", "--json", "--http", agent.http, *map(str, flags)]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=harness.environment())
        return result.returncode, json.loads(result.stdout)

    with Receiver() as receiver, harness.socket_path() as path:
        variables = {"STALLWATCH_GPU_INTERVAL": 0.1, "STALLWATCH_WEBHOOK_URL": receiver.url}
        env = harness.environment(**driver.env, **variables, STALLWATCH_GPU_KERNEL_LOG="")
        with harness.start_agent(tmp_path, path, env=env, state=state) as agent:
            agent.until(lambda: "stallwatch_node_fit 1.0" in agent.metrics())
            assert check(agent)[0] == 0
            driver.xid(0, 94)
            driver.xid(1, 79)
            agent.until(lambda: receiver.events == ["node_unfit"] and list(state.glob("nodes/*.faults.json")))
        assert (check(agent)[0], check(agent, "--state-dir", state)[0]) == (2, 1)
        (driver.folder / "xids").unlink()
        with harness.start_agent(tmp_path, path, env=env, state=state, name="next") as agent:
            agent.until(lambda: "Xid 79" in harness.get(agent.http, "/nodes") and len(receiver.taken) == 2)
            assert "stallwatch_node_fit 0.0" in agent.metrics()
            status, answer = check(agent)
            assert (status, [(x["gpu_uuid"], x["service"]) for x in answer["faults"]]) == (1, [(uuid_of(1), "reboot")])
            agent.until(lambda: 'stallwatch_gpu_source_up{source="nvml"} 1.0' in agent.metrics())
            assert check(agent, "--clear")[0] == 0
            agent.until(lambda: receiver.events == ["node_unfit", "node_unfit", "node_fit"])
    assert receiver.taken[0]["key"] == receiver.taken[1]["key"]
