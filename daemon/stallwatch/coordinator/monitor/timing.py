"""When a verdict becomes an incident, and how often to look. Pure: all times are passed in."""

from collections import deque
from dataclasses import dataclass

from stallwatch.coordinator.jobs.registry import JobSummary
from stallwatch.diagnosis.exits import was_killed
from stallwatch.model.cluster import STILL_AFTER_S
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Presence, Reason, WaitKind
from stallwatch.settings.schema import DEFAULT_GATHER_ALL_UP_TO, DEFAULT_SAMPLE_EVERY_S

DEFAULT_STALL_AFTER_S = 60.0
STARTUP_FACTOR = 5
WARN_AT_SHARE = 0.5
LAST_CALL_SHARE = 0.9
MAX_VOTE_S = 30.0  # how long a tie waits for members that have yet to show their hand
ROLL_CALL_S = 5.0  # how long a job that is new to us waits for its other nodes to report
DETAILED_RANKS = 64
_ROUTINE_WAITS = 3
_ROUTINE_WINDOW_S = 600.0
_QUIET_CPU_SHARE = 0.1


@dataclass(frozen=True)
class Policy:
    stall_after: float | None = None  # None where the user has not chosen one
    abort: bool = False
    sample_every: float = DEFAULT_SAMPLE_EVERY_S
    gather_all_up_to: int = DEFAULT_GATHER_ALL_UP_TO

    def threshold_s(self, pulse: JobSummary) -> float:
        return (self.stall_after or DEFAULT_STALL_AFTER_S) * (1 if pulse.joined else STARTUP_FACTOR)

    def aborts(self, verdict: Verdict) -> bool:
        return self.abort and (verdict.proven or self.stall_after is not None)

    def wanted_dumps(self, world_size: int, verdict: Verdict | None) -> frozenset[int]:
        is_small = world_size <= self.gather_all_up_to
        return frozenset(range(world_size) if is_small else representatives(world_size, verdict))


