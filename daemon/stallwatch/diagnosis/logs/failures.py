"""Finds the rank that failed by itself: by an exception, a signal or an exit that no other rank's failure explains."""

import re
import signal
from collections.abc import Mapping, Sequence

from stallwatch.diagnosis.logs.view import LogView, earliest, first_by_rank, is_after, is_before, quote, who
from stallwatch.diagnosis.view import Finding, Origin
from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.job_log import WAITING, Event
from stallwatch.model.job_log import EventKind as Kind
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence, signal_name
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Reason

# A GPU's fault shows in these words on the GPUs that are linked to it.
_FROM_OTHER_GPU = re.compile(r"peer GPU memory|uncorrectable NVLink|unspecified launch failure|unhandled cuda error")
_GPU_MEMORY = re.compile(r"(CUDA|HIP)( error:)? out of memory")
_MORE_MEMORY = "Ask for more memory, or use less: DataLoader workers and checkpoints are the usual consumers."
_TOGETHER_S = 10.0
_REPORT_DELAY_S = 40.0  # torchrun reports an exit once it has ended the other ranks, which may take 30 s
_ASKED = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
# A rank that waits for another ends in one of these ways too.
_OF_VICTIMS = (1, -signal.SIGABRT)


def own_exceptions(view: LogView) -> list[Event]:
    """The exception that ended each rank, unless the rank had already lost another or been told to end."""
    found: dict[object, Event] = {}
    has_waited = set()
    told = {x.label: x for x in view.log.of(Kind.TOLD_TO_END)}
    interrupted = {x.rank for x in view.log.of(Kind.CLOSED, Kind.TOLD_TO_END) if x.error}
    for event in view.log.of(Kind.EXCEPTION, Kind.DUMP_SIGNAL, *WAITING):
        if event.kind is not Kind.EXCEPTION:
            has_waited.add(event.rank)
        elif event.is_fatal and event.rank not in interrupted and not is_after(event, view.first_timeout):
            if any(is_before(each, event) for label in ("", event.label) if (each := told.get(label))):
                continue
            if event.rank == UNKNOWN:
                found[event.line] = event
            elif event.rank not in has_waited:
                found[event.rank] = event
    # A rank that raised and then waited was in an except or finally block, which most ranks may enter in a good run.
    handling = [x.rank for x in found.values() if x.rank in view.waiting]
    is_usual = 2 * len(handling) > len(view.waiting)
    own = [x for x in found.values() if x.rank not in view.waiting or not (is_usual or x.error == "StopIteration")]
    own = [x for x in own if x.rank != UNKNOWN] or [x for x in own if not view.first_timeout or x.error.isidentifier()]
    own = [x for x in own if not _FROM_OTHER_GPU.search(x.message)] or own
    # Some programs raise when the launcher ends them.
    errors = {x.error for x in own if x.rank in view.exits and x.rank not in view.closed}
    own = [x for x in own if x.error in errors] or own
    first = earliest(own)
    return [x for x in own if not is_after(x, first, _TOGETHER_S)]


def _own_exits(view: LogView) -> list[Event]:
    """The exits that neither the launcher nor another rank's failure explains."""
    told = earliest(view.log.of(Kind.TOLD_TO_END))
    closed = {(x.line.file, x.label, x.pid) for x in view.log.of(Kind.CLOSED)}
    explained = {*view.waiting, *view.counts, *view.closed, *first_by_rank(view.log.of(Kind.WATCHDOG_STUCK))}
    timeouts = {(x.line.file, x.label): x for x in reversed(view.waits) if x.kind is Kind.TIMEOUT}
    exits = []
    for event in view.log.of(Kind.EXIT):
        if event.rank in explained or (event.line.file, event.label, event.pid) in closed or not event.status:
            continue
        is_first_on_its_node = event.is_root_cause or event.launcher != UNKNOWN or event.pid == UNKNOWN
        if event.status in (-signal.SIGTERM, -signal.SIGKILL) and not is_first_on_its_node:
            continue
        if told and (is_after(event, told) or (event.status in _ASKED and not is_after(told, event))):
            continue
        if is_after(event, view.first_wait, _REPORT_DELAY_S) or _may_follow_timeout(view, event, timeouts):
            continue
        # Such an exit is the rank's own only if the log would have shown its error, and shows others losing it.
        is_shown = event.rank != UNKNOWN and view.waiting and not view.log.incomplete_because
        if event.status not in _OF_VICTIMS or (is_shown and is_after(view.first_wait or event, event, -1.0)):
            exits.append(event)
    exits = [x for x in exits if x.status not in _OF_VICTIMS] or (exits if len({x.rank for x in exits}) == 1 else [])
    first = earliest(exits)
    return [x for x in exits if not is_after(x, first, _TOGETHER_S)]


def _may_follow_timeout(view: LogView, end: Event, timeouts: Mapping[tuple[str, str], Event]) -> bool:
    """`timeouts` has the first of each file and label, for logs without times."""
    first = view.first_timeout
    if first and first.time_s is not None and end.time_s is not None:
        return not is_after(first, end)
    own = timeouts.get((end.line.file, end.label))
    return first is not None and (end.status in _OF_VICTIMS or (own is not None and is_before(own, end)))


