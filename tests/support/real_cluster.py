"""A real cluster: a coordinator on the first host, and an agent and a torchrun on each of two."""

import contextlib
import json
import os
import pickle

from stallwatch.service import client
from stallwatch.service.sockets import api_sockets
from tests.scenarios import harness
from tests.scenarios.harness import STALLWATCH, Started, environment, free_port, hooked, torchrun, wait_until
from tests.support.certificates import certificate, token
from tests.support.network import CONTROL, TRAINING

SCRIPT = "cluster_steps.py"


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, network, stall_after, **settings):
        super().__init__()
        self.folder, self.network, self.state = folder, network, folder / "state"
        host = network.address(0, CONTROL)
        self._address, self._stall_after, self._master_port = f"{host}:{free_port()}", stall_after, free_port()
        (chain, key), secret = certificate(folder, "tls", host), token(folder)
        self._secrets = {"STALLWATCH_TLS_CA": chain, "STALLWATCH_AGENT_TOKEN_FILE": secret}
        self._settings = {**self._secrets, "STALLWATCH_TLS_CERT": chain, "STALLWATCH_TLS_KEY": key, **settings}
        self._sockets = [self.enter_context(harness.socket_path()) for _ in "ab"]
        self.coordinator, self.agents, self.nodes, self._started = None, [None, None], [], []

    def start_coordinator(self):
        flags = ["--listen", self._address, "--http", "127.0.0.1:0", "--stall-after", self._stall_after]
        command = [*STALLWATCH, "coordinator", *flags, "--state-dir", self.state]
        self.coordinator = self._start(0, command, "coordinator", environment(**self._settings))

    def start_agent(self, host):
        flags = ["--socket", self._sockets[host], "--http", "127.0.0.1:0", "--coordinator", self._address]
        command = [*STALLWATCH, "agent", *flags, "--node", f"node-{host}", "--state-dir", self.folder / f"node-{host}"]
        self.agents[host] = self._start(host, command, "agent", environment(**self._secrets))

    def start_job(self, per_node, **variables):
        """With static rendezvous, beside the agents."""
        master = ["--master-addr", self.network.address(0, TRAINING), "--master-port", str(self._master_port)]
        for host in (0, 1):
            options = ["--nnodes", "2", "--node-rank", str(host), *master]
            env = hooked(self._sockets[host], GLOO_SOCKET_IFNAME=self.network.interface, **variables)
            self.nodes.append(
                self._start(host, torchrun(SCRIPT, self.folder, ranks=per_node, options=options), "job", env)
            )

    def start_elastic_job(self, **variables):
        """With c10d rendezvous, each node under a `stallwatch run` in place of an agent."""
        endpoint = f"{self.network.address(0, TRAINING)}:{self._master_port}"
        for host in (0, 1):
            options = ["--nnodes", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--rdzv-id", "elastic"]
            options += ["--rdzv-conf", f"is_host={int(host == 0)},read_timeout=180", "--max-restarts", "3"]
            options += ["--local-addr", self.network.address(host, TRAINING)]
            command = [*STALLWATCH, "run", "--state-dir", self.folder / f"node-{host}", "--"]
            command += torchrun(SCRIPT, self.folder, ranks=1, options=options)
            own = {"STALLWATCH_COORDINATOR": self._address, "STALLWATCH_NODE": f"node-{host}"}
            env = environment(GLOO_SOCKET_IFNAME=self.network.interface, **own, **self._secrets, **variables)
            self.nodes.append(self._start(host, command, "run", env))

    def jobs(self):
        """Through the coordinator's private socket, which no namespace hides."""
        for path in api_sockets():
            if path.name.startswith(f"api-{self.coordinator.process.pid}-"):
                with contextlib.suppress(client.Unreachable):
                    return client._ask(client._UnixConnection(path), "", "GET", "/api/jobs", {})["jobs"]
        return []

    def incidents(self):
        found = [json.loads(path.read_text()) for path in self.state.glob("incidents/*/incident.json")]
        return sorted(found, key=lambda incident: incident["detected_at"])

    def dumped_ranks(self, incident):
        """Those whose dumps are whole."""
        files = (self.state / "incidents" / incident["id"] / "dumps").iterdir()
        return sorted(int(x.name.removeprefix("trace_")) for x in files if pickle.loads(x.read_bytes())["entries"])

    def until(self, condition):
        def story():
            return "a condition\n" + "\n".join(f"--- {name}\n{x.stderr[-2500:]}" for name, x in self._started)

        return wait_until(condition, story)

    def until_watched(self, ranks, state="progressing"):
        return self.until(lambda: [x for x in self.jobs() if (x["state"], x["watched_ranks"]) == (state, ranks)])[0]

    def until_incident(self, number, **facts):
        """Returns the incident, once it is the last of that many and has these facts."""
        self.until(lambda: len(found := self.incidents()) >= number and facts.items() <= found[number - 1].items())
        found = self.incidents()
        assert len(found) == number, [each["summary"] for each in found]
        return found[-1]

    def until_steps(self, more=5):
        steps = self.folder / "steps"
        goal = more + (steps.stat().st_size if steps.exists() else 0)
        self.until(lambda: steps.exists() and steps.stat().st_size >= goal)

    def order(self, what):
        (self.folder / what).touch()

    def stall(self):
        os.mkfifo(self.folder / "stall")

    def release(self):
        gate = (self.folder / "stall").rename(self.folder / "released")
        os.close(os.open(gate, os.O_WRONLY))

    def _start(self, host, command, kind, env):
        name = f"{kind}-{host}-{len(self._started)}"
        started = self.enter_context(Started([*self.network.on(host), *command], self.folder, name, env))
        self._started.append((name, started))
        return started
