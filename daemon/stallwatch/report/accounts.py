"""Text about whose job it was and what its incidents have cost, for the terminal, the webhook and the pages."""

from collections.abc import Callable, Sequence

from stallwatch.incidents.filters import UNKNOWN
from stallwatch.incidents.logs import AttemptRecord
from stallwatch.incidents.lost_time import LostTime
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.sums import By
from stallwatch.model.incident import Document
from stallwatch.model.text import counted, duration, listed
from stallwatch.model.vocabulary import Reason


def owner_text(job: IncidentRecord | AttemptRecord) -> str:
    """Such as 'user ada, team vision, Slurm job 17'. Empty if nothing is known."""
    names = {
        "user": job.user,
        "team": job.team,
        "Slurm account": job.slurm_account,
        "Slurm job": job.slurm_job,
        "namespace": job.namespace,
        "workload": job.workload,
    }
    return ", ".join(f"{label} {name}" for label, name in names.items() if name)


def lost_text(lost: LostTime, world_size: int) -> str:
    parts = [f"{duration(lost.to_verdict_s)} to the verdict"]
    if lost.to_moving_s:
        parts += [f"{duration(lost.to_restart_s)} to the restart", f"{duration(lost.to_moving_s)} until it trained"]
    else:
        parts.append(f"{duration(lost.to_restart_s)} after it")
    return (
        f"{'' if lost.is_complete else 'at least '}{duration(lost.total_s * world_size)} of GPU time, which is "
        f"{duration(lost.total_s)} on {counted(world_size, 'rank')} ({', '.join(parts)})"
    )


def estimate_text(lost: LostTime, world_size: int) -> str:
    if lost.timeout_estimate_s is None:
        return UNKNOWN
    return f"{duration(lost.timeout_estimate_s * world_size)} of GPU time (an estimate)"


def bug_text(bug: Document) -> str:
    """Such as 'mismatch (branch), train.py:12 in main', from the bug's latest incident."""
    reason = "" if bug["reason"] in (None, Reason.UNKNOWN) else f" ({bug['reason']})"
    return f"{bug['cause']}{reason}{', ' + bug['place'] if bug['place'] else ''}" if bug["bug"] else ""


def short_time(time: str) -> str:
    """'2026-12-25 05:12' for '2026-12-25T05:12:32.100Z'."""
    return time[:16].replace("T", " ")


def summary_table(sums: Sequence[Document], by: By) -> list[list[str]]:
    """A heading, and a row for each sum."""
    columns: dict[str, Callable[[Document], str]] = {by.upper(): lambda x: x[by] or UNKNOWN}
    if by is By.JOB:
        columns["JOB"] = lambda x: "/".join(filter(None, (x["namespace"], x["job"])))
        columns["OWNER"] = lambda x: listed([*x["teams"], *x["users"]], 2) or UNKNOWN
    columns["INCIDENTS"] = lambda x: f"{x['incidents']:,}"
    if by is By.NODE:
        columns["AGAINST NODE"] = lambda x: f"{x['against_node']:,}"
    columns["GPU TIME LOST"] = lambda x: duration(x["lost_gpu_s"]) + "+" * bool(x["incomplete"])
    if by is not By.BUG:
        columns["TO VERDICT"] = lambda x: duration(x["to_verdict_gpu_s"])
        columns["TO RESTART"] = lambda x: duration(x["to_restart_gpu_s"])
        columns["TO TRAINING"] = lambda x: duration(x["to_moving_gpu_s"])
    columns["WITH TIMEOUT (EST.)"] = lambda x: duration(x["timeout_estimate_gpu_s"])
    if by is By.BUG:
        columns["FIRST SEEN (UTC)"] = lambda x: short_time(x["first_seen"])
    columns["LAST SEEN (UTC)"] = lambda x: short_time(x["last_seen"])
    if by is By.BUG:
        columns["WHAT"] = bug_text
    return [list(columns), *([cell(each) for cell in columns.values()] for each in sums)]