def find_failure(view: LogView) -> Finding | None:
    raised, ended = own_exceptions(view), _own_exits(view)
    killed = [x for x in ended if x.status not in _OF_VICTIMS and x.rank not in {each.rank for each in raised}]
    if raised and not any((x.status or 0) < 0 for x in killed if not is_after(x, _exit_of(view, raised[0]))):
        return _raised(view, raised)
    return _ended(view, killed or ended) if ended else _out_of_memory(view)


def _exit_of(view: LogView, event: Event) -> Event:
    return view.exits.get(event.rank, event)


def _raised(view: LogView, raised: Sequence[Event]) -> Finding:
    first = raised[0]
    ranks = sorted({x.rank for x in raised} - {UNKNOWN})
    error = f"{first.error}: {first.message[:200].rstrip('.')}" if first.message else first.error
    is_everyone = len(ranks) == view.world_size > 1 and all(x.error == first.error for x in raised)
    is_second_hand = bool(_FROM_OTHER_GPU.search(first.message))
    if is_everyone:
        summary = f"Every rank raised {error}. No one rank is to blame."
    elif not ranks:
        summary = f"{sentence(who(first))} raised {error}. The log does not say which rank it was."
    elif is_second_hand and len(ranks) > 1:
        summary = f"{sentence(name_ranks(ranks))} raised {error}. One GPU's fault can cause that on the others."
    else:
        summary = f"{sentence(name_ranks(ranks))} failed first."
    is_decided = bool(ranks) and not is_everyone and not (is_second_hand and len(ranks) > 1)
    advice = "" if is_decided else "Fix that exception."
    if _GPU_MEMORY.search(first.message):
        advice = "Make the job use less GPU memory, for example with smaller batches or activation checkpointing."
    elif is_second_hand:
        advice = "Give the kernel logs (dmesg -T) of these nodes to `stallwatch analyze` too, to find the Xid."
    verdict = Verdict(
        Cause.EXITED,
        proven=is_decided and not is_second_hand and not any(x.rank in view.waiting for x in raised),
        summary=summary,
        undecided=not is_decided,
        reason=Reason.UNKNOWN if is_decided else Reason.EXCEPTION,
        quotes=tuple(quote(f"{sentence(who(x))} raised an exception of its own", x.line) for x in raised[:3]),
        advice=advice,
    )
    return Finding(verdict, {x.rank: Origin(x.frames) for x in raised if is_decided})


def _ended(view: LogView, ended: Sequence[Event]) -> Finding:
    first = ended[0]
    status = first.status or 0
    ranks = sorted({x.rank for x in ended} - {UNKNOWN})
    how = f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"
    summary = f"{sentence(who(first))} {how}, and no earlier failure explains that."
    if others := [rank for rank in ranks if rank != first.rank]:
        summary += f" {sentence(name_ranks(others))} also ended at about that time."
    quotes = [quote("The launcher reported the exit", first.line)]
    advice = ""
    if status == -signal.SIGKILL:
        kills = (x for x in view.log.of(Kind.OUT_OF_MEMORY) if _may_be_kill_of(x, first))
        if kill := next(kills, None):
            summary += f" The {'kernel killed it for lack' if kill.pid != UNKNOWN else 'job ran out'} of memory."
            quotes.append(quote("Memory ran out", kill.line))
            advice = _MORE_MEMORY
        else:
            advice = (
                f"The usual cause is lack of memory, but the log does not prove it. Look in the kernel log (dmesg) of "
                f"{first.host or 'its node'}, or for OOMKilled in `kubectl describe pod`."
            )
    verdict = Verdict(
        Cause.EXITED,
        proven=bool(ranks)
        and status not in _OF_VICTIMS
        and (not view.first_timeout or is_after(view.first_timeout, first)),
        summary=summary,
        undecided=not (ranks or first.host),
        reason=Reason.SIGNAL if status < 0 else Reason.UNKNOWN,
        quotes=tuple(quotes),
        advice=advice,
        nodes=(first.host,) if first.host and not ranks else (),
    )
    return Finding(verdict, dict.fromkeys(ranks, Origin(())))


def _may_be_kill_of(kill: Event, end: Event) -> bool:
    return kill.pid in (UNKNOWN, end.pid) and (not (kill.host and end.host) or kill.host == end.host)


def _out_of_memory(view: LogView) -> Finding | None:
    """A kill that the scheduler or the kernel reports, where no launcher was left to report the exit."""
    is_alone = not (view.waits or view.exits)
    kills = [
        x
        for x in view.log.of(Kind.OUT_OF_MEMORY)
        if (x.pid == UNKNOWN or x.rank != UNKNOWN or is_alone) and not is_after(x, view.first_timeout)
    ]
    if not kills:
        return None
    ranks = sorted({x.rank for x in kills} - {UNKNOWN} - view.waiting.keys())
    first = next((x for x in kills if x.rank in ranks), None) or max(kills, key=lambda x: bool(x.host))._replace(
        rank=UNKNOWN
    )
    nodes = () if ranks else tuple(sorted({x.host for x in kills} - {""}))
    verdict = Verdict(
        Cause.EXITED,
        proven=False,
        summary=f"The kernel killed {who(first)} for lack of memory.",
        undecided=not (ranks or nodes),
        reason=Reason.SIGNAL,
        quotes=(quote("Memory ran out", first.line),),
        advice=_MORE_MEMORY,
        nodes=nodes,
    )
    return Finding(verdict, dict.fromkeys(ranks, Origin(())))
