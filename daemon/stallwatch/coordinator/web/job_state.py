"""The state of a job as users see it, in `status`, the pages and the API alike.

The monitor's own state says whether a job needs inspecting. A job in which nobody waits for anybody needs none, and
may still be frozen. So "progressing" is shown only where the ranks' latest reports bear it out.
"""

from typing import NamedTuple

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor.machine import SHOW_SUSPECT_AFTER_S
from stallwatch.coordinator.monitor.states import PUBLIC_WORDS, State
from stallwatch.model.text import counted

IDLE_AFTER_S = 5.0
LONGEST_STEP_S = 30.0  # ranks may work for this long between two collectives, and still count as progressing
_PROGRESSING, _SUSPECT = PUBLIC_WORDS[State.PROGRESSING], PUBLIC_WORDS[State.SUSPECT]


class ShownState(NamedTuple):
    """One of the API's words, and what lies behind it, for people."""

    word: str
    detail: str = ""


def shown_state(monitor_word: str, job: JobSummary, stall_after_s: float) -> ShownState:
    if job.lost_s and job.reachable < job.live:
        is_known = monitor_word == PUBLIC_WORDS[State.INCIDENT]
        missing = counted(job.live - job.reachable, "rank")
        return ShownState(monitor_word if is_known else _SUSPECT, f"contact is lost with {missing}")
    if monitor_word not in (_PROGRESSING, _SUSPECT):
        return ShownState(monitor_word)
    doubt = _doubt(job, stall_after_s)
    return ShownState(_SUSPECT if doubt else monitor_word, doubt)


def _doubt(job: JobSummary, stall_after_s: float) -> str:
    """Why the job cannot be called progressing, if so."""
    if job.failed:
        return f"{counted(job.failed, 'rank')} failed"
    if job.live and not job.reachable:
        return "no agent watches its ranks"
    if job.suspended:
        return "every rank is stopped"
    if job.silent and job.still_s >= SHOW_SUSPECT_AFTER_S:
        return f"no heartbeat from {counted(job.silent, 'rank')}"
    if job.idle_s >= IDLE_AFTER_S:
        return "no rank shows a sign of work"
    if job.still_s >= min(LONGEST_STEP_S, stall_after_s):
        return "no collective is being called"
    return ""