def representatives(world_size: int, verdict: Verdict | None) -> list[int]:
    """The culprits, and a few of every other kind of rank."""
    if world_size <= DETAILED_RANKS:
        return list(range(world_size))
    ranks: list[int] = []
    if verdict:
        ranks += verdict.culprit_ranks[: DETAILED_RANKS // 2]
        ranks += [rank for side in verdict.sides for rank in side.ranks[:2]]
        ranks += [rank for wait in verdict.waits for rank in wait.ranks[:2]]
    ranks += range(0, world_size, max(1, world_size // (8 if verdict else DETAILED_RANKS)))
    return list(dict.fromkeys(ranks))[:DETAILED_RANKS]


class InspectionDelay:
    """A job in which long waits are routine is not looked at for each of them."""

    def __init__(self) -> None:
        self._waits: deque[tuple[float, float]] = deque(maxlen=32)

    def note_harmless_wait(self, now: float, seconds: float) -> None:
        self._waits.append((now, seconds))

    def seconds(self, now: float, threshold_s: float) -> float:
        recent = sorted(seconds for at, seconds in self._waits if now - at < _ROUTINE_WINDOW_S)
        if len(recent) < _ROUTINE_WAITS:
            return STILL_AFTER_S
        return max(STILL_AFTER_S, min(1.5 * recent[-_ROUTINE_WAITS], threshold_s / 2))


def is_blocked(rank: RankEvidence) -> bool:
    return (
        rank.wait is not None
        or rank.at_device_sync
        or any(not entry.done and not rank.groups[entry.group].group.on_host for entry in rank.entries)
        or any(state.connecting for state in rank.groups)
    )


def _is_on_host(rank: RankEvidence) -> bool:
    return all(state.group.on_host for state in rank.groups)


def is_unchanged(before: RankEvidence, now: RankEvidence) -> bool:
    """In all that decides who is late."""

    def standing(rank: RankEvidence) -> object:
        return rank.presence, rank.current, rank.phase, rank.groups, rank.wait, is_blocked(rank), rank.exit is None

    return standing(before) == standing(now)


def is_settled(earlier: Evidence, later: Evidence, interval_s: float) -> bool:
    """Whether every blocked rank is exactly where it was, with no data moving under it."""

    def place(rank: RankEvidence) -> object:
        return rank.wait, rank.stack, [x[:4] for x in rank.entries[-4:]], rank.groups_created

    for rank, now in later.ranks.items():
        before = earlier.ranks.get(rank)
        if now.exit or not is_blocked(now):
            continue
        if before is None or now.still_s < interval_s or place(before) != place(now):
            return False
        if _is_on_host(now) and now.cpu_s - before.cpu_s > _QUIET_CPU_SHARE * interval_s:
            return False
    return True


def shows_position(evidence: Evidence, verdict: Verdict) -> bool:
    """Whether a second reading still has the entries that a verdict compared, and so may overturn it."""
    compared = (evidence.ranks.get(rank) for side in verdict.sides if not side.has_no_entry for rank in side.ranks[:2])
    return all(
        rank is not None
        and rank.exit is None
        and any(x.position == verdict.position and rank.groups[x.group].group == verdict.group for x in rank.entries)
        for rank in compared
    )


def _is_winding_down(evidence: Evidence) -> bool:
    """Interrupted ranks clean up out of step. A launcher also signals ranks after a crash, which is another matter."""
    ranks = evidence.ranks.values()
    return any(rank.told_to_end for rank in ranks) and not any(was_killed(x) and not x.told_to_end for x in ranks)


def _is_setting_up(verdict: Verdict, ranks: list[RankEvidence]) -> bool:
    """NCCL connects a group as it is made or first used, which can take minutes in a large job."""
    if any(rank.wait and rank.wait.kind is WaitKind.NEW_GROUP for rank in ranks):
        return True
    group = verdict.group
    has_worked = any(entry.done and rank.groups[entry.group].group == group for rank in ranks for entry in rank.entries)
    return group is not None and not group.on_host and verdict.position <= 1 and not has_worked


def seconds_until_due(
    verdict: Verdict, evidence: Evidence, pulse: JobSummary, threshold_s: float, known_s: float, lost_s: float
) -> float:
    """Zero or less when the verdict should become an incident now."""
    ranks = [rank for rank in evidence.ranks.values() if rank.exit is None and rank.presence is Presence.WATCHED]
    if verdict.cause is not Cause.EXITED and _is_winding_down(evidence):
        return threshold_s
    if verdict.proven:
        due = ROLL_CALL_S - known_s if len(evidence.ranks) < evidence.world_size else 0.0
        has_absentees = any(side.has_no_entry for side in verdict.sides)
        if verdict.undecided and has_absentees and pulse.waiting and not pulse.failed:
            due = max(due, min(threshold_s, MAX_VOTE_S) - pulse.still_s)
        return due
    if pulse.suspended or not pulse.waiting:
        return threshold_s
    last_call_s = LAST_CALL_SHARE * pulse.timeout_s - pulse.waited_s if pulse.timeout_s else float("inf")
    if not any(map(is_blocked, ranks)) or (
        verdict.cause is Cause.STALLED and not verdict.culprits and not verdict.undecided
    ):
        return last_call_s  # work left open on purpose, or a late rank that we cannot see at work
    if verdict.cause in (Cause.STUCK, Cause.DEADLOCK) and not evidence.settled and all(map(_is_on_host, ranks)):
        return min(threshold_s, last_call_s)  # gloo may be moving data
    # A long queue of kernels looks like a hang from the host.
    held_up_by = [
        x for x in ranks if verdict.cause is Cause.STUCK or (x.at_device_sync and x.rank in verdict.culprit_ranks)
    ]
    is_faulty = verdict.reason in (Reason.GPU_FAULT, Reason.NETWORK) or verdict.cause in (
        Cause.MISMATCH,
        Cause.DEADLOCK,
    )
    if not is_faulty and any(rank.hardware and rank.hardware.busy for rank in held_up_by):
        return min(threshold_s, last_call_s)
    if verdict.cause is Cause.STUCK and pulse.joined and not verdict.culprits and _is_setting_up(verdict, ranks):
        threshold_s *= STARTUP_FACTOR
    # Anyone who is at work may be what the late rank waits for, through a file or a lock.
    late = set(verdict.culprit_ranks if verdict.cause is Cause.STALLED else ())
    if verdict.cause is not Cause.STUCK and (verdict.cause is Cause.DEADLOCK or verdict.undecided):
        # Work outstanding on a device does not block a rank, and a wait that is only guessed may be none.
        late = {rank.rank for rank in ranks if rank.wait is None or rank.wait.kind is WaitKind.WORK}
    quiet_s = min([pulse.still_s, *(rank.idle_s for rank in ranks if rank.rank in late or not is_blocked(rank))])
    if verdict.cause is Cause.LOST:
        quiet_s = min(quiet_s, lost_s)
    return min(threshold_s - quiet_s, last_call_s)
