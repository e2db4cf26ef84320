"""When a verdict becomes an incident.

Most verdicts never do: in a healthy job, some rank is often a little late. A proof is due at once. Any other verdict is
held back until the job has shown no sign of work for long enough, or until its timeout is near.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor.comparison import is_blocked, is_on_host
from stallwatch.coordinator.monitor.policy import STARTUP_FACTOR, Policy
from stallwatch.diagnosis.exits import was_killed
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.heartbeat import HEARTBEAT_S
from stallwatch.model.recovery import Action
from stallwatch.model.text import duration
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Presence, Reason, WaitKind

REPORT_BY_SHARE = 0.9  # of a timeout: by then a wait is reported even if the late rank is working
MAX_TIE_S = 30.0  # how long a tied mismatch waits for the members that have not called anything yet
OTHER_NODES_S = 5.0  # how long a job that is new to us waits for its other nodes to report


class Due(NamedTuple):
    """How long a verdict must still be held back, and why. At zero seconds or less, it becomes an incident."""

    seconds: float
    why: str


def when_due(verdict: Verdict, evidence: Evidence, job: JobSummary, threshold_s: float) -> Due:
    if verdict.cause is not Cause.EXITED and _is_shutting_down(evidence):
        return Due(threshold_s, "the job was told to end, and ranks do not clean up in step")
    if verdict.proven:
        return _when_proof_is_due(verdict, evidence, job, threshold_s)
    if job.suspended or not job.waiting:
        return Due(threshold_s, "the job is suspended" if job.suspended else "no rank is waiting any more")
    ranks = [rank for rank in evidence.ranks.values() if rank.exit is None and rank.presence is Presence.WATCHED]
    near_timeout_s = REPORT_BY_SHARE * job.timeout_s - job.waited_s if job.timeout_s else math.inf
    if not any(map(is_blocked, ranks)):
        return Due(near_timeout_s, "no rank is blocked, so the operation may have been left open on purpose")
    if verdict.cause is Cause.STALLED and not verdict.culprits and not verdict.undecided:
        return Due(near_timeout_s, "no agent watches the late rank, so it may be working")
    if verdict.cause in (Cause.STUCK, Cause.DEADLOCK) and not evidence.settled and all(map(is_on_host, ranks)):
        return Due(min(threshold_s, near_timeout_s), "gloo may still be moving data")
    if _waits_for_busy_gpu(verdict, ranks):
        return Due(min(threshold_s, near_timeout_s), "a GPU is still computing")
    if verdict.cause is Cause.STUCK and job.joined and not verdict.culprits and _is_connecting(verdict, ranks):
        threshold_s *= STARTUP_FACTOR
    quiet_s = _quiet_s(verdict, ranks, job)
    why = f"the last sign of work was {duration(max(quiet_s, 0.0))} ago, and the threshold is {duration(threshold_s)}"
    return Due(min(threshold_s - quiet_s, near_timeout_s), why)


def when_abort_is_due(
    verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy, action: Action | str | None = None
) -> Due:
    """How much longer the job of an incident must be spared, with a sentence for its log. It is then read again.

    This alone decides whether a live job may be ended, under `abort` and `recover` alike.
    """
    due = _when_ending_is_safe(verdict, evidence, job, policy)
    return max(due, _when_recovery_is_due(verdict, evidence, job, policy, action)) if policy.recover else due


def _when_ending_is_safe(verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy) -> Due:
    if verdict.proven:
        return Due(0.0, "")
    if not policy.aborts(verdict.proven):
        return Due(
            math.inf,
            "Not aborted: this verdict is not proven, and stall_after is not set. "
            "To abort on a stall too, set it, for example with STALLWATCH_STALL_AFTER=5m.",
        )
    idle_s = policy.ending_threshold_s(job)
    if policy.stall_after is None:
        why = f"Not ended yet: this verdict is not proven, so the job must first be idle for {duration(idle_s)}. "
        why += "To end it sooner, set STALLWATCH_STALL_AFTER."
    else:
        why = f"Not aborted yet: the job has not been idle for its stall_after of {duration(policy.stall_after)}. "
        why += "To abort sooner, lower STALLWATCH_STALL_AFTER."
    return Due(short_of_threshold_s(verdict, evidence, job, idle_s), why)


def fault_age_s(verdict: Verdict, evidence: Evidence, job: JobSummary) -> float:
    """How long ago the fault happened."""
    exits = [each.exit.age_s for rank in verdict.culprit_ranks if (each := evidence.ranks.get(rank)) and each.exit]
    if exits or verdict.finished:
        return max(exits, default=0.0)
    # It happened somewhere between two heartbeats, so count half of one.
    return max(job.still_s, job.waited_s) + HEARTBEAT_S / 2


def short_of_threshold_s(verdict: Verdict, evidence: Evidence, job: JobSummary, threshold_s: float) -> float:
    """How much longer the job must be idle to reach its threshold. Above zero, it may only be slow."""
    late = verdict.culprit_ranks if verdict.cause is Cause.STALLED else ()
    quiet_s = min([job.still_s, *(evidence.ranks[rank].idle_s for rank in late if rank in evidence.ranks)])
    return 0.0 if verdict.proven else max(0.0, threshold_s - quiet_s)


def _when_recovery_is_due(
    verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy, action: Action | str | None
) -> Due:
    """The further reasons to wait that `recover` has."""
    if job.recovers_itself():
        return Due(math.inf, "Left alone: this job gets over the loss of a rank by itself. To end it, use `abort`.")
    delays = [Due(0.0, "")]
    if verdict.cause is Cause.EXITED and any(map(_may_carry_on, evidence.ranks.values())):
        why = "Not ended yet: the other ranks may carry on without the rank that has exited."
        delays.append(Due(policy.ending_threshold_s(job) - job.idle_s, why))
    if action in (Action.RETRY, Action.REPLACE_NODE):
        why = f"Not ended yet: retries are at least {duration(policy.recovery.cool_down)} apart (recovery.cool_down)."
        delays.append(Due(policy.recovery.cool_down - job.since_retry_s, why))
    return max(delays)


def recovers_after_end(record: IncidentRecord, job: JobSummary, policy: Policy) -> bool:
    """Whether to act on a job whose ranks have all ended. One that has finished, or was cancelled, is left so."""
    return policy.recover and bool(record.action) and not job.live and job.has_crashed() and not job.recovers_itself()


def _may_carry_on(rank: RankEvidence) -> bool:
    """Whether a rank is alive, and has either caught its peer's error or is not waiting for that peer."""
    if rank.exit or rank.told_to_end:
        return False
    return not rank.failure.uncaught if rank.failure else not is_blocked(rank)


