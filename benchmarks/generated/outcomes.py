"""Compares what stallwatch said about a job with what was planted in it. The worst thing that it said counts."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime

from plan import Fault
from trial import Trial

QUIET, EXACT, UNDECIDED, MISSED = "quiet", "exact", "undecided", "missed"
FALSE_ALARM, INNOCENT = "false alarm", "innocent"
FINISHED, BLOCKED = "finished", "blocked"  # without stallwatch
BROKEN = "broken"  # the job did not do as planned, so it measures nothing
COLUMNS = (QUIET, FINISHED, BLOCKED, EXACT, UNDECIDED, MISSED, INNOCENT, FALSE_ALARM, BROKEN)
AS_HOPED = (QUIET, FINISHED, BLOCKED, EXACT)


@dataclass(frozen=True)
class Result:
    outcome: str
    detail: str = ""


def judge(trial: Trial) -> Result:
    incidents = list(trial.incidents().values())
    warnings = trial.agent.warnings(trial.name) if trial.agent else []
    fault = trial.plan.fault
    if fault is None:
        return _judge_healthy(trial, incidents, warnings)
    if trial.fired_at is None:
        if incidents and not any(trial.statuses.values()):
            return Result(FALSE_ALARM, f"{_verdict(incidents[0])}, and the fault never fired")
        return Result(BROKEN, f"the fault never fired; statuses {trial.statuses}")
    if trial.has_finished:
        return Result(BROKEN, "it finished in spite of the fault")
    if trial.agent is None:
        return Result(BLOCKED, f"statuses {trial.statuses}" if trial.statuses else "")
    results = [_judge_incident(incident, fault, trial.fired_at) for incident in incidents]
    return max(results, key=lambda result: COLUMNS.index(result.outcome), default=Result(MISSED))


def _judge_healthy(trial: Trial, incidents: list[dict], warnings: list[dict]) -> Result:
    if not trial.has_finished:
        said = "".join(f"; {_verdict(incident)}" for incident in incidents)
        return Result(BROKEN, f"it did not finish; statuses {trial.statuses}{said}")
    if trial.agent is None:
        return Result(FINISHED)
    if incidents:
        return Result(FALSE_ALARM, _verdict(incidents[0]))
    kinds = sorted({warning["kind"] for warning in warnings})
    if not trial.was_watched:
        return Result(BROKEN, "the agent never listed all its ranks")
    # Other warnings, such as of a slow rank, may be true of a healthy job.
    return Result(FALSE_ALARM if "diverged" in kinds else QUIET, f"warned: {', '.join(kinds)}" if kinds else "")


def _judge_incident(incident: dict, fault: Fault, fired_at: float) -> Result:
    delay = datetime.fromisoformat(incident["detected_at"].replace("Z", "+00:00")).timestamp() - fired_at
    detail = f"{_verdict(incident)} after {delay:.1f} s"
    named = {culprit["rank"] for culprit in incident["culprits"]}
    if delay < -0.01:  # the incident's time is rounded
        return Result(FALSE_ALARM, f"{detail}, before the fault")
    if incident["undecided"] or not named:
        return Result(UNDECIDED, detail + (", without the culprit" if named and fault.rank not in named else ""))
    return Result(EXACT if named == {fault.rank} else INNOCENT, detail)


def _verdict(incident: dict) -> str:
    return f"{incident['cause']}/{incident['reason']} {sorted(culprit['rank'] for culprit in incident['culprits'])}"


def line(trial: Trial, result: Result) -> str:
    fault = trial.plan.fault
    planted = f"{fault.kind} rank {fault.rank} step {fault.step}" if fault else "healthy"
    return (
        f"{trial.name:5} {planted:30} {result.outcome:11} {trial.seconds:4.1f} s  {result.detail:40}  "
        f"{trial.plan.world_size} ranks {','.join(trial.plan.features())}"
    )


def table(results: dict[Trial, Result]) -> str:
    rows: dict[str, Counter[str]] = {}
    for trial, result in results.items():
        for name in (trial.plan.fault.kind, "all faults") if trial.plan.fault else ("healthy",):
            rows.setdefault(name, Counter())[result.outcome] += 1
    columns = [column for column in COLUMNS if any(row[column] for row in rows.values())]
    lines = [f"{'':16}{'jobs':>6}" + "".join(f"{column:>13}" for column in columns)]
    for name in sorted(rows, key=lambda name: (name != "healthy", name == "all faults", name)):
        lines.append(f"{name:16}{rows[name].total():6}" + "".join(f"{rows[name][column]:13}" for column in columns))
    return "\n".join(lines)
