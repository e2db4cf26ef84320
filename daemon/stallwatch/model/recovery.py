"""What should be done about a verdict, what stallwatch can do about it, and how two verdicts are matched."""

import hashlib
from typing import NamedTuple

from stallwatch.model.frames import Frame, user_frame
from stallwatch.model.text import listed
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Reason, Word


class Action(Word):
    """What should be done about an incident."""

    STOP = "stop"  # a restart would only fail again
    RETRY = "retry"
    REPLACE_NODE = "replace_node"  # try again without the faulty nodes


EXIT_STATUSES = {Action.RETRY: 86, Action.STOP: 87, Action.REPLACE_NODE: 88}  # of `stallwatch run`
ABORTED_STATUS = 86


class ActionKind(Word):
    """Something that stallwatch does about an incident."""

    # These end the job's ranks.
    ABORT = "abort"
    STOP = "stop"
    RETRY = "retry"
    REPLACE_NODE = "replace_node"
    # These tell whatever runs the job.
    COMMAND = "command"
    POD_CONDITION = "pod_condition"
    NODE_TAINT = "node_taint"
    SLURM_NOTE = "slurm_note"
    SLURM_DRAIN = "slurm_drain"
    SLURM_REQUEUE = "slurm_requeue"


ENDS_RANKS = frozenset({ActionKind.ABORT, ActionKind.STOP, ActionKind.RETRY, ActionKind.REPLACE_NODE})


class Outcome(Word):
    """How far an action got."""

    STARTED = "started"  # recorded before the action, so that a restart of the coordinator can complete it
    DONE = "done"
    INCOMPLETE = "incomplete"  # some agents could not be reached, and are told when they return
    FAILED = "failed"


UNFINISHED = (Outcome.STARTED, Outcome.INCOMPLETE)


class Decision(NamedTuple):
    """An action and the reason for it. The fields have the names that they have in `incident.json`."""

    action: Action
    action_reason: str
    faulty_nodes: tuple[str, ...] = ()  # for `replace_node`


def first_decision(verdict: Verdict) -> Decision:
    """What the verdict alone calls for. A wrong `stop` costs a night, so whatever is in doubt gets a `retry`."""
    if verdict.cause is Cause.MISMATCH or (verdict.cause is Cause.DEADLOCK and verdict.proven):
        if verdict.during_shutdown:
            return Decision(Action.RETRY, "The job had been told to end, so this may happen only in its clean-up.")
        return Decision(Action.STOP, f"A {verdict.cause} is a bug in the code, so a restart would meet it again.")
    if nodes := verdict.faulty_nodes:
        return Decision(Action.REPLACE_NODE, f"The evidence points to the hardware of {listed(nodes)}.", nodes)
    return Decision(Action.RETRY, "The fault may not happen again.")


def fingerprint(verdict: Verdict) -> str:
    """A short id that is the same for the same bug, whatever the rank, the host, the step or the checkout's folder.

    Fingerprints are stored and compared across releases, so the facts must stay as they are.
    """
    return hashlib.sha256(ascii(_facts(verdict)).encode()).hexdigest()[:12]


def _facts(verdict: Verdict) -> tuple[object, ...]:
    cause, reason = verdict.cause, verdict.reason
    if cause in (Cause.MISMATCH, Cause.DEADLOCK):
        # Which side is blamed depends on the number of ranks, so all sides count.
        sides = [side for side in verdict.sides if not side.has_no_entry]
        return cause.value, _lines([side.place for side in sides]) or sorted({side.action for side in sides})
    # Hardware fails on any line, and so does a process that is killed from outside.
    if reason in (Reason.GPU_FAULT, Reason.NETWORK):
        return (reason.value,)
    if cause is Cause.LOST or reason is Reason.SIGNAL:
        return cause.value, reason.value
    if verdict.failure:
        # Whether the process has already exited is a matter of timing, so the cause does not count.
        return verdict.failure.type, _lines([user_frame(verdict.failure.frames)])
    return cause.value, reason.value, _lines([x.place for x in verdict.culprits or verdict.sides])


def _lines(places: list[Frame | None]) -> list[tuple[str, int, str]]:
    return sorted({(x.file.rpartition("/")[2], x.line, x.function) for x in places if x})
