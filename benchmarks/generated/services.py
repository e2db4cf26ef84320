"""The two processes that outlive the jobs: the fork server and stallwatch's agent."""

import json
import os
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from folder import JobFolder

STALL_AFTER_S = 4
START_LIMIT_S = 60


def environment() -> dict[str, str]:
    """Without the caller's own settings, which could point elsewhere."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("STALLWATCH")}
    return inherited | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


class ForkServer:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("launcher.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment(),
            start_new_session=True,
        )

    def wait_until_ready(self) -> None:
        if b"ready\n" not in self.process.stdout:
            raise SystemExit("the fork server did not start")

    def start(self, folder: JobFolder) -> None:
        os.write(self.process.stdin.fileno(), os.fsencode(folder.path) + b"\n")

    def close(self) -> None:
        """Its launchers see that it has gone, and end their ranks."""
        self.process.stdin.close()
        self.process.wait()


class Agent:
    def __init__(self, root: Path) -> None:
        self.state, self.socket, self.log = root / "state", root / "agent.sock", root / "agent.log"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._incidents: dict[Path, str] = {}  # each file's job
        command = [sys.executable, "-m", "stallwatch", "agent", "--stall-after", str(STALL_AFTER_S)]
        command += ["--state-dir", str(self.state), "--socket", str(self.socket), "--http", f"127.0.0.1:{self.port}"]
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment(), cwd=root)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_LIMIT_S
        while not self.socket.exists() or self._live_jobs() is None:
            if not self.is_alive() or time.monotonic() > deadline:
                raise SystemExit(f"the agent did not start:\n{self.log.read_text()}")
            time.sleep(0.1)

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def watches_every_rank(self, job: str) -> bool:
        return any(each["name"] == job and not each["unwatched_ranks"] for each in self._live_jobs() or [])

    def incidents(self, job: str) -> dict[Path, dict]:
        """By folder, oldest first."""
        found = {}
        for path in sorted(self.state.glob("incidents/*/incident.json")):
            if self._incidents.get(path, job) == job:
                incident = json.loads(path.read_text())
                self._incidents[path] = incident["job"]
                if incident["job"] == job:
                    found[path.parent] = incident
        return found

    def warnings(self, job: str) -> list[dict]:
        path = self.state / "warnings.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [warning for warning in map(json.loads, whole_lines) if warning.get("job") == job]

    def close(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _live_jobs(self) -> list[dict] | None:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=2)
        try:
            connection.request("GET", "/api/jobs?ranks=0")
            return json.load(connection.getresponse())["jobs"]
        except (OSError, HTTPException):
            return None
        finally:
            connection.close()
