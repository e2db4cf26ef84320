"""Finds ranks that disagree about which groups to create.

Torch names a group by counting calls of new_group, so every rank must make every call, in the same order.
"""

from collections import defaultdict
from typing import NamedTuple

from stallwatch.diagnosis.view import Finding, JobView, Origin, fold_sides, outvoted
from stallwatch.diagnosis.wording import UNDECIDED
from stallwatch.model.collectives import Group
from stallwatch.model.ranks import Members, name_ranks
from stallwatch.model.text import counted, sentence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, WaitKind

ADVICE = "Call new_group on every rank, in the same order and with the same members, even on ranks outside the group."
_MAX_COUNTER_DIGITS = 9  # a longer name is a hash


class _Created(NamedTuple):
    """What a rank did with new_group: the group that it is forming, or else how many it has created."""

    name: str = ""
    members: Members | None = None
    total: int = 0

    def __str__(self) -> str:
        if self.members is None:
            return f"{counted(self.total, 'group')} so far, but not this one"
        return f"group {self.name} with {name_ranks(self.members)}"


def find_creation_mismatch(job: JobView) -> Finding | None:
    forming = {rank: group for rank in job.ranks if (group := _forming(job, rank))}
    if forming:
        forming = _misnamed(job) | forming
    for group in dict.fromkeys(forming.values()):
        if _is_counted(group):
            members = [rank for rank in group.members if job.is_known(rank)]
            if any(_went_past(job, rank, group, forming) for rank in members):
                return _finding(job, group, members, forming)
    return None


def _forming(job: JobView, rank: int) -> Group | None:
    """The group that a rank is connecting, if any. Gloo connects in new_group, and NCCL at the first operation."""
    wait = job.ranks[rank].wait
    if wait and wait.kind is WaitKind.NEW_GROUP and wait.group and rank in wait.group.members:
        return wait.group
    return next(
        (group for group, history in job.histories_of[rank].items() if history.connecting and not group.foreign), None
    )


def _is_observed(job: JobView, rank: int) -> bool:
    """Whether the hook saw the rank's call of new_group itself. An older hook only guessed from variables."""
    wait = job.ranks[rank].wait
    return wait is None or wait.kind is not WaitKind.NEW_GROUP or wait.observed


def _is_counted(group: Group) -> bool:
    """Whether the group's name comes from torch's counter."""
    return group.name.isdecimal() and len(group.name) <= _MAX_COUNTER_DIGITS


def _misnamed(job: JobView) -> dict[int, Group]:
    """Ranks whose newest group has a name that one of its members gave to a different group.

    Gloo may let such a rank return from new_group, so it is not found waiting there.
    """
    by_name = defaultdict(list)
    for group in filter(_is_counted, job.histories):
        by_name[group.name].append(group)
    return {
        rank: group
        for same_name in by_name.values()
        for group in same_name
        if len(same_name) > 1 and _is_contested(job, group)
        for rank in job.histories[group]
        if job.ranks[rank].groups_created == int(group.name) + 1
    }


def _is_contested(job: JobView, group: Group) -> bool:
    """Whether one of the group's members has a different group under the same name."""
    outsiders = (rank for rank in group.members if rank in job.ranks and rank not in job.histories[group])
    return any(
        other.name == group.name and other.members != group.members
        for rank in outsiders
        for other in job.histories_of[rank]
    )


def _went_past(job: JobView, rank: int, group: Group, forming: dict[int, Group]) -> bool:
    """Whether the rank has used this group's name for another group, so that it can never join this one."""
    each = job.ranks[rank]
    held = [*job.histories_of[rank], *([forming[rank]] if rank in forming else [])]
    joins = any((other.name, other.members) == (group.name, group.members) for other in held)
    return not joins and each.generation == job.newest_generation and each.groups_created > int(group.name)


def _finding(job: JobView, group: Group, members: list[int], forming: dict[int, Group]) -> Finding:
    def created(rank: int) -> _Created:
        if rank in forming:
            return _Created(forming[rank].name, forming[rank].members)
        return _Created(total=job.ranks[rank].groups_created)

    variants = defaultdict(list)
    for rank in members:
        variants[created(rank)].append(rank)
    outliers = outvoted(variants.values())
    counts = {rank: job.ranks[rank].groups_created for rank in members}
    if (
        outliers is None
        and len(set(counts.values())) > 1
        and len({forming[r].members for r in members if r in forming}) == 1
    ):
        # A tie between two names for one group. The ranks with the lower count have skipped a call.
        outliers = [rank for rank in members if counts[rank] < max(counts.values())]
    origins = {
        rank: Origin((rank in forming and job.ranks[rank].created_from) or job.ranks[rank].stack) for rank in members
    }
    ordered = sorted(variants.items(), key=lambda item: len(item[1]))
    details = " ".join(f"{sentence(name_ranks(ranks))} created {what}." for what, ranks in ordered[-3:])
    doubt = "" if outliers else f" {UNDECIDED}"
    verdict = Verdict(
        Cause.MISMATCH,
        proven=job.evidence.settled and all(_is_observed(job, rank) for rank in members),
        summary=f"The ranks made different calls to new_group, so the group can never form. {details}{doubt}",
        undecided=outliers is None,
        group=group,
        sides=fold_sides((rank, "new_group", str(created(rank)), origins[rank].stack) for rank in members),
        advice=ADVICE,
    )
    culprits = {rank: origins.pop(rank) for rank in outliers or members}
    return Finding(verdict, culprits, origins)
