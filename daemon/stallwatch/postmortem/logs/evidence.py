"""Makes evidence of the events of a log, alone or together with the dumps of the same attempt."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stallwatch.model.backends import LEGACY_NCCL
from stallwatch.model.collectives import (
    COALESCED,
    DEFAULT_GROUP,
    RECV,
    SEND,
    UNKNOWN,
    Call,
    Entry,
    Group,
    GroupState,
    Shape,
)
from stallwatch.model.evidence import Evidence, Exit, Failure, RankEvidence
from stallwatch.model.job_log import WAITING, Event, JobLog
from stallwatch.model.job_log import EventKind as Kind
from stallwatch.model.ranks import Members
from stallwatch.model.text import counted
from stallwatch.postmortem.logs.attempts import is_failure, last_failed_attempt
from stallwatch.postmortem.logs.exceptions import NATIVE
from stallwatch.postmortem.logs.identities import identify, processes_by_stream
from stallwatch.postmortem.logs.store import EventStore

_MAX_LISTED_ATTEMPTS = 3
_NOT_COMPARABLE = ("", SEND, RECV, COALESCED)  # their numbers count something else than the group's collectives


@dataclass(frozen=True)
class LoggedJob:
    """The last failed attempt in a set of logs."""

    log: JobLog
    world_size: int  # at least
    hosts: Mapping[int, str]
    waits: Mapping[int, Event]  # the first collective that each rank timed out in, with all that is known of it
    notes: tuple[str, ...]
    has_failed: bool


def logged_job(store: EventStore) -> LoggedJob:
    attempts = last_failed_attempt(list(store.events))
    events, hosts = identify(attempts.events)
    events = _with_details(events)
    launched = sum(processes_by_stream(events).values()) if len(store.files) == 1 else 0
    world_size = max([launched, *(max(x.rank + 1, x.group_rank + 1, x.world_size) for x in events)])
    waits: dict[int, Event] = {}
    for event in events:
        is_collective = event.kind in WAITING and event.position and event.operation not in _NOT_COMPARABLE
        if is_collective and event.rank != UNKNOWN:
            first = waits.setdefault(event.rank, event)
            waits[event.rank] = event if event.group == first.group and event.position < first.position else first
    notes = []
    if attempts.earlier:
        listed = ", ".join(f"{x.line.file}:{x.line.number}" for x in attempts.earlier[:_MAX_LISTED_ATTEMPTS])
        notes.append(
            f"This is the last attempt that failed. The log also has {counted(len(attempts.earlier), 'earlier one')}, "
            f"with errors from {listed}."
        )
    if attempts.was_restarted:
        notes.append("The job was then started again, and the log shows no further failure.")
    if store.has_dropped:
        notes.append("The log has too many errors to keep them all, so only the latest were used.")
    first_timeout = next((x.line for x in events if x.kind is Kind.TIMEOUT), None)
    last_output = store.last_output.get(first_timeout) if first_timeout and len(store.files) == 1 else None
    log = JobLog(tuple(events), _why_incomplete(events, store, world_size), last_output, launched)
    return LoggedJob(log, world_size, hosts, waits, tuple(notes), any(map(is_failure, events)))


def _with_details(events: Sequence[Event]) -> list[Event]:
    """Gives each timeout the group and the stack, which the watchdog prints on the lines after it."""
    detailed = list(events)
    latest: dict[int, int] = {}
    for index, event in enumerate(events):
        if event.kind in WAITING and event.position:
            latest.setdefault(event.rank, index)
        elif event.kind is Kind.COUNTS and event.rank != UNKNOWN and event.rank in latest:
            wait = detailed[latest[event.rank]]
            if not wait.group and wait.group_rank == event.group_rank:
                wait = wait._replace(group=event.group, description=event.description)
            detailed[latest[event.rank]] = wait._replace(frames=wait.frames or event.frames)
    return detailed


def _why_incomplete(events: Sequence[Event], store: EventStore, world_size: int) -> str:
    if store.folded:
        return 'Ray has folded the lines of several ranks into one ("repeated"). RAY_DEDUP_LOGS=0 turns that off.'
    if store.has_dropped:
        return "Its earliest errors were dropped."
    if store.is_cut_short:
        return "A file could not be read to its end."
    if any(x.kind in WAITING and x.rank == x.launcher == UNKNOWN for x in events if _is_new(x)):
        return "Some of its errors do not say which rank printed them."
    speakers = defaultdict(set)
    for event in events:
        if event.kind in WAITING and event.rank != UNKNOWN:
            speakers[event.line.file, "" if event.label.isdecimal() else event.host].add(event.rank)
    is_one_each = len(speakers) > 1 and all(len(ranks) == 1 for ranks in speakers.values())
    if is_one_each and len(store.files) < world_size and (len(store.files) > 1 or _has_labels(events)):
        return "Each rank has a log of its own, and some were not given."
    return ""


def _has_labels(events: Sequence[Event]) -> bool:
    return any(x.label and not x.label.isdecimal() for x in events)


def _is_new(event: Event) -> bool:
    """Whether it reports a wait, and is not only a repeat or a further line of another message."""
    return event.error != NATIVE and (bool(event.error) or event.kind is Kind.TIMEOUT)


def are_of_another_attempt(dumps: Evidence, job: LoggedJob) -> bool:
    """Whether most dumps lack the collective that their rank timed out in, according to the log."""
    agree = [
        _entry_like(dumps.ranks[rank], wait) is not None
        for rank, wait in job.waits.items()
        if rank in dumps.ranks and dumps.ranks[rank].entries and (wait.group == "0" or wait.description)
    ]
    return 2 * sum(agree) < len(agree)


def _entry_like(rank: RankEvidence, wait: Event) -> Entry | None:
    for entry in reversed(rank.entries):
        if entry.position == wait.position and rank.groups[entry.group].group.name == wait.group:
            operation = entry.call.operation  # older versions log a barrier as the all_reduce that it is made of
            if wait.operation in (operation, "all_reduce" if operation == "barrier" else operation):
                return entry
    return None


def evidence_of(job: LoggedJob, dumps: Evidence | None) -> Evidence:
    """The job as it was when the first rank failed. A rank's dump says more than its log, so it is preferred."""
    ranks = dict(dumps.ranks) if dumps else {}
    ranks |= _waiting_beside(dumps, job) if dumps else _waiting(job)
    has_waited = {event.rank for event in job.log.of(*WAITING)}
    is_absence_evidence = bool(dumps and dumps.absence_is_evidence and not has_waited - {UNKNOWN, *ranks})
    waited_before: set[int] = set()
    for event in job.log.events:
        if event.rank == UNKNOWN:
            continue
        each = ranks.get(event.rank) or RankEvidence(event.rank, current=False)
        if event.kind in WAITING:
            waited_before.add(event.rank)
        if event.kind is Kind.EXCEPTION and event.is_fatal and event.rank not in waited_before:
            is_last = event.rank not in has_waited
            failure = Failure(event.error, event.message, event.frames, uncaught=is_last)
            each = replace(each, failure=failure, exit=each.exit or (Exit() if is_last else None))
        elif event.kind in WAITING and event.error and event.frames and not each.failure:
            each = replace(each, stack=event.frames)
        elif event.kind is Kind.EXIT and event.status is not None and not each.current:
            each = replace(each, exit=Exit(signal=-event.status) if event.status < 0 else Exit(code=event.status))
        ranks[event.rank] = each
    for rank, host in job.hosts.items():
        ranks[rank] = replace(ranks.get(rank) or RankEvidence(rank, current=False), host=host)
    world_size = max(job.world_size, dumps.world_size if dumps else 0, max(ranks, default=-1) + 1)
    ranks = dict(sorted(ranks.items()))
    return Evidence(world_size, ranks, absence_is_evidence=is_absence_evidence, log=job.log, has_dumps=bool(dumps))


