"""When a verdict becomes an incident.

Most verdicts never do: in a healthy job, some rank is often a little late. A proof is due at once. Any other verdict is
held back until the job has shown no sign of work for long enough, or until its hard limit or its timeout is near.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from stallwatch.coordinator.jobs.summary import JobSummary
from stallwatch.coordinator.monitor.comparison import is_blocked, is_on_host
from stallwatch.coordinator.monitor.policy import IDLE_FACTOR, STARTUP_FACTOR, Policy
from stallwatch.diagnosis.activity import holds_exception
from stallwatch.diagnosis.exits import was_killed
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.blockers import RHYTHM_FACTOR
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.heartbeat import HEARTBEAT_S
from stallwatch.model.recovery import Action
from stallwatch.model.text import duration
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Phase, Presence, Reason, WaitKind

REPORT_BY_SHARE = 0.9  # of a timeout: by then a wait is reported even if the late rank is working
MAX_TIE_S = 30.0  # how long a tied mismatch waits for the members that have not called anything yet
OTHER_NODES_S = 5.0  # how long a job that is new to us waits for its other nodes to report


class Due(NamedTuple):
    """How long a verdict must still be held back, and why. At zero seconds or less, it becomes an incident."""

    seconds: float
    why: str


def when_due(verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy) -> Due:
    threshold_s = policy.threshold_s(job)
    if verdict.cause is not Cause.EXITED and _is_shutting_down(evidence, verdict.proven):
        return Due(threshold_s, "the job was told to end, and ranks do not clean up in step")
    if verdict.proven:
        return _when_proof_is_due(verdict, evidence, job, threshold_s)
    if job.suspended or not (job.waiting or evidence.idle):
        return Due(threshold_s, "the job is suspended" if job.suspended else "no rank is waiting any more")
    near_timeout_s = REPORT_BY_SHARE * job.timeout_s - job.waited_s if job.timeout_s else math.inf
    seconds, why = _when_stall_is_due(verdict, evidence, job, threshold_s)
    return Due(min(seconds, near_timeout_s, _limit_left_s(verdict, evidence, job, policy)), why)


def when_abort_is_due(
    verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy, action: Action | str | None = None
) -> Due:
    """How much longer the job of an incident must be spared, with a sentence for its log. It is then read again.

    This alone decides whether a live job may be ended, under `abort` and `recover` alike.
    """
    due = _when_ending_is_safe(verdict, evidence, job, policy)
    return max(due, _when_recovery_is_due(verdict, evidence, job, policy, action)) if policy.recover else due


def _when_ending_is_safe(verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy) -> Due:
    threshold_s, limit_s = policy.threshold_s(job), _limit_left_s(verdict, evidence, job, policy)
    if verdict.in_debugger:
        return Due(threshold_s, "Not aborted: a rank is in a debugger.")
    if verdict.proven or limit_s <= 0:
        return Due(0.0, "")
    if verdict.idle:
        limit = f"of {duration(policy.hard_limit)}" if policy.hard_limit else "(set it with STALLWATCH_HARD_LIMIT)"
        return Due(
            limit_s, f"Not aborted: an idle job may be waiting for data, so only its hard limit {limit} ends it."
        )
    if not policy.aborts(verdict.proven):
        return Due(
            limit_s,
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
    return Due(min(limit_s, _short_of_threshold_s(verdict, evidence, job, idle_s)), why)


def fault_age_s(verdict: Verdict, evidence: Evidence, job: JobSummary) -> float:
    """How long ago the fault happened."""
    exits = [each.exit.age_s for rank in verdict.culprit_ranks if (each := evidence.ranks.get(rank)) and each.exit]
    if exits or verdict.finished:
        return max(exits, default=0.0)
    # It happened somewhere between two heartbeats, so count half of one.
    return max(job.still_s, job.waited_s, job.longest_still_s * verdict.partial) + HEARTBEAT_S / 2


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
    """Whether to act on a job whose ranks have all ended. Not if it has finished, was cancelled or was debugged."""
    if not (policy.recover and record.action) or record.reason is Reason.DEBUGGER:
        return False
    return not job.live and job.has_crashed() and not job.recovers_itself()


def _may_carry_on(rank: RankEvidence) -> bool:
    """Whether a rank is alive, and has either caught its peer's error or is not waiting for that peer."""
    if rank.exit or rank.told_to_end:
        return False
    return not rank.failure.uncaught if rank.failure else not is_blocked(rank)


def with_notes(verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy) -> Verdict:
    """Says so if the verdict is due only because of the hard limit or the timeout, and if an abort is held back."""
    first = ""
    if policy.hard_limit and not verdict.proven and _limit_left_s(verdict, evidence, job, policy) <= 0:
        first = f"The wait has passed the job's hard limit of {duration(policy.hard_limit)}."
    elif job.timeout_s and _short_of_threshold_s(verdict, evidence, job, policy.threshold_s(job)) > 0:
        first = (
            f"The job may only be slow. It is reported because it has waited for {duration(job.waited_s)}, "
            f"and its timeout is {duration(job.timeout_s)}."
        )
    seconds, why = when_abort_is_due(verdict, evidence, job, policy)
    held_back = why if policy.abort and job.live and seconds > 0 else ""
    return replace(verdict, notes=tuple(filter(None, (first, *verdict.notes, held_back))))


