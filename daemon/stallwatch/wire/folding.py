"""Folds the statuses and the evidence of a node's ranks into the short forms of model/folding.py, and unfolds them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from stallwatch.model.cluster import Answer, FromAgent, NodeReport, RankStatus
from stallwatch.model.collectives import Group, GroupState
from stallwatch.model.evidence import LoaderPass, RankEvidence
from stallwatch.model.folding import FoldedEvidence, FoldedStatuses
from stallwatch.model.ranks import Members
from stallwatch.model.vocabulary import Phase
from stallwatch.wire import codec
from stallwatch.wire.copying import copier
from stallwatch.wire.endpoints import MAX_AGENT_MESSAGE_PARTS

MAX_FOLDED_BYTES = 64 << 10  # of the statuses in one fold, and of the evidence that its ranks share
_MAX_UNFOLDED_BYTES = 2 * MAX_AGENT_MESSAGE_PARTS  # so that a folded answer holds no more parts than another may
_MAX_KNOWN_STATES = 1024
_TIMES = ("still_s", "idle_s", "cpu_s", "usual_s")
_NO_GROUP = Group("", "", Members())
_copy_of_evidence = copier(RankEvidence, "rank", "host", "groups", "loaders", "hardware", *_TIMES)
_copy_of_state, _copy_of_pass = copier(GroupState, "group"), copier(LoaderPass, "age_s")


def is_ordinary(status: RankStatus) -> bool:
    """Whether the rank simply runs or waits, and its status brings no news of who it is."""
    return status.phase is Phase.RUNNING and not (
        status.identity
        or status.groups_changed
        or status.silent
        or status.stopped
        or status.told_to_end
        or status.failed
        or status.ended
        or status.withdrawn
    )


def fold_statuses(statuses: Sequence[RankStatus]) -> FoldedStatuses | None:
    """They must be ordinary, and equal in `generation` and `recovers_itself`. None if they are too large."""
    data = codec.encode(FromAgent(report=NodeReport(tuple(statuses))))
    if len(data) > MAX_FOLDED_BYTES:
        return None
    collectives = [status.collectives % (1 << 63) for status in statuses]
    waiting = [status for status in statuses if status.waiting]
    waits = ((x.waited_s / x.timeout_s, -x.timeout_s, x.waited_s) for x in waiting if x.timeout_s > 0)
    _, negated_timeout_s, waited_s = max(waits, default=(0.0, 0.0, 0.0))
    return FoldedStatuses(
        processes=tuple(status.process for status in statuses),
        statuses=data,
        generation=statuses[0].generation,
        recovers_itself=statuses[0].recovers_itself,
        progress=sum(status.progress for status in statuses) % (1 << 63),
        collectives=min(collectives),
        most_collectives=max(collectives),
        still_s=min(status.still_s for status in statuses),
        longest_still_s=max(status.still_s for status in statuses),
        idle_s=min(status.idle_s for status in statuses),
        waiting=len(waiting),
        waiting_still_s=max((status.still_s for status in waiting), default=0.0),
        waited_s=waited_s,
        timeout_s=abs(negated_timeout_s),
    )


def unfold_statuses(folded: FoldedStatuses) -> tuple[RankStatus, ...]:
    """Raises codec.BadMessage."""
    report = _decode(folded.statuses).report
    statuses = report.ranks if report else ()
    if tuple(status.process for status in statuses) != folded.processes or not all(map(is_ordinary, statuses)):
        raise codec.BadMessage("a fold's statuses are not those of its ranks")
    return statuses


def fold_evidence(answer: Answer) -> Answer:
    """It leaves out the times of entries, which differ on every rank, and on which no verdict depends."""
    classes: dict[tuple[RankEvidence, str, bool], list[RankEvidence]] = defaultdict(list)
    for each in answer.evidence:
        classes[_shared_part(each), each.host, each.hardware is None].append(each)
    folded, single, room = [], [], _MAX_UNFOLDED_BYTES
    for (shared, host, _), ranks in classes.items():
        data = codec.encode(FromAgent(answer=Answer(evidence=(shared,))))
        if len(data) > MAX_FOLDED_BYTES or (room := room - len(data) * len(ranks)) < 0:
            single += ranks
            continue
        folded.append(
            FoldedEvidence(
                data,
                host,
                ranks=tuple(each.rank for each in ranks),
                groups=tuple(state.group for each in ranks for state in each.groups),
                times=tuple(time for each in ranks for time in _times(each)),
                hardware=tuple(each.hardware for each in ranks if each.hardware),
            )
        )
    return replace(answer, evidence=tuple(single), folded_evidence=tuple(folded))


def unfold_evidence(folds: Sequence[FoldedEvidence]) -> list[RankEvidence]:
    """Ranks that are alike share their entries and states as objects. Raises codec.BadMessage."""
    if sum(len(each.shared) * len(each.ranks) for each in folds) > _MAX_UNFOLDED_BYTES:
        raise codec.BadMessage("its folded evidence is too large")
    return [evidence for each in folds for evidence in _ranks_of(each)]


def _times(evidence: RankEvidence) -> Iterable[float]:
    return *(getattr(evidence, name) for name in _TIMES), *(each.age_s for each in evidence.loaders)


def _shared_part(evidence: RankEvidence) -> RankEvidence:
    return replace(
        evidence,
        rank=0,
        host="",
        groups=tuple(_copy_of_state(state, _NO_GROUP) for state in evidence.groups),
        entries=tuple(entry._replace(created_ns=0, duration_ns=0) for entry in evidence.entries),
        loaders=tuple(_copy_of_pass(each, 0.0) for each in evidence.loaders),
        hardware=None,
        still_s=0.0,
        idle_s=0.0,
        cpu_s=0.0,
        usual_s=0.0,
    )


def _ranks_of(folded: FoldedEvidence) -> Iterator[RankEvidence]:
    shared, known_states = _read_shared(folded.shared)
    count, groups, times = len(folded.ranks), len(shared.groups), len(_TIMES) + len(shared.loaders)
    is_whole = (len(folded.groups), len(folded.times)) == (count * groups, count * times)
    if not is_whole or len(folded.hardware) not in (0, count):
        raise codec.BadMessage("the lists of a fold do not match its ranks")
    if len(known_states) > _MAX_KNOWN_STATES:
        known_states.clear()
    states = []
    for blank, group in zip(shared.groups * count, folded.groups, strict=True):
        # A state keeps its group alive, so the group's id cannot come to mean another.
        if (state := known_states.get(key := (id(blank), id(group)))) is None:
            state = known_states[key] = _copy_of_state(blank, group)
        states.append(state)
    for index, rank in enumerate(folded.ranks):
        own = folded.times[index * times : (index + 1) * times]
        yield _copy_of_evidence(
            shared,
            rank,
            folded.host,
            tuple(states[index * groups : (index + 1) * groups]),
            tuple(map(_copy_of_pass, shared.loaders, own[len(_TIMES) :])),
            folded.hardware[index] if folded.hardware else None,
            *own[: len(_TIMES)],
        )


@lru_cache(maxsize=256)
def _read_shared(data: bytes) -> tuple[RankEvidence, dict[tuple[int, int], GroupState]]:
    """The shared evidence, and room for the states that have been made from it."""
    answer = _decode(data).answer
    if answer is None or len(answer.evidence) != 1:
        raise codec.BadMessage("a fold has no shared evidence")
    return answer.evidence[0], {}


def _decode(data: bytes) -> FromAgent:
    if len(data) > MAX_FOLDED_BYTES:
        raise codec.BadMessage(f"a fold has more than {MAX_FOLDED_BYTES:,} bytes")
    return codec.decode(FromAgent, data)
