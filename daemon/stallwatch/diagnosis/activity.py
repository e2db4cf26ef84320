"""Questions about what one rank is doing, answered from its stack, its loaders and its hardware."""

from collections.abc import Iterable, Sequence

from stallwatch.model.blockers import BlockerKind
from stallwatch.model.evidence import Failure, LoaderPass, RankEvidence
from stallwatch.model.hardware import Fault
from stallwatch.model.vocabulary import BackendError

_COMPILERS = (
    "/torch/_dynamo/convert_frame",
    "/torch/_inductor/compile_fx",
    "/torch/_inductor/async_compile",
    "/triton/compiler/",
    "/torch/utils/cpp_extension",
)
# These wait for other ranks, but leave no Flight Recorder entry.
_UNRECORDED_COMMUNICATION = (
    "/deep_ep/",
    "/_symmetric_memory/",
    "/pynccl",
    "/nvshmem/",
    "/pplx_kernels/",
    "/cuda/graphs.py",
)
_JUST_BEFORE_S = 3.0
_UNRELATED_AFTER_S = 120.0
_THREAD_ENDED_WITHIN_S = 10.0
_THREAD_WAITS = (BlockerKind.QUEUE, BlockerKind.THREAD, BlockerKind.LOCK, BlockerKind.SLEEP)
_POLLING = (BlockerKind.STORE, BlockerKind.SLEEP)


def in_loader(rank: RankEvidence) -> bool:
    return any("/utils/data/dataloader.py" in frame.file or "/torchdata/" in frame.file for frame in rank.stack)


def in_compiler(rank: RankEvidence) -> bool:
    return any(part in frame.file for frame in rank.stack for part in _COMPILERS)


def in_unrecorded_communication(rank: RankEvidence) -> bool:
    """Whether the rank is in a library that communicates without leaving Flight Recorder entries."""
    return any(part in frame.file for frame in rank.stack[:8] for part in _UNRECORDED_COMMUNICATION)


def has_error(rank: RankEvidence, *errors: BackendError) -> bool:
    return any(state.error in errors for state in rank.groups)


def raised(rank: RankEvidence) -> bool:
    """Whether the rank has an exception of its own, and not one that another rank caused."""
    return rank.failure is not None and not rank.failure.from_peer


def ended_thread(rank: RankEvidence) -> Failure | None:
    """The exception that ended a thread which the training thread is waiting for.

    Either that thread used the very queue or lock, or it ended just as the rank stopped.
    """
    if rank.blocker is None or rank.blocker.kind not in _THREAD_WAITS:
        return None
    ended = [x for x in rank.earlier_failures if x.thread and not x.from_peer]
    recent = (x for x in ended if x.age_s <= rank.still_s + _THREAD_ENDED_WITHIN_S)
    return next((x for x in ended if x.is_awaited), None) or next(recent, None)


def holds_exception(rank: RankEvidence) -> bool:
    """Whether the rank has failed for good, although its process runs."""
    is_fatal = rank.failure is not None and (rank.failure.uncaught or rank.failure.is_fatal)
    return (is_fatal and raised(rank)) or ended_thread(rank) is not None


def without_followers(ranks: Sequence[RankEvidence]) -> list[RankEvidence]:
    """Leaves out the ranks that probably wait for one of the others, through a store's key or by polling."""

    def lead(rank: RankEvidence) -> int:
        if holds_exception(rank) or rank.gil_held or rank.stopped or in_loader(rank):
            return 2
        if rank.blocker is None or rank.blocker.kind is BlockerKind.SLEEP:
            return 1
        return 0 if rank.blocker.kind is BlockerKind.STORE else 2

    strongest = max(map(lead, ranks), default=0)
    return [x for x in ranks if lead(x) == strongest or not (x.blocker and x.blocker.kind in _POLLING)]


def faults_of(rank: RankEvidence) -> list[Fault]:
    """The hardware faults that may have stopped the rank, those of its GPU first.

    A fault is left out if the rank kept making progress long after it.
    """
    faults = rank.hardware.faults if rank.hardware else ()
    return sorted(
        (x for x in faults if x.age_s <= rank.still_s + _UNRELATED_AFTER_S), key=lambda fault: fault.node_wide
    )


def is_busy_on_host(rank: RankEvidence) -> bool:
    """Whether the training thread is certainly not waiting for its GPU. Any CUDA call might be, so none counts."""
    if rank.stopped or (rank.failure and rank.failure.uncaught) or in_loader(rank) or in_compiler(rank):
        return True
    if rank.wait or not rank.stack or in_unrecorded_communication(rank):
        return False
    innermost = rank.stack[0].file
    in_standard_library = "/lib/python3" in innermost and "-packages/" not in innermost
    return in_standard_library or (rank.gil_held and "/torch/" not in innermost)


def just_ran_out(rank: RankEvidence) -> LoaderPass | None:
    """The pass over a loader that ran out of data just as the rank stopped making progress, if any."""
    ended = [each for each in rank.loaders if each.exhausted and each.age_s <= rank.still_s + _JUST_BEFORE_S]
    return min(ended, key=lambda each: each.age_s, default=None)


def same_pass(ranks: Iterable[RankEvidence], wanted: LoaderPass) -> dict[int, LoaderPass]:
    """Each rank's own record of the same pass over the same loader."""
    return {
        rank.rank: each
        for rank in ranks
        for each in rank.loaders
        if (each.site, each.number) == (wanted.site, wanted.number)
    }
