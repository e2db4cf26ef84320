"""Follows one job from its start until there is nothing more to learn from it, and records what happened."""

import time
from dataclasses import asdict
from pathlib import Path

from faults import DEPARTURES, faulty_plan
from folder import JobFolder
from plan import healthy_plan
from services import STALL_AFTER_S, Agent, ForkServer

POLL_S = 0.1
# Of standing still. Until all ranks have joined, stallwatch waits five times stall_after.
PATIENCE_S = 5 * STALL_AFTER_S + 5
UNWATCHED_PATIENCE_S = 3
# For an incident that comes after the last rank has gone.
AFTERMATH_S = 2


class Trial:
    def __init__(self, seed: int, is_faulty: bool, backend: str, root: Path, agent: Agent | None) -> None:
        self.plan = (faulty_plan if is_faulty else healthy_plan)(seed, backend)
        self.name = f"{'f' if is_faulty else 'h'}{seed}"
        self.folder, self.agent = JobFolder(root / self.name), agent
        self.order = {"seed": seed, "is_faulty": is_faulty, "backend": backend, "socket": agent and str(agent.socket)}
        self.seconds = self.ended_at = 0.0
        self.was_watched = self.has_finished = False
        self.fired_at: float | None = None
        self.statuses: dict[str, int] = {}
        self._incidents: dict[Path, dict] = {}

    def run(self, server: ForkServer) -> "Trial":
        self.folder.path.mkdir()
        self.folder.write("order", self.order)
        self.folder.write("plan", asdict(self.plan))
        self.folder.make_counters(self.plan.world_size)
        started = moved_at = time.monotonic()
        server.start(self.folder)
        seen = None
        while not self._is_over(time.monotonic() - moved_at):
            if server.process.poll() is not None:
                raise SystemExit("the fork server has ended")
            time.sleep(POLL_S)
            self._look()
            if (now := (self.folder.read_counters(), self.fired_at)) != seen:
                seen, moved_at = now, time.monotonic()
        self._stop()
        self.ended_at = time.monotonic()
        self.seconds = self.ended_at - started
        return self

    def incidents(self) -> dict[Path, dict]:
        """All, if the job ended by itself. Otherwise those from before it was killed, which is a fault of its own."""
        if self.agent and not self._was_killed():
            return self.agent.incidents(self.name)
        return self._incidents

    def _was_killed(self) -> bool:
        return len(self.statuses) < self.plan.world_size

    def _look(self) -> None:
        self.statuses = self.folder.read("statuses") or {}
        self.has_finished = all(
            self.statuses.get(str(rank)) == 0 and self.folder.read(f"finished-{rank}")
            for rank in range(self.plan.world_size)
        )
        if self.agent:
            self.was_watched = self.was_watched or self.agent.watches_every_rank(self.name)
            self._incidents = self.agent.incidents(self.name)
        self.fired_at = self.folder.read("fired")

    def _is_over(self, still_s: float) -> bool:
        if self.has_finished or still_s > self.plan.longest_quiet_s + PATIENCE_S:
            return True
        all_ended = len(self.statuses) == self.plan.world_size
        if self.plan.fault is None or self.fired_at is None:
            return all_ended
        if self.agent is None:
            return all_ended or still_s > self.plan.longest_quiet_s + UNWATCHED_PATIENCE_S
        # A rank that has dropped out cannot finish. One that has issued something else must be seen not to.
        may_finish = self.plan.fault.kind in DEPARTURES and not any(self.statuses.values())
        return bool(self._incidents) and not (may_finish and still_s < self.plan.longest_quiet_s + 1)

    def _stop(self) -> None:
        self.folder.mark("stop")
        deadline = time.monotonic() + 30
        while not self.folder.read("gone"):
            if time.monotonic() > deadline:
                raise SystemExit(f"the ranks of {self.name} did not end")
            time.sleep(0.02)