def _call(wait: Event) -> Call:
    shapes = () if wait.elements == UNKNOWN else (Shape((wait.elements,)),)
    return Call(wait.operation, shapes, shapes)


def _in_collective(wait: Event, group: Group, call: Call) -> RankEvidence:
    entry = Entry(0, wait.position, call, done=False, frames=wait.frames)
    return RankEvidence(wait.rank, groups=(GroupState(group),), entries=(entry,))


def _waiting(job: LoggedJob) -> dict[int, RankEvidence]:
    """The ranks that timed out in a collective. A log lists no group's members, so they are those that it shows."""
    by_name: dict[str, list[Event]] = defaultdict(list)
    for wait in job.waits.values():
        by_name[wait.group].append(wait)
    ranks: dict[int, RankEvidence] = {}
    for name, waits in by_name.items():
        if name == "0" or (not name and all(x.rank == x.group_rank for x in waits)):
            group = Group(name, LEGACY_NCCL, Members((range(job.world_size),)), DEFAULT_GROUP)
        elif name and len({x.group_rank for x in waits}) == len(waits):  # or else several groups have this name
            group = Group(name, LEGACY_NCCL, Members.of(sorted(x.rank for x in waits)), waits[0].description)
        else:
            continue
        ranks |= {wait.rank: _in_collective(wait, group, _call(wait)) for wait in waits}
    return ranks


def _waiting_beside(dumps: Evidence, job: LoggedJob) -> dict[int, RankEvidence]:
    """The ranks that left no dump, but timed out in a group that the other ranks' dumps describe."""
    holders: dict[str, dict[Group, RankEvidence]] = defaultdict(dict)
    for each in dumps.ranks.values():
        for state in each.groups:
            if not state.group.on_host and (state.group not in holders[state.group.name] or each.rank in job.waits):
                holders[state.group.name][state.group] = each
    ranks: dict[int, RankEvidence] = {}
    for rank in job.waits.keys() - dumps.ranks.keys():
        wait = job.waits[rank]
        groups = [group for group in holders[wait.group] if rank in group.members]
        # A log gives no dtype, so only the operation can be compared with a dump's.
        if len(groups) == 1 and (entry := _entry_like(holders[wait.group][groups[0]], wait)):
            ranks[rank] = _in_collective(wait, groups[0], entry.call)
        elif len(groups) == 1 and wait.group == "0" and _has_other_call(holders["0"][groups[0]], wait):
            ranks[rank] = _in_collective(wait, groups[0], _call(wait))
    return ranks


def _has_other_call(rank: RankEvidence, wait: Event) -> bool:
    return any(x.position == wait.position and rank.groups[x.group].group.name == wait.group for x in rank.entries)
