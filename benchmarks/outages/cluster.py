"""A coordinator and its agents on loopback, and the ways to put one of them out of order for a while."""

import contextlib
import itertools
import time
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.receiver import Receiver
from tests.scenarios import harness
from tests.scenarios.harness import Watcher, environment, free_port
from tests.support.proxy import Proxy

NODES = ("node-0", "node-1")
COORDINATOR = "coordinator"
KINDS = ("kill", "freeze", "silence", "reset")  # the last two cut its links, without and with a word to their ends


@dataclass(frozen=True)
class Outage:
    """Its times are Unix times."""

    target: str
    kind: str
    start: float
    end: float


class Cluster(contextlib.ExitStack):
    """Under `recover`, with a webhook and an operator's command. Each agent reaches the coordinator by a proxy."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self._port, self._starts = folder, free_port(), itertools.count()
        self.commands = folder / "commands.jsonl"  # what the operator's command was given
        self.commands.touch()
        self.receiver = self.enter_context(Receiver())
        self.sockets = {node: self.enter_context(harness.socket_path()) for node in NODES}
        self._proxies = {node: self.enter_context(Proxy(self._port)) for node in NODES}
        self.services = {target: self._start(target) for target in (COORDINATOR, *NODES)}
        self.outages: list[Outage] = []
        self.ongoing: dict[str, Outage] = {}
        self.deaths: list[str] = []  # services that ended without being killed

    @property
    def coordinator(self) -> Watcher:
        return self.services[COORDINATOR]

    def begin(self, target: str, kind: str, seconds: float) -> None:
        outage = self.ongoing[target] = Outage(target, kind, time.time(), time.time() + seconds)
        self.outages.append(outage)
        process = self.services[target].process
        if kind == "kill":
            process.kill()
            process.wait()
        elif kind == "freeze":
            process.suspend()
        else:
            for proxy in self._links_of(target):
                getattr(proxy, kind)()

    def end_what_is_due(self) -> None:
        for target, outage in list(self.ongoing.items()):
            if time.time() < outage.end:
                continue
            del self.ongoing[target]
            if outage.kind == "kill":
                self.services[target] = self._start(target)
            elif outage.kind == "freeze":
                self.services[target].process.resume()
            else:
                cut = {
                    x for each in self.ongoing.values() if each.kind in KINDS[2:] for x in self._links_of(each.target)
                }
                for proxy in self._links_of(target) - cut:
                    proxy.mend()
        for target, service in self.services.items():
            if target not in self.ongoing and service.process.poll() is not None:
                self.deaths.append(f"{target} ended by itself: {service.stderr[-300:]}")
                self.services[target] = self._start(target)

    def _links_of(self, target: str) -> set[Proxy]:
        return {proxy for node, proxy in self._proxies.items() if target in (node, COORDINATOR)}

    def _start(self, target: str) -> Watcher:
        if target == COORDINATOR:
            subcommand, flags = "coordinator", ["--listen", f"127.0.0.1:{self._port}", "--on-incident", "recover"]
            env = environment(
                STALLWATCH_WEBHOOK_URL=self.receiver.url,
                STALLWATCH_RECOVERY_COMMAND=f"cat >>{self.commands}",
                STALLWATCH_RECOVERY_COOL_DOWN=0,
            )
        else:
            subcommand, env = "agent", environment()
            flags = ["--socket", self.sockets[target], "--coordinator", self._proxies[target].address, "--node", target]
        name, state = f"{target}-{next(self._starts):03}", self.folder / f"{target}-state"
        return self.enter_context(Watcher(subcommand, [*flags, "--log-level", "debug"], self.folder, name, env, state))
