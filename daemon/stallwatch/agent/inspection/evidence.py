"""Builds the evidence about one rank from what an inspection found and what the agent already knew."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from stallwatch.agent.inspection.cache import ParsedReading
from stallwatch.agent.inspection.pyspy import PySpyStack
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.cluster import CollectEvidence
from stallwatch.model.collectives import UNKNOWN, Entry, Group, GroupState, shared_numbers
from stallwatch.model.evidence import MAX_LOOP_COUNTERS, RankEvidence, Wait
from stallwatch.model.frames import Stack, is_user_file
from stallwatch.model.heartbeat import Calls, Heartbeat, Inspection, SequenceCounter
from stallwatch.model.vocabulary import BackendError, Presence, WaitKind

_UNFINISHED_PER_GROUP = 4  # the evidence has room for at least this many, for each group and peer


class RankAccess(Enum):
    """Whether a rank's hook answered an inspection, and if not, why. The values are for people."""

    ANSWERED = "its hook answered"
    EXITED = "its process has ended"
    STOPPED = "its process is stopped"
    DRIVER_HUNG = "its hook is stuck in the GPU's driver"
    EXITING = "it has sent its exit report"
    GIL_HELD = "native code holds its GIL"
    NO_ANSWER = "its hook did not answer, for an unknown reason"

    @property
    def is_unresponsive(self) -> bool:
        """The process is still there, but its hook did not answer."""
        return self not in (RankAccess.ANSWERED, RankAccess.EXITED)


class Findings(NamedTuple):
    """What one inspection of a rank found."""

    access: RankAccess
    parsed: ParsedReading | None = None  # its newest entries, which may be older than this inspection
    pyspy_stack: PySpyStack | None = None
    gaps: Sequence[str] = ()  # what could not be read, and why


def access_to(rank: Rank, answered: bool, pyspy_stack: PySpyStack | None) -> RankAccess:
    """The first of the cases in RankAccess that applies."""
    if answered:
        return RankAccess.ANSWERED
    if rank.exit:
        return RankAccess.EXITED
    if rank.process.is_stopped():
        return RankAccess.STOPPED
    dump_calls_driver = any(group.traits.dump_calls_driver for group in rank.heartbeat.groups)
    is_dumping = pyspy_stack.hook_is_dumping if pyspy_stack else rank.fell_silent_during_dump
    if rank.is_silent and dump_calls_driver and is_dumping:
        return RankAccess.DRIVER_HUNG
    if rank.has_exit_report:
        return RankAccess.EXITING
    # Without py-spy, the sign is a hook that is connected and silent: a hook that has failed still sends heartbeats.
    if rank.is_silent and (pyspy_stack.gil_held if pyspy_stack else rank.send is not None):
        return RankAccess.GIL_HELD
    return RankAccess.NO_ANSWER