def _when_stall_is_due(verdict: Verdict, evidence: Evidence, job: JobSummary, threshold_s: float) -> Due:
    """The time that is left if neither the hard limit nor the timeout comes first."""
    ranks = _stopped_ranks(verdict, evidence)
    if evidence.idle and len(ranks) + job.ended < job.world_size:
        return Due(math.inf, "some ranks are not watched, and they may be working")
    if not (evidence.idle or any(map(is_blocked, ranks))):
        return Due(math.inf, "no rank is blocked, so the operation may have been left open on purpose")
    if verdict.cause is Cause.STALLED and not verdict.culprits and not verdict.undecided:
        return Due(math.inf, "no agent watches the late rank, so it may be working")
    is_settled = evidence.part_settled if verdict.partial else evidence.settled
    if verdict.cause in (Cause.STUCK, Cause.DEADLOCK) and not is_settled and all(map(is_on_host, ranks)):
        return Due(threshold_s, "gloo may still be moving data")
    if _waits_for_busy_gpu(verdict, ranks):
        return Due(threshold_s, "a GPU is still computing")
    if verdict.cause is Cause.STUCK and job.joined and not verdict.culprits and _is_connecting(verdict, ranks):
        threshold_s *= STARTUP_FACTOR
    # The late rank of a stopped part may be waiting for the moving part, as an evaluator waits for a checkpoint.
    may_wait_for_rest = verdict.partial and verdict.cause is Cause.STALLED and not any(map(holds_exception, ranks))
    if (verdict.idle or may_wait_for_rest) and job.joined:
        threshold_s *= IDLE_FACTOR
    quiet_s = _quiet_s(verdict, ranks, job)
    why = f"the last sign of work was {duration(max(quiet_s, 0.0))} ago, and "
    if (rhythm_s := _rhythm_s(ranks)) > threshold_s:
        return Due(rhythm_s - quiet_s, f"{why}waits of up to {duration(rhythm_s)} are usual at that line")
    return Due(threshold_s - quiet_s, f"{why}the threshold is {duration(threshold_s)}")


def _stopped_ranks(verdict: Verdict, evidence: Evidence) -> list[RankEvidence]:
    """The live, watched ranks. If a part of the job is still moving, that part is left out."""
    still_s = evidence.part_still_s if verdict.partial else 0.0
    ranks = evidence.ranks.values()
    return [x for x in ranks if x.exit is None and x.presence is Presence.WATCHED and x.still_s >= still_s]


def _still_s(verdict: Verdict, ranks: list[RankEvidence], job: JobSummary) -> float:
    return min((rank.still_s for rank in ranks), default=0.0) if verdict.partial else job.still_s


def _rhythm_s(ranks: list[RankEvidence]) -> float:
    """How long a wait is still normal where these ranks are. It is not for a rank that has failed."""
    if any(map(holds_exception, ranks)):
        return 0.0
    return RHYTHM_FACTOR * max((rank.usual_s for rank in ranks if not is_blocked(rank)), default=0.0)


def _limit_left_s(verdict: Verdict, evidence: Evidence, job: JobSummary, policy: Policy) -> float:
    """Before and after its process group, a job calls no collectives. Work done there is no wait."""
    ranks = _stopped_ranks(verdict, evidence)
    is_outside_group = evidence.idle and not any(rank.phase is Phase.RUNNING for rank in ranks)
    return policy.limit_left_s(job.idle_s if is_outside_group else _still_s(verdict, ranks, job))


def _short_of_threshold_s(verdict: Verdict, evidence: Evidence, job: JobSummary, threshold_s: float) -> float:
    """How much longer the job must be idle to reach its threshold. Above zero, it may only be slow."""
    ranks, late = _stopped_ranks(verdict, evidence), verdict.culprit_ranks if verdict.cause is Cause.STALLED else ()
    quiet_s = min([_still_s(verdict, ranks, job), *(evidence.ranks[x].idle_s for x in late if x in evidence.ranks)])
    return 0.0 if verdict.proven else max(0.0, max(threshold_s, _rhythm_s(ranks)) - quiet_s)


def _when_proof_is_due(verdict: Verdict, evidence: Evidence, job: JobSummary, threshold_s: float) -> Due:
    delays = [Due(0.0, "it is proven")]
    if len(evidence.ranks) < evidence.world_size and job.live:
        delays.append(Due(OTHER_NODES_S - job.known_s, "the job's other nodes may be about to report"))
    if verdict.undecided and any(side.has_no_entry for side in verdict.sides) and job.waiting and not job.failed:
        why = "the ranks are tied, and those that have not called anything yet may decide it"
        delays.append(Due(min(threshold_s, MAX_TIE_S) - job.still_s, why))
    if job.told_to_end and job.waiting and verdict.cause is not Cause.EXITED:
        delays.append(
            Due(OTHER_NODES_S - job.longest_still_s, "the signal to end may be on its way to the other ranks")
        )
    return max(delays)


def _is_shutting_down(evidence: Evidence, proven: bool) -> bool:
    """A launcher also signals the ranks after one has crashed. That does not count, as the crash is a fault.

    A signal to only some ranks does not end a job, so it holds back no proof.
    """
    ranks = evidence.ranks.values()
    if proven and any(x.exit is None and x.presence is Presence.WATCHED and not x.told_to_end for x in ranks):
        return False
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
    idle = (rank.idle_s for rank in ranks if rank.rank in late or not is_blocked(rank))
    # The job's summary may not show yet that a rank has just gone from its work into creating a group.
    arrived = (rank.still_s for rank in ranks if rank.wait and rank.wait.kind.creates_group)
    quiet_s = min([_still_s(verdict, ranks, job), *idle, *arrived])
    return min(quiet_s, job.lost_s) if verdict.cause is Cause.LOST else quiet_s
