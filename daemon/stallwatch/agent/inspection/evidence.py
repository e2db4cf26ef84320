"""What the agent knows of one rank -> the evidence that the coordinator is given."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from stallwatch.agent.ranks.state import Rank
from stallwatch.model.cluster import CollectEvidence
from stallwatch.model.collectives import UNKNOWN, Entry, Group, GroupState
from stallwatch.model.evidence import RankEvidence, Wait
from stallwatch.model.frames import is_user_file
from stallwatch.model.heartbeat import Calls, Heartbeat, Inspection, SequenceCounter
from stallwatch.model.vocabulary import BackendError, Presence, WaitKind
from stallwatch.recorder.recording import Recording

_OPEN_PER_GROUP = 4


def assemble(
    rank: Rank, recording: Recording | None, answered: bool, gaps: Sequence[str], look: CollectEvidence, now: float
) -> RankEvidence:
    """`answered` says whether the hook has just replied. The caller adds the host and the hardware."""
    reading = rank.reading
    heard = answered or (rank.has_exit_report and (rank.exit is not None or rank.outside is None))
    inspection = rank.inspection if heard else None
    beat = inspection.heartbeat if inspection and answered else rank.beat
    is_fresh = bool((reading and rank.is_current(reading.heartbeat)) or answered)
    read = {dump.backend for dump in reading.dumps} if reading and recording and is_fresh else set()
    if answered or rank.has_exit_report:
        current = rank.exit is not None or _is_all_known(rank, beat, read)
    else:
        current = bool(rank.exit is None and (not beat.groups or (reading and reading.is_frozen and read)))
    groups = reading.groups if reading and recording else beat.groups
    wait = beat.wait if inspection and not rank.guess_is_refuted else None
    entries = recording.entries if recording else ()
    entries = _with_untracked_finished(entries, groups, beat, wait) if is_fresh else tuple(x for x in entries if x.done)
    is_frozen = not answered and rank.exit is None
    stack = inspection.stack if inspection else ()
    if is_frozen and rank.outside:
        stack = rank.outside.frames
    if rank.exit and not any(is_user_file(frame.file) for frame in stack) and rank.last_place:
        stack = (rank.last_place,)
    stopped = is_frozen and rank.process.is_stopped()
    loaders = rank.inspection.loaders if rank.inspection else ()
    driver_hung = is_frozen and not stopped and rank.driver_hung
    return RankEvidence(
        rank=rank.identity.rank,
        presence=Presence.UNWATCHED if beat.blind else Presence.WATCHED,
        phase=beat.phase,
        generation=beat.generation,
        groups=_group_states(rank, groups, beat, entries, read, inspection),
        groups_created=beat.groups_created,
        entries=_window(entries, groups, look),
        current=current,
        wait=wait,
        stack=stack,
        threads=inspection.threads if inspection else (),
        failure=beat.failure or rank.logged_failure or (inspection.handling if inspection and answered else None),
        exit=rank.exit and replace(rank.exit, age_s=now - rank.ended_at),
        told_to_end=rank.told_to_end,
        loaders=tuple(replace(each, age_s=each.age_s + now - rank.inspected_at) for each in loaders),
        still_s=rank.still_s,
        idle_s=rank.idle_s,
        cpu_s=0.0 if rank.exit else rank.process.backend_cpu_s(),
        gil_held=is_frozen
        and not (stopped or driver_hung or rank.has_exit_report)
        and rank.is_silent
        and (rank.outside.gil_held if rank.outside else rank.send is not None),
        stopped=stopped,
        gaps=(*gaps, *beat.problems),
        created_from=inspection.created_from if inspection else (),
        at_device_sync=answered and beat.at_device_sync,
        driver_hung=driver_hung,
        watchdog_silent=answered and rank.check_watchdog(),
    )


def with_exit_as_of(evidence: RankEvidence, rank: Rank, now: float) -> RankEvidence:
    """Ranks take different times to read. Their exits are in the right order only if aged from one moment."""
    if evidence.exit is None:
        return evidence
    age_s = now - rank.ended_at
    still_s = evidence.still_s + age_s - evidence.exit.age_s
    return replace(evidence, exit=replace(evidence.exit, age_s=age_s), still_s=still_s)


def _is_all_known(rank: Rank, beat: Heartbeat, read: set[str]) -> bool:
    """A counter says what was issued, so where nothing can be outstanding, unread entries would add nothing."""
    return all(
        group.backend in read or not (counter.unsure or rank.has_outstanding(group.backend))
        for group, counter in zip(beat.groups, beat.counters, strict=True)
    )


def _with_untracked_finished(
    entries: tuple[Entry, ...], groups: Sequence[Group], beat: Heartbeat, wait: Wait | None
) -> tuple[Entry, ...]:
    """With blocking waits no entry is ever marked as finished. All have, but for the last one of a rank that waits."""
    untracked = {group for group, counter in zip(beat.groups, beat.counters, strict=True) if counter.untracked}
    if not (untracked and entries):
        return entries
    last = entries[-1]
    # Only Work.wait() blocks. A call that returns no Work leaves the waiting to the next synchronisation.
    is_in_last = wait.kind is WaitKind.WORK or wait.group == groups[last.group] if wait else beat.at_device_sync

    def is_open(entry: Entry) -> bool:
        is_alike = (entry.group, entry.call.is_transfer) == (last.group, last.call.is_transfer)
        return is_in_last and is_alike and entry.position == last.position

    return tuple(x._replace(done=not is_open(x), started=False) if groups[x.group] in untracked else x for x in entries)


def _group_states(
    rank: Rank,
    groups: Sequence[Group],
    beat: Heartbeat,
    entries: Sequence[Entry],
    read: set[str],
    inspection: Inspection | None,
) -> tuple[GroupState, ...]:
    """In the order that the entries refer to, followed by any groups made since."""
    counters = dict(zip(beat.groups, beat.counters, strict=True))
    seen = {each.group: each for each in (inspection.calls if inspection else ())}
    last = {entry.group: entry.position for entry in entries if not entry.call.is_transfer}
    states = []
    for index, group in enumerate(dict.fromkeys([*groups, *beat.groups])):
        counter, own = counters.get(group, SequenceCounter(UNKNOWN)), seen.get(group, Calls(group))
        recorded = last.get(index, 0) if group.backend in read else UNKNOWN
        transfers = sum(each.count for each in own.transfers)
        states.append(
            GroupState(
                group,
                issued=_issued(group, counter, group.backend in read),
                connecting=counter.connecting and inspection is not None,  # it may have gone on since its last beat
                error=rank.errors.get(group, BackendError.NONE),
                transfers=own.transfers,
                all_transfers_seen=group.on_host and recorded >= 0 and counter.issued == recorded + transfers,
                roots=own.roots if counter.issued == recorded else (),
            )
        )
    return tuple(states)


def _issued(group: Group, counter: SequenceCounter, is_read: bool) -> int:
    """The position of its last collective, as far as the counter tells. Otherwise the entries do."""
    if group.traits.counter_is_position or (group.traits.counts_collectives and counter.untracked):
        return counter.issued
    return 0 if counter.issued == 0 and is_read else UNKNOWN


def _window(entries: tuple[Entry, ...], groups: Sequence[Group], look: CollectEvidence) -> tuple[Entry, ...]:
    """About `max_entries`: those around the oldest unfinished one or the focus, and the ends of every group."""
    if len(entries) <= look.max_entries:
        return entries
    in_focus = (
        index
        for index, entry in enumerate(entries)
        if look.focus_position
        and entry.position >= look.focus_position
        and groups[entry.group].name == look.focus_group
    )
    if (start := next(in_focus, None)) is not None:
        keep = {start, *(index for index, _ in zip(in_focus, range(look.max_entries), strict=False))}
    else:
        pivot = next((index for index, entry in enumerate(entries) if not entry.done), len(entries))
        keep = set(range(max(0, pivot - look.max_entries), pivot))
    opened: Counter[tuple[int, int]] = Counter()
    last: dict[tuple[int, bool, bool], int] = {}
    for index, entry in enumerate(entries):
        last[entry.group, entry.call.is_transfer, entry.done] = index
        if not entry.done and opened[entry.group, entry.call.peer] < max(_OPEN_PER_GROUP, look.max_entries // 2):
            opened[entry.group, entry.call.peer] += 1
            keep.add(index)
    return tuple(entries[index] for index in sorted(keep.union(last.values())))
