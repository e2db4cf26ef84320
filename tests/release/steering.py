"""Starts the job in jobs/steered.py and stallwatch beside it, and tells the job what to do."""

import contextlib
import json
import os
import sys
from pathlib import Path

from tests.scenarios import harness

JOB = Path(__file__).parent / "jobs" / "steered.py"
NO_HARDWARE = {"STALLWATCH_GPU_ENABLED": "false"}


def line_of(order):
    return harness.line_of(JOB, f"# {order}")


def ask(watcher, path):
    return json.loads(harness.get(watcher.http, path))


def incident_with(watcher, **facts):
    """Waits for it. Other incidents are passed over: on a loaded machine a rank can really stall."""
    return watcher.until(lambda: [each for each in watcher.incidents() if facts.items() <= each.items()])[-1]


def stall(watcher, orders):
    """Holds the last rank until it is blamed, and then lets it go until that incident is resolved."""

    def planted():
        return [x for x in watcher.incidents() if [each["line"] for each in x["culprits"]] == [line_of("stall")]]

    os.mkfifo(orders / "stall")
    incident = watcher.until(planted)[0]
    os.close(os.open((orders / "stall").rename(orders / "gate"), os.O_WRONLY))
    incident_with(watcher, id=incident["id"], status="resolved")


def until_training(watcher, ranks):
    """The job's probe fails once it has taken some steps."""
    watcher.until(lambda: watcher.warnings("probe_failed"))
    return watcher.until(lambda: [job for job in watcher.jobs() if job["watched_ranks"] == ranks])[0]


class Daemon(harness.Watcher):
    """Stops waiting as soon as a daemon of its stage has died."""

    fellows = ()

    def until(self, condition):
        def while_all_live():
            for each in self.fellows:
                assert each.process.poll() is None, f"a daemon has ended:\n{each.stderr[-4000:]}"
            return condition()

        return super().until(while_all_live)


class Stage(contextlib.ExitStack):
    """Processes that end with it. None waits for another, since ranks and agents keep trying to connect."""

    def __init__(self, folder, daemon_variables=None):
        super().__init__()
        self._daemon_variables, self._daemons = daemon_variables or {}, []
        self.folder, self.address = folder, f"127.0.0.1:{harness.free_port()}"
        self._master_port = harness.free_port()

    def coordinator(self, variables):
        return self._watcher("coordinator", ["--listen", self.address], "coordinator", variables)

    def agent(self, node, variables, joins=False):
        socket = self.enter_context(harness.socket_path())
        flags = ["--socket", socket, "--node", node, *(["--coordinator", self.address] if joins else [])]
        agent = self._watcher("agent", flags, node, {**NO_HARDWARE, **variables})
        agent.socket = socket
        return agent

    def rank(self, rank, size, agent, variables):
        """Without torchrun, whose start takes as long again."""
        launch = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._master_port}
        env = harness.hooked(agent.socket, **launch, **variables)
        return self.enter_context(harness.Started([sys.executable, JOB, self.folder], self.folder, f"rank-{rank}", env))

    def _watcher(self, command, flags, name, variables):
        env = harness.environment(**self._daemon_variables, **variables)
        daemon = self.enter_context(Daemon(command, flags, self.folder, name, env))
        daemon.fellows = self._daemons
        self._daemons.append(daemon)
        return daemon
