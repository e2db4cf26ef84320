"""Compares what happened to the jobs with what stallwatch recorded, posted, ran and printed."""

import json
import re
from collections import Counter
from datetime import datetime

from benchmarks.outages.cluster import COORDINATOR, Cluster
from benchmarks.outages.jobs import CRASHES, STALL_AFTER_S, Job

CAUSES = {"stall": "stalled", "mismatch": "mismatch", "raise": "exited", "kill": "exited"}
CATCH_UP_S = 6.0  # for a service to start, and for those that report to it to reconnect


class Audit:
    """`problems` has a line for each broken promise. `counts` has the totals, and what the manual allows to happen."""

    def __init__(self, cluster: Cluster, jobs: list[Job], weights: dict[int, str]) -> None:
        self.problems, self.counts = list(cluster.deaths), Counter[str]()
        self._cluster, incidents = cluster, cluster.coordinator.incidents()
        self._commands = Counter(json.loads(line)["id"] for line in cluster.commands.read_text().splitlines())
        self._posts = Counter(body["key"] for body in cluster.receiver.taken)
        self.counts.update({"jobs": len(jobs), "incidents": len(incidents), "posts": len(self._posts)})
        self.counts["REPEATED: posts, under the same key"] = self._posts.total() - len(self._posts)
        for job in jobs:
            self._check_result(job, weights[job.plan.steps])
            self._check_incidents(job, [each for each in incidents if each["job"] == job.name])
        for name in {body["id"] for body in cluster.receiver.taken} - {each["id"] for each in incidents}:
            self.problems.append(f"incident {name} was posted, and is not in the state folder")
        for log in cluster.folder.glob("*.err"):
            if "Traceback" in log.read_text(errors="replace"):
                self.problems.append(f"{log.name} has a traceback")

    def _expect(self, holds: object, job: Job, problem: str) -> None:
        if not holds:
            self.problems.append(f"{job.name}: {problem}")

    def _check_result(self, job: Job, weights: str) -> None:
        plan, attempts = job.plan, len(job.read("attempts").splitlines())
        self.counts["healthy jobs"] += not plan.faults
        self._expect(not job.was_given_up, job, "it was never ended")
        self._expect(len(job.struck) == len(plan.faults), job, f"it did not get as far as {plan.faults}")
        if len(plan.nodes) == 1 or not plan.faults:
            self._expect(not any(job.statuses), job, f"its exit statuses are {job.statuses}")
            self._expect(job.read("weights") == weights, job, "its weights differ from those of an unwatched run")
            self._expect(attempts == len(plan.faults) + 1, job, f"it took {attempts} attempts")

    def _check_incidents(self, job: Job, incidents: list[dict]) -> None:
        for kind, at in job.struck.items():
            self.counts["crashes" if kind in CRASHES else "hangs"] += 1
            own = [x for x in incidents if len(job.plan.faults) == 1 or x["cause"] == CAUSES[kind]]
            incidents = [each for each in incidents if each not in own]
            was_forgotten = kind in CRASHES and self._was_forgotten(job, at)
            if not own and was_forgotten:
                self.counts["LOST: crashes without an incident, as an agent of the job was killed"] += 1
                continue
            self._expect(len(own) == 1, job, f"its {kind} has {len(own)} incidents")
            for incident in own:
                self._check_verdict(job, kind, at, incident, was_forgotten)
                self._check_actions(job, incident)
                self._check_log(job, kind, incident)
        for incident in incidents:
            self._expect(False, job, f"incident {incident['id']} has no fault behind it: {incident['summary']}")

    def _check_verdict(self, job: Job, kind: str, at: float, incident: dict, was_forgotten: bool) -> None:
        culprits = [each["rank"] for each in incident["culprits"]]
        if incident["cause"] == CAUSES[kind] and (1 in culprits or was_forgotten):
            return
        outages = (x for x in self._cluster.outages if x.end > at and x.end - x.start + CATCH_UP_S > STALL_AFTER_S)
        if incident["cause"] == "lost" and any(outages):
            self.counts["faults reported as a lost node"] += 1
        else:
            self._expect(False, job, f"its {kind} got the verdict of {incident['id']}: {incident['summary']}")

    def _check_actions(self, job: Job, incident: dict) -> None:
        name, actions = incident["id"], sorted((x["action"], x["outcome"]) for x in incident.get("actions", ()))
        self.counts["actions"] += len(actions)
        # The ranks of an agent that is killed may die of their peers' end, and then nobody can say that they have.
        outcome = "done"
        if (incident["action"], "incomplete") in actions and self._killed_agents(job, incident):
            outcome = "incomplete"
            self.counts["UNCONFIRMED: actions left `incomplete` by a killed agent, although the job ended"] += 1
        self._expect(actions == [("command", "done"), (incident["action"], outcome)], job, f"{name} has {actions}")
        self._expect(self._commands[name] == 1, job, f"the command ran {self._commands[name]} times for {name}")
        revision = len(incident.get("revisions", ()))
        for key in (f"{name}-opened" + f"-{revision}" * bool(revision), f"{name}-action-{outcome}"):
            self._expect(self._posts[key], job, f"{key} was not posted")

    def _check_log(self, job: Job, kind: str, incident: dict) -> None:
        """The log of a job that has crashed may be closed before there is a verdict."""
        name = incident["id"]
        pattern = rf"^stallwatch: ending job .*\(incident {name}\)"
        times = [len(re.findall(pattern, each.stderr, re.M)) for each in job.launchers]
        # Only an agent remembers what it has printed, and only for its own node.
        is_once = max(times) <= 1 or self._killed_agents(job, incident)
        self._expect(is_once, job, f"its log announces the action of {name} {max(times)} times")
        verdicts = job.log.count(f"\n  {incident['summary']}\n")
        self.counts["REPEATED: verdicts or announcements in a job's log"] += (sum(times) > 1) + (verdicts > 1)
        if kind not in CRASHES:
            self._expect(incident["summary"][:40] in job.log, job, f"its log lacks the verdict of {name}")
            self._expect(any(times), job, f"its log does not announce the action of {name}")

    def _killed_agents(self, job: Job, incident: dict) -> bool:
        """Whether an agent of the job was down at some time between the start of the fault and the end of the job."""
        began_at = min(datetime.fromisoformat(incident["began_at"].replace("Z", "+00:00")).timestamp(), job.ended_at)
        killed = (x for x in self._cluster.outages if x.kind == "kill" and x.target in job.plan.nodes)
        return any(began_at < x.end + CATCH_UP_S and x.start < job.ended_at for x in killed)

    def _was_forgotten(self, job: Job, at: float) -> bool:
        """Whether an agent of the job was down at a crash, or was killed before it could tell the coordinator."""
        told_at = at + CATCH_UP_S
        for outage in self._cluster.outages:
            if (
                outage.target in (COORDINATOR, *job.plan.nodes)
                and at - CATCH_UP_S < outage.end
                and outage.start < told_at
            ):
                if outage.kind == "kill" and outage.target != COORDINATOR:
                    return True
                told_at = max(told_at, outage.end + CATCH_UP_S)
        return False
