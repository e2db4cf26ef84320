"""What lint reports: the rules, their findings, and the files it could not read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """One kind of mistake that lint reports, with advice on fixing it."""

    id: str
    title: str
    fix: str


RANK_BRANCH = Rule(
    "rank-branch",
    "A collective is reached only by some ranks",
    "Call the collective on every rank. Put only the code that uses its result under the condition.",
)
LOCAL_CONDITION = Rule(
    "local-condition",
    "A collective depends on rank-local data, the local clock or randomness",
    "Make the condition the same on all ranks: all_reduce or broadcast the flag, then branch on the result.",
)
UNEVEN_LOOP = Rule(
    "uneven-loop",
    "A loop with a collective runs a different number of times on each rank",
    "Give every rank the same number of steps: pad the data, drop the extra batches, or all_reduce the count with MIN. "
    "With DDP, you can instead run the loop under model.join().",
)
SWALLOWED_EXCEPTION = Rule(
    "swallowed-exception",
    "A rank that catches an exception and continues skips a collective",
    "Raise the exception again. Or catch it only around the local work, all_reduce a failure flag, and skip the step "
    "on every rank.",
)
PARTIAL_NEW_GROUP = Rule(
    "partial-new-group",
    "A process group is created by only some ranks",
    "Create every group on every rank, even non-members, in the same order. Or pass use_local_synchronization=True.",
)
SET_ORDER = Rule(
    "set-order",
    "Collectives are called in a loop over a set, whose order can differ between ranks",
    "Loop over sorted(...) instead, with a key that is different for every item.",
)
RULES = (RANK_BRANCH, LOCAL_CONDITION, UNEVEN_LOOP, SWALLOWED_EXCEPTION, PARTIAL_NEW_GROUP, SET_ORDER)


@dataclass(frozen=True)
class Hop:
    """One call on the path from a condition to the collective."""

    line: int
    function: str
    code: str


@dataclass(frozen=True)
class Finding:
    """A condition or loop that makes ranks call different collectives.

    `line` and `column` count from 1. `path` ends at the collective.
    """

    file: str
    line: int
    column: int
    rule: str
    message: str
    condition: str
    collective: str
    path: tuple[Hop, ...]
    fix: str


@dataclass(frozen=True)
class Unreadable:
    """A path that could not be linted, and why."""

    file: str
    reason: str


@dataclass(frozen=True)
class Report:
    """The result of a lint run.

    `files` and `lines` count what was read. `suppressed` counts the findings that a comment turned off.
    """

    findings: tuple[Finding, ...] = ()
    unreadable: tuple[Unreadable, ...] = ()
    files: int = 0
    lines: int = 0
    suppressed: int = 0