def assemble(rank: Rank, findings: Findings, request: CollectEvidence, now: float) -> RankEvidence:
    """Builds the evidence, except for the host and the hardware, which the caller adds."""
    access, parsed = findings.access, findings.parsed
    answered = access is RankAccess.ANSWERED
    inspection = _valid_inspection(rank, findings)
    heartbeat = inspection.heartbeat if inspection and answered else rank.heartbeat
    wait = heartbeat.wait if inspection and not rank.guessed_wait_is_wrong else None
    groups, entries = (parsed.groups, parsed.recording.entries) if parsed else (heartbeat.groups, ())
    if parsed and (answered or rank.has_not_moved_since(parsed.reading.heartbeat)):
        read_backends = {dump.backend for dump in parsed.reading.dumps}
        entries = _with_untracked_finished(entries, groups, heartbeat, wait)
    else:
        read_backends = set()
        entries = tuple(entry for entry in entries if entry.done)  # the others may have finished since
    entries = _with_last_call(rank, groups, entries)
    oom_kills = rank.memory.kills() if rank.memory and (rank.exit or (inspection and inspection.failed_child)) else None
    loaders = rank.inspection.loaders if rank.inspection else ()
    launched = inspection.launched_world_size if inspection else 0
    return RankEvidence(
        rank=rank.identity.rank,
        presence=Presence.UNWATCHED if heartbeat.blind else Presence.WATCHED,
        phase=heartbeat.phase,
        generation=heartbeat.generation,
        groups=_group_states(rank, groups, heartbeat, entries, read_backends, inspection),
        groups_created=heartbeat.groups_created,
        entries=_window(entries, groups, request),
        current=_is_complete(rank, findings, heartbeat, read_backends),
        wait=wait,
        stack=_stack(rank, findings, inspection),
        threads=inspection.threads if inspection else (),
        failure=heartbeat.failure or rank.logged_failure or (inspection.handling if inspection and answered else None),
        exit=rank.exit and replace(rank.exit, age_s=now - rank.ended_at),
        told_to_end=rank.told_to_end,
        loaders=tuple(replace(each, age_s=each.age_s + now - rank.inspected_at) for each in loaders),
        still_s=rank.still_s,
        idle_s=rank.idle_s,
        cpu_s=0.0 if rank.exit else rank.process.backend_cpu_s(),
        loop_counters=inspection.loop_counters[:MAX_LOOP_COUNTERS] if inspection else (),
        gil_held=access is RankAccess.GIL_HELD,
        stopped=access is RankAccess.STOPPED,
        gaps=(*findings.gaps, *heartbeat.problems),
        created_from=inspection.created_from if inspection else (),
        at_device_sync=answered and heartbeat.at_device_sync,
        driver_hung=access is RankAccess.DRIVER_HUNG,
        watchdog_silent=answered and rank.watchdog_has_stopped(),
        blocker=inspection.blocker if inspection and answered else None,
        usual_s=rank.work.usual_s,
        computing=rank.work.is_computing and not heartbeat.paused,
        earlier_failures=inspection.earlier_failures if inspection else (),
        failed_child=inspection.failed_child if inspection else None,
        oom_kills=oom_kills or 0,
        knows_oom_kills=oom_kills is not None,
        launched_world_size=launched if launched != rank.identity.world_size else 0,
    )


def with_exit_as_of(evidence: RankEvidence, rank: Rank, now: float) -> RankEvidence:
    """Measures the age of the rank's exit from `now`.

    Some ranks take longer to inspect than others. Their exits are in the right order only if all use one `now`.
    """
    if evidence.exit is None:
        return evidence
    age_s = now - rank.ended_at
    still_s = evidence.still_s + age_s - evidence.exit.age_s
    return replace(evidence, exit=replace(evidence.exit, age_s=age_s), still_s=still_s)