def with_notes(verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy) -> Verdict:
    """Says so if the verdict is due only because the timeout is near, and if an abort is held back."""
    only_slow = short_of_threshold_s(verdict, evidence, job, policy.threshold_s(job)) > 0
    slow = (
        f"The job may only be slow. It is reported because it has waited for {duration(job.waited_s)}, "
        f"and its timeout is {duration(job.timeout_s)}."
    )
    seconds, why = when_abort_is_due(verdict, evidence, job, policy)
    held_back = why if policy.abort and job.live and seconds > 0 else ""
    return replace(verdict, notes=tuple(filter(None, (slow if only_slow else "", *verdict.notes, held_back))))


def _when_proof_is_due(verdict: Verdict, evidence: Evidence, job: JobSummary, threshold_s: float) -> Due:
    delays = [Due(0.0, "it is proven")]
    if len(evidence.ranks) < evidence.world_size and job.live:
        delays.append(Due(OTHER_NODES_S - job.known_s, "the job's other nodes may be about to report"))
    if verdict.undecided and any(side.has_no_entry for side in verdict.sides) and job.waiting and not job.failed:
        why = "the ranks are tied, and those that have not called anything yet may decide it"
        delays.append(Due(min(threshold_s, MAX_TIE_S) - job.still_s, why))
    return max(delays)


def _is_shutting_down(evidence: Evidence) -> bool:
    """A launcher also signals the ranks after one has crashed. That does not count, as the crash is a fault."""
    ranks = evidence.ranks.values()
    return any(rank.told_to_end for rank in ranks) and not any(was_killed(x) and not x.told_to_end for x in ranks)


def _waits_for_busy_gpu(verdict: Verdict, ranks: list[RankEvidence]) -> bool:
    """Seen from the CPU, a long queue of kernels looks like a hang."""
    if verdict.reason in (Reason.GPU_FAULT, Reason.NETWORK) or verdict.cause in (Cause.MISMATCH, Cause.DEADLOCK):
        return False
    culprits = set(verdict.culprit_ranks)
    awaited = (x for x in ranks if verdict.cause is Cause.STUCK or (x.at_device_sync and x.rank in culprits))
    return any(rank.hardware and rank.hardware.busy for rank in awaited)


def _is_connecting(verdict: Verdict, ranks: list[RankEvidence]) -> bool:
    """NCCL connects a group when it is made or first used, which can take minutes in a large job."""
    if any(rank.wait and rank.wait.kind is WaitKind.NEW_GROUP for rank in ranks):
        return True
    group = verdict.group
    has_worked = any(entry.done and rank.groups[entry.group].group == group for rank in ranks for entry in rank.entries)
    return group is not None and not group.on_host and verdict.position <= 1 and not has_worked


def _quiet_s(verdict: Verdict, ranks: list[RankEvidence], job: JobSummary) -> float:
    """Since the last sign of work. Any working rank counts: the late one may wait for it through a file or a lock."""
    late = set(verdict.culprit_ranks if verdict.cause is Cause.STALLED else ())
    if verdict.cause is not Cause.STUCK and (verdict.cause is Cause.DEADLOCK or verdict.undecided):
        # Unfinished work on a GPU does not block a rank, and a wait that was only guessed may not be one.
        late = {rank.rank for rank in ranks if rank.wait is None or rank.wait.kind is WaitKind.WORK}
    quiet_s = min([job.still_s, *(rank.idle_s for rank in ranks if rank.rank in late or not is_blocked(rank))])
    return min(quiet_s, job.lost_s) if verdict.cause is Cause.LOST else quiet_s
