"""The results of one job's health checks on this node, and the warnings that follow from them."""

from dataclasses import dataclass, replace
from typing import Any

from stallwatch.agent.extension import ExtensionHost, RankInfo
from stallwatch.agent.health.numerics import BadNumberReports
from stallwatch.agent.health.tally import ProbeTally
from stallwatch.model.checks import RATE_WINDOW, BadNumber, Breach, Outcome, ProbeRun, ProbeState, Result
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import WarningKind
from stallwatch.settings.checks import CheckSettings

MAX_PROBES = 32
MAX_PROBLEMS = 64  # of each kind of warning
NO_RANK = -1  # for a result that belongs to the whole job

_WORDS = {
    Result.TRUNCATED: "truncated",
    Result.NOT_JSON: "not JSON",
    Result.NON_FINITE: "non-finite",
    Result.SCHEMA: "schema",
    Result.PROBE_ERROR: "probe error",
    Result.TIMEOUT: "timeout",
    Result.TOO_LARGE: "too large",
}


def describe(outcome: Outcome, excerpts: bool) -> str:
    """Describes an outcome, such as: non-finite at $.confidence: NaN and Infinity are not JSON."""
    if outcome.result is Result.PASSED:
        return "passed"
    place = f" at {printable(outcome.path, 300)}" if outcome.path else ""
    excerpt = f". Excerpt: {printable(outcome.excerpt, 200)}" if excerpts and outcome.excerpt else ""
    return f"{_WORDS[outcome.result]}{place}: {printable(outcome.detail, 300)}{excerpt}"


@dataclass
class _Problem:
    """Something that was warned of, and how often it has repeated since."""

    message: str
    warned_at: float
    last_seen: float
    repeats: int = 0