def _with_last_call(rank: Rank, groups: Sequence[Group], entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
    """Adds the call that a rank made just before it died. Its position holds only if collectives alone are counted."""
    last, heartbeat = rank.last_call, rank.heartbeat
    if last is None or last.group in shared_numbers(groups):
        return entries
    counters = dict(zip(heartbeat.groups, heartbeat.counters, strict=True))
    for index, group in enumerate(groups):
        counter = counters.get(group)
        if group.name == last.group and group.on_host and counter and not (counter.mixed or counter.transfers):
            is_latest = last.position >= counter.issued
            if is_latest and all(x.position < last.position for x in entries if x.group == index):
                return (*entries, Entry(index, last.position, last.call, False, frames=last.frames))
    return entries


def _valid_inspection(rank: Rank, findings: Findings) -> Inspection | None:
    """The hook's last answer, if it still describes the rank."""
    if findings.access is RankAccess.ANSWERED:
        return rank.inspection
    # An exit report stays valid, unless the process lives on and py-spy shows where it is now.
    is_outdated = findings.access.is_unresponsive and findings.pyspy_stack is not None
    return None if is_outdated else rank.exit_report


def _stack(rank: Rank, findings: Findings, inspection: Inspection | None) -> Stack:
    if findings.access.is_unresponsive and findings.pyspy_stack:
        return findings.pyspy_stack.frames
    stack = inspection.stack if inspection else ()
    if rank.exit and rank.last_place and not any(is_user_file(frame.file) for frame in stack):
        return (rank.last_place,)
    return stack


def _is_complete(rank: Rank, findings: Findings, heartbeat: Heartbeat, read_backends: set[str]) -> bool:
    """Whether the evidence shows all that the rank has called and has not finished."""
    if findings.access is RankAccess.ANSWERED or rank.has_exit_report:
        # The counters say what was called. Unread entries would add something only if work may be unfinished.
        return rank.exit is not None or all(
            group.backend in read_backends or not (counter.unsure or rank.has_outstanding(group.backend))
            for group, counter in zip(heartbeat.groups, heartbeat.counters, strict=True)
        )
    if findings.access is RankAccess.EXITED:
        return False  # it may have called more after its last heartbeat
    is_read_from_server = findings.parsed and findings.parsed.reading.from_worker_server and read_backends
    return not heartbeat.groups or bool(is_read_from_server)


def _with_untracked_finished(
    entries: tuple[Entry, ...], groups: Sequence[Group], heartbeat: Heartbeat, wait: Wait | None
) -> tuple[Entry, ...]:
    """Marks the finished entries of groups that use blocking waits, where torch never marks any.

    With blocking waits every operation has finished, except the last one if the rank is still waiting for it.
    """
    untracked = {
        group for group, counter in zip(heartbeat.groups, heartbeat.counters, strict=True) if counter.untracked
    }
    if not (untracked and entries):
        return entries
    last = entries[-1]
    # Only Work.wait() blocks. After a call that returns no Work, the rank waits at its next synchronisation.
    waits_for_last = (
        wait.kind is WaitKind.WORK or wait.group == groups[last.group] if wait else heartbeat.at_device_sync
    )

    def is_unfinished(entry: Entry) -> bool:
        is_alike = (entry.group, entry.call.is_transfer) == (last.group, last.call.is_transfer)
        return waits_for_last and is_alike and entry.position == last.position

    return tuple(
        x._replace(done=not is_unfinished(x), started=False) if groups[x.group] in untracked else x for x in entries
    )


def _group_states(
    rank: Rank,
    groups: Sequence[Group],
    heartbeat: Heartbeat,
    entries: Sequence[Entry],
    read_backends: set[str],
    inspection: Inspection | None,
) -> tuple[GroupState, ...]:
    """The state of each group: first those in `groups`, to which entries refer by index, then any made since."""
    counters = dict(zip(heartbeat.groups, heartbeat.counters, strict=True))
    seen = {each.group: each for each in (inspection.calls if inspection else ())}
    last = {entry.group: entry.position for entry in entries if not entry.call.is_transfer}
    states = []
    for index, group in enumerate(dict.fromkeys([*groups, *heartbeat.groups])):
        counter, own = counters.get(group, SequenceCounter(UNKNOWN)), seen.get(group, Calls(group))
        recorded = last.get(index, 0) if group.backend in read_backends else UNKNOWN
        transfers = sum(each.count for each in own.transfers)
        states.append(
            GroupState(
                group,
                issued=_issued(group, counter, group.backend in read_backends),
                connecting=counter.connecting and inspection is not None,  # an old heartbeat may be out of date
                error=rank.errors.get(group, BackendError.NONE),
                transfers=own.transfers,
                all_transfers_seen=group.on_host and recorded >= 0 and counter.issued == recorded + transfers,
                roots=own.roots if counter.issued == recorded else (),
            )
        )
    return tuple(states)


def _issued(group: Group, counter: SequenceCounter, is_read: bool) -> int:
    """The position of the rank's last collective in the group, or UNKNOWN if only the entries can tell."""
    if group.traits.counter_is_position or (group.traits.counts_collectives and counter.untracked):
        return counter.issued
    return 0 if counter.issued == 0 and is_read else UNKNOWN


def _window(entries: tuple[Entry, ...], groups: Sequence[Group], request: CollectEvidence) -> tuple[Entry, ...]:
    """Chooses about `max_entries` entries to send.

    They are those from the requested focus on, or else those just before the oldest unfinished entry. The first
    unfinished entries and the last entries of every group are always included.
    """
    if len(entries) <= request.max_entries:
        return entries
    in_focus = (
        index
        for index, entry in enumerate(entries)
        if request.focus_position
        and entry.position >= request.focus_position
        and groups[entry.group].name == request.focus_group
    )
    if (start := next(in_focus, None)) is not None:
        keep = {start, *(index for index, _ in zip(in_focus, range(request.max_entries), strict=False))}
    else:
        pivot = next((index for index, entry in enumerate(entries) if not entry.done), len(entries))
        keep = set(range(max(0, pivot - request.max_entries), pivot))
    unfinished: Counter[tuple[int, int]] = Counter()
    last: dict[tuple[int, bool, bool], int] = {}
    for index, entry in enumerate(entries):
        last[entry.group, entry.call.is_transfer, entry.done] = index
        if not entry.done and unfinished[entry.group, entry.call.peer] < max(
            _UNFINISHED_PER_GROUP, request.max_entries // 2
        ):
            unfinished[entry.group, entry.call.peer] += 1
            keep.add(index)
    return tuple(entries[index] for index in sorted(keep.union(last.values())))
