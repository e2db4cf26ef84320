"""Runs real torchrun jobs under real stallwatch processes."""

import contextlib
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

JOBS = Path(__file__).parent / "jobs"
STALLWATCH = [sys.executable, "-m", "stallwatch"]
STANDALONE = ("--standalone", "--local-addr", "127.0.0.1")
PATIENCE_S = 180  # far beyond need, for a loaded machine; nothing waits it out unless a test fails
# Below Linux's ephemeral range and torchrun's defaults. Shuffled, for test runs that share a machine.
_PORTS = iter(random.SystemRandom().sample(range(10_500, 29_000), 18_500))


def environment(**extra):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("STALLWATCH")}
    clean["STALLWATCH_TMPDIR"] = os.environ.get("STALLWATCH_TMPDIR", "")  # see conftest.py
    return {**clean, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **{k: str(v) for k, v in extra.items()}}


def torchrun(script, *arguments, ranks=2, options=STANDALONE):
    """`script` is a path, or a name in jobs/."""
    launcher = [sys.executable, "-m", "torch.distributed.run", *options, "--nproc-per-node", str(ranks)]
    return [*launcher, str(JOBS / script), *map(str, arguments)]


def wait_until(condition, what="the condition", patience_s=PATIENCE_S):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.05)
    return value


def free_port():
    """Never the same twice, and not one that the kernel could give to another socket before its user binds it."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is left")


def get(address, path):
    """The body, or '' while nothing answers."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as reply:
            return reply.read().decode()
    except OSError:
        return ""


def line_of(script, marker="# culprit"):
    lines = (JOBS / script).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(marker))


class Started:
    """A process whose output goes to files. As a context manager, it ends whatever it has started."""

    def __init__(self, command, folder, name, env=None, **options):
        self._out, self._err = Path(folder, f"{name}.out"), Path(folder, f"{name}.err")
        with self._out.open("w") as out, self._err.open("w") as err:
            options = {"stdin": subprocess.DEVNULL, "start_new_session": True, **options}
            self.process = psutil.Popen(
                [*map(str, command)], env=env or environment(), stdout=out, stderr=err, **options
            )

    stdout = property(lambda self: self._out.read_text(errors="replace"))
    stderr = property(lambda self: self._err.read_text(errors="replace"))

    @property
    def printed(self):
        """Standard output, less the greeting of gloo in torch 2.8 to 2.10, whose pieces the ranks interleave."""
        return re.sub(r"(?s)\A\[Gloo\].*peer ranks is : [\d\n]*\n", "", self.stdout)

    def wait(self, patience_s=PATIENCE_S):
        wait_until(lambda: self.process.poll() is not None, lambda: f"its end:\n{self.stderr[-4000:]}", patience_s)
        return self.process.returncode

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Watcher(Started):
    """A stallwatch process with a state folder and an HTTP address."""

    def __init__(self, subcommand, arguments, folder, name, env=None, state=None, program=STALLWATCH, **options):
        self.state, self.http = Path(state or Path(folder, f"{name}-state")), f"127.0.0.1:{free_port()}"
        command = [*program, subcommand, "--state-dir", self.state, "--http", self.http, *arguments]
        super().__init__(command, folder, name, env, **options)

    def incidents(self):
        found = [json.loads(path.read_text()) for path in self.state.glob("incidents/*/incident.json")]
        return sorted(found, key=lambda incident: incident["detected_at"])

    def folder_of(self, incident):
        return self.state / "incidents" / incident["id"]

    def warnings(self, kind=None):
        path = self.state / "warnings.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [warning for warning in map(json.loads, lines) if kind in (None, warning["kind"])]

    def metrics(self):
        return get(self.http, "/metrics")

    def jobs(self):
        return json.loads(get(self.http, "/api/jobs") or '{"jobs": []}')["jobs"]

    def until(self, condition):
        return wait_until(condition, lambda: f"a condition; stallwatch said:\n{self.stderr[-4000:]}")


def start_run(folder, command, *flags, env=None, name="run", **options):
    """`stallwatch run FLAGS -- COMMAND`, started."""
    return Watcher("run", [*flags, "--", *command], folder, name, env, **options)


def run(folder, command, *flags, env=None):
    """The same, run to its end. The exit status is `.process.returncode`."""
    with start_run(folder, command, *flags, env=env) as watcher:
        watcher.wait()
    return watcher


@contextlib.contextmanager
def socket_path():
    """Short enough for a unix socket, which pytest's folders are not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder, "agent.sock")


def start_agent(folder, path, *flags, env=None, name="agent", state=None):
    """`stallwatch agent`, ready for ranks. Give a job `hooked(path)` as its environment."""
    agent = Watcher("agent", ["--socket", path, *flags], folder, name, env, state)
    try:
        agent.until(lambda: get(agent.http, "/healthz"))
    except BaseException:
        agent.kill()
        raise
    return agent


def hooked(path, **extra):
    return environment(STALLWATCH=1, STALLWATCH_SOCKET=path, **extra)
