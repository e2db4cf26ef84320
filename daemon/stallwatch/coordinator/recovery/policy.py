"""Decides whether a job should be stopped, tried again, or tried again without some nodes. It does no I/O.

The verdict alone gives a first decision (model/recovery.py). This adds the operator's overrides, the job's earlier
attempts, and what has happened to the cluster's nodes. Whether and when it is carried out is for monitor/policy.py.
"""

from collections.abc import Collection, Sequence

from stallwatch.coordinator.recovery.node_health import culprit_nodes
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.recovery import Action, Decision
from stallwatch.model.text import counted, duration, listed
from stallwatch.settings.recovery import RecoverySettings

SAME_COUNT_SHARE = 0.01  # two counts of collectives that differ by less are taken for the same point


def decide(
    record: IncidentRecord,
    earlier: Sequence[IncidentRecord],
    replaced: Collection[str],
    unfit: Collection[str],
    settings: RecoverySettings,
) -> Decision:
    """`record` holds the first decision. `earlier` are the incidents of the job's earlier attempts, latest first.

    `replaced` are the nodes that other incidents have taken out. Both cover only `settings.window`.
    """
    decision = _by_fault(record, unfit, settings)
    window = duration(settings.window)
    if decision.action is Action.REPLACE_NODE:
        added = set(decision.faulty_nodes).difference(replaced)
        if added and len(added) + len(replaced) > settings.max_nodes:
            limit = f"at most {counted(settings.max_nodes, 'node')} may be taken out in {window}"
            decision = Decision(Action.RETRY, f"{decision.action_reason} But {limit} (recovery.max_nodes).")
    is_overridden = _override(record, settings) is not None
    if decision.action is Action.RETRY and not is_overridden and earlier and _repeats(record, earlier[0]):
        why = f"The same fault ended the previous attempt (incident {earlier[0].id}), and the job got no further."
        return Decision(Action.STOP, why)
    if decision.action is not Action.STOP and len(earlier) >= settings.max_retries:
        why = f"The job may be tried again {counted(settings.max_retries, 'time')} in {window} (recovery.max_retries)."
        return Decision(Action.STOP, f"{why} That is used up.", decision.faulty_nodes)
    return decision


def _override(record: IncidentRecord, settings: RecoverySettings) -> tuple[str, Action] | None:
    """A reason is more specific than a cause, so it wins."""
    words = str(record.reason), str(record.cause)
    return next(((word, settings.actions[word]) for word in words if word in settings.actions), None)


def _by_fault(record: IncidentRecord, unfit: Collection[str], settings: RecoverySettings) -> Decision:
    blamed = culprit_nodes(record)
    if override := _override(record, settings):
        word, action = override
        why = f"The setting recovery.actions says `{action}` for `{word}`."
        if action is not Action.REPLACE_NODE:
            return Decision(action, why)
        if nodes := record.faulty_nodes or tuple(sorted(blamed)):
            return Decision(action, why, nodes)
        return Decision(Action.RETRY, f"{why} But no node is at fault.")
    if record.action is Action.RETRY and (nodes := tuple(sorted(blamed.intersection(unfit)))):
        return Decision(Action.REPLACE_NODE, f"A GPU of {listed(nodes)} already needed service.", nodes)
    return Decision(Action(str(record.action)), record.action_reason, record.faulty_nodes)


def _repeats(record: IncidentRecord, previous: IncidentRecord) -> bool:
    """Whether it is the same fault, and the job is known to have got no further."""
    if record.fingerprint != previous.fingerprint or previous.action is Action.REPLACE_NODE:
        return False
    if record.collectives is None or previous.collectives is None:
        return False
    gain, slack = record.collectives - previous.collectives, SAME_COUNT_SHARE * previous.collectives
    if names := record.loop_counters.keys() & previous.loop_counters.keys():
        return gain <= slack and all(record.loop_counters[name] <= previous.loop_counters[name] for name in names)
    # Each attempt counts from zero, so a lower count says nothing. An equal one means the same stretch of work.
    return abs(gain) <= slack
