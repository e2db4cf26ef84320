"""What to say when a log shows a failure and not its cause."""

import signal

from stallwatch.diagnosis.logs.view import LogView, earliest, first_by_rank, is_after, quote, what_it_did, who
from stallwatch.diagnosis.logs.waits import not_waiting, waiting_sides
from stallwatch.diagnosis.view import Finding
from stallwatch.model.job_log import EventKind as Kind
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence, signal_name
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause

_CANNOT_TELL = "The log cannot tell which rank is to blame."


def describe(view: LogView) -> Finding | None:
    """What happened first, or None if the log shows no failure at all."""
    told = earliest(view.log.of(Kind.TOLD_TO_END))
    stuck = earliest(view.log.of(Kind.WATCHDOG_STUCK))
    signalled = earliest(view.log.of(Kind.DUMP_SIGNAL))
    ended = earliest(view.log.of(Kind.EXIT))
    cause, quotes = Cause.STALLED, []
    had_failed = view.first_timeout or stuck or signalled or (told and is_after(told, view.first_wait))
    if told and not had_failed and (ended is None or ended.status == -signal.SIGTERM or is_after(ended, told)):
        told = next((x for x in view.log.of(Kind.TOLD_TO_END) if x.message), told)
        what = told.message or f"The job was told to end{f' on {told.host}' if told.host else ''}"
        cause, summary = (
            Cause.EXITED,
            f"{what}. No rank had failed, and the log cannot tell whether it was hanging.",
        )
        quotes.append(quote("The job was ended from outside", told.line))
    elif view.first_wait:
        cause, summary = _waits(view)
    elif stuck:
        ranks = first_by_rank(view.log.of(Kind.WATCHDOG_STUCK))
        cause = Cause.STUCK
        summary = (
            f"PyTorch's NCCL watchdog stopped{f' on {name_ranks(ranks)}' if ranks else ''}, and no line gives an "
            f"operation. {_CANNOT_TELL}"
        )
        quotes.append(quote(f"The watchdog of {who(stuck)} stopped", stuck.line))
    elif signalled:
        summary = f"A rank timed out, but its own lines are not in the log. {_CANNOT_TELL}"
        quotes.append(quote(f"{sentence(who(signalled))} heard of the timeout", signalled.line))
    elif ended:
        status = ended.status or 0
        how = f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"
        cause = Cause.EXITED
        summary = (
            f"The launcher saw that {who(ended)} {how}, but the log has no error from the ranks themselves. A rank "
            f"that loses another ends in the same way. {_CANNOT_TELL}"
        )
        quotes.append(quote("The launcher reported the exit", ended.line))
    else:
        return None
    return Finding(Verdict(cause, False, summary, undecided=True, sides=waiting_sides(view), quotes=tuple(quotes)), {})


def _waits(view: LogView) -> tuple[Cause, str]:
    assert view.first_wait
    waits = list(view.waiting.values()) or [view.first_wait]
    deeds = {what_it_did(wait._replace(group="")) for wait in waits}
    did = min(deeds) if len(deeds) == 1 else "timed out or lost a connection"
    if all(wait.kind is Kind.TIMEOUT for wait in waits) and len(deeds) > 1:
        did = "timed out in different operations"
    quiet = not_waiting(view)
    ranks = sentence(name_ranks(view.waiting)) if view.waiting else "A rank"
    if view.log.incomplete_because:
        why = f"The silence of other ranks is no evidence in this log. {view.log.incomplete_because}"
    elif not quiet:
        why = "It shows no rank that was not waiting."
    elif view.world_size == 2 and view.waiting and view.first_timeout:
        why = f"Either rank {quiet[0]}, which logged no timeout, was late, or {ranks.lower()} made a call too many."
    else:
        why = (
            f"{sentence(name_ranks(quiet))} logged no such error, but may have been waiting where no watchdog looks, "
            "or lines may be missing."
        )
    is_one_operation = not quiet and len(deeds) == 1 and view.first_wait.position and len(view.waiting) > 1
    return Cause.STUCK if is_one_operation else Cause.STALLED, f"{ranks} {did}. {_CANNOT_TELL} {why}"


def how_to_find_out(view: LogView, has_dumps: bool) -> str:
    if saved := list(view.log.of(Kind.INCIDENT_SAVED)):
        return (
            f"stallwatch watched this job and saw more. Go by its verdict, just above line {saved[-1].line.number} of "
            f"{saved[-1].line.file}. Its evidence is in {saved[-1].message}."
        )
    advice = "To catch it next time: stallwatch run -- YOUR COMMAND"
    dumped = list(view.log.of(Kind.DUMPED))
    if has_dumps or not dumped:
        return advice
    where = next((f"such as {x.message}" for x in dumped if x.message), None) or (
        "by default in ~/.cache/torch/comm_lib_trace_rank_*, or /tmp/nccl_trace_rank_* before torch 2.9"
    )
    return (
        f"If the Flight Recorder was on, PyTorch has saved dumps on each node ({where}). Give them with the log: "
        f"`stallwatch analyze LOG DUMPS`. {advice}"
    )
