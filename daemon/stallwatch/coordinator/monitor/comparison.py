"""Compares two inspections of one job, to tell whether anything has moved between them."""

from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.verdict import Verdict

_QUIET_CPU_SHARE = 0.1  # gloo uses more than this while it moves data


def is_blocked(rank: RankEvidence) -> bool:
    """Whether the rank cannot go on until a peer does something."""
    return (
        rank.wait is not None
        or rank.at_device_sync
        or any(not entry.done and not rank.groups[entry.group].group.on_host for entry in rank.entries)
        or any(state.connecting for state in rank.groups)
    )


def is_on_host(rank: RankEvidence) -> bool:
    """Whether all of the rank's groups run on the CPU."""
    return all(state.group.on_host for state in rank.groups)


def is_unchanged(before: RankEvidence, now: RankEvidence) -> bool:
    """Whether the rank is the same in every fact that decides who is late."""

    def facts(rank: RankEvidence) -> object:
        return rank.presence, rank.current, rank.phase, rank.groups, rank.wait, is_blocked(rank), rank.exit is None

    return facts(before) == facts(now)


def is_settled(earlier: Evidence, later: Evidence, interval_s: float, still_s: float = 0.0) -> bool:
    """Whether every blocked rank is exactly where it was, and is neither sending nor receiving data.

    Ranks that have made progress within `still_s` are left out.
    """

    def place(rank: RankEvidence) -> object:
        return rank.wait, rank.stack, [x[:4] for x in rank.entries[-4:]], rank.groups_created

    for rank, now in later.ranks.items():
        before = earlier.ranks.get(rank)
        if now.exit or not is_blocked(now) or now.still_s < still_s:
            continue
        if before is None or now.still_s < interval_s or place(before) != place(now):
            return False
        if is_on_host(now) and now.cpu_s - before.cpu_s > _QUIET_CPU_SHARE * interval_s:
            return False
    return True


def still_has_entries(evidence: Evidence, verdict: Verdict) -> bool:
    """Whether the evidence holds the entries that a mismatch was found in. Only then can it overturn that verdict."""
    compared = (evidence.ranks.get(rank) for side in verdict.sides if not side.has_no_entry for rank in side.ranks[:2])
    return all(
        rank is not None
        and rank.exit is None
        and any(x.position == verdict.position and rank.groups[x.group].group == verdict.group for x in rank.entries)
        for rank in compared
    )