class JobChecks:
    """The state of one job's probes, numerics and data contracts on this node."""

    def __init__(self, member: RankInfo, node: ExtensionHost, settings: CheckSettings) -> None:
        self.name, self.id = member.job, member.job_id
        self.probes: dict[str, ProbeTally] = {}
        self._whole_job = replace(member, rank=NO_RANK)
        self._node = node
        self._settings = settings
        self._problems: dict[WarningKind, dict[str, _Problem]] = {}
        self._bad_numbers: BadNumberReports | None = None
        self._ranks_here: set[int] = set()

    def probe(self, name: str) -> ProbeTally | None:
        """The tally of a probe, created if it is new. None if the job has too many probes."""
        if name not in self.probes and len(self.probes) >= MAX_PROBES:
            message = f"The job has more than {MAX_PROBES} probes; the rest, such as {name!r}, are not checked."
            self._warn(WarningKind.PROBE_FAILED, "too many", message, self._whole_job)
            return None
        return self.probes.setdefault(name, ProbeTally())

    def add_state(self, rank: RankInfo, state: ProbeState) -> None:
        tally = self.probe(state.probe)
        if tally is None:
            return
        tally.rank(rank.rank)
        if state.switched_off and not tally.switched_off:
            tally.switched_off = printable(state.switched_off, 200)
            message = (
                f"Probe {state.probe!r} is switched off for every_seconds and on demand (probe error): "
                f"{tally.switched_off}. Give it every_steps instead."
            )
            self._node.warn(WarningKind.PROBE_FAILED, message, self._whole_job)

    def add_outcome(self, rank: RankInfo, run: ProbeRun, outcome: Outcome | None) -> None:
        """Records a run. `outcome` is None if the agent could not validate the output."""
        tally = self.probe(run.probe)
        if tally is None:
            return
        if outcome is None:
            tally.rank(rank.rank).unjudged += 1
            return
        own_rate = run.tolerated_failure_rate
        tally.tolerated_failure_rate = self._settings.tolerated_failure_rate if own_rate is None else own_rate
        tally.add(rank.rank, outcome.result, run.seconds)
        if outcome.result is Result.PASSED:
            return
        where = "" if rank.rank == NO_RANK else f" on rank {rank.rank} at step {run.step}"
        if tally.is_failing and tally.tolerated_failure_rate:
            tolerated = f"{100 * tally.tolerated_failure_rate:g} in {RATE_WINDOW}"
            failed = f"{tally.window.failures} of its latest {len(tally.window.passed)} runs failed"
            where += f" ({failed}; {tolerated} are tolerated)"
        tally.last_failure = f"Probe {run.probe!r} failed{where}: {describe(outcome, self._settings.excerpts)}"
        if tally.is_failing:
            self._warn(WarningKind.PROBE_FAILED, f"{run.probe}/{outcome.result}", tally.last_failure, rank)

    def add_breach(self, rank: RankInfo, breach: Breach) -> None:
        """Records a broken data contract."""
        message = f"{printable(breach.message, 500)} (rank {rank.rank})."
        self._warn(WarningKind.DATA_CONTRACT, breach.subject[:200], message, rank)

    def add_number(self, rank: RankInfo, number: BadNumber) -> None:
        now = self._node.now()
        self._ranks_here |= {rank.rank, *(peer.rank for peer in self._node.live_ranks() if peer.job_id == self.id)}
        if self._bad_numbers is None or self._bad_numbers.is_over(now):
            self._bad_numbers = BadNumberReports.begin(number, rank.rank, now)
            return
        self._bad_numbers.add(number, rank.rank, now)
        if self._bad_numbers.report_at is None:
            self._report(self._bad_numbers)

    def report_bad_number(self, at_once: bool = False) -> None:
        """Warns of the earliest bad number, once the other ranks have had time to report theirs."""
        reports = self._bad_numbers
        if reports and reports.report_at is not None and (at_once or self._node.now() >= reports.report_at):
            reports.report_at = None
            self._report(reports, "earlier" if reports.is_correction else "first")

    def _report(self, reports: BadNumberReports, subject: str = "first") -> None:
        world_size = self._whole_job.world_size
        rank = replace(self._whole_job, rank=reports.culprit(world_size))
        self._warn(WarningKind.NON_FINITE, subject, reports.message(len(self._ranks_here) < world_size), rank)

    def _warn(self, kind: WarningKind, subject: str, message: str, rank: RankInfo) -> None:
        """Sends a warning, or only counts it if one with the same subject was sent recently."""
        now, quiet_s = self._node.now(), self._settings.repeat_after_seconds
        problems = self._problems.setdefault(kind, {})
        if subject not in problems and len(problems) >= MAX_PROBLEMS:
            for stale in [key for key, problem in problems.items() if now - problem.last_seen >= quiet_s]:
                del problems[stale]
            if len(problems) >= MAX_PROBLEMS:
                subject = ""  # all further subjects count as repeats of one
        known = problems.get(subject)
        if known and now - known.warned_at < quiet_s:
            known.last_seen = now
            known.repeats += 1
            return
        problems[subject] = _Problem(message, now, now)
        suffix = f" [{known.repeats:,} more like it since the last warning]" if known and known.repeats else ""
        self._node.warn(kind, message + suffix, rank)

    def health(self) -> dict[str, Any]:
        """The body of the answer to /checks/health/JOB."""
        since = self._node.now() - self._settings.repeat_after_seconds
        problems = [
            {"kind": kind.value, "message": problem.message}
            for kind, known in self._problems.items()
            for problem in known.values()
            if kind is not WarningKind.PROBE_FAILED and problem.last_seen > since
        ]
        probes = {
            name: {
                "healthy": not (tally.is_failing or tally.switched_off),
                "runs": sum(rank.results.total() for rank in tally.ranks.values()),
                "pass_rate": tally.window.pass_rate,
                "last_failure": tally.last_failure or None,
                "switched_off": tally.switched_off or None,
            }
            for name, tally in self.probes.items()
        }
        return {
            "job": self.name,
            "job_id": self.id,
            "healthy": not problems and all(probe["healthy"] for probe in probes.values()),
            "probes": probes,
            "problems": problems,
        }
