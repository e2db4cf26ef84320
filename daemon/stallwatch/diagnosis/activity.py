"""What a rank's stack and loaders say that it is doing."""

from collections.abc import Iterable

from stallwatch.model.evidence import LoaderPass, RankEvidence
from stallwatch.model.hardware import Fault
from stallwatch.model.vocabulary import BackendError

_COMPILERS = (
    "/torch/_dynamo/convert_frame",
    "/torch/_inductor/compile_fx",
    "/torch/_inductor/async_compile",
    "/triton/compiler/",
    "/torch/utils/cpp_extension",
)
# These wait for other ranks, and no recorder sees it.
_UNRECORDED_COMMUNICATION = (
    "/deep_ep/",
    "/_symmetric_memory/",
    "/pynccl",
    "/nvshmem/",
    "/pplx_kernels/",
    "/cuda/graphs.py",
)
_JUST_BEFORE_S = 3.0
_OUTLIVED_S = 120.0


def in_loader(rank: RankEvidence) -> bool:
    return any("/utils/data/dataloader.py" in frame.file or "/torchdata/" in frame.file for frame in rank.stack)


def in_compiler(rank: RankEvidence) -> bool:
    return any(part in frame.file for frame in rank.stack for part in _COMPILERS)


def in_unrecorded_communication(rank: RankEvidence) -> bool:
    return any(part in frame.file for frame in rank.stack[:8] for part in _UNRECORDED_COMMUNICATION)


def has_error(rank: RankEvidence, *errors: BackendError) -> bool:
    return any(state.error in errors for state in rank.groups)


def raised(rank: RankEvidence) -> bool:
    return rank.failure is not None and not rank.failure.from_peer


def faults_of(rank: RankEvidence) -> list[Fault]:
    """Those of its GPU first. A fault that the rank long outlived did not stop it."""
    faults = rank.hardware.faults if rank.hardware else ()
    return sorted((x for x in faults if x.age_s <= rank.still_s + _OUTLIVED_S), key=lambda fault: fault.node_wide)


def is_elsewhere(rank: RankEvidence) -> bool:
    """Whether the training thread is surely not waiting for its device. Any CUDA call may be."""
    if rank.stopped or (rank.failure and rank.failure.uncaught) or in_loader(rank) or in_compiler(rank):
        return True
    if rank.wait or not rank.stack or in_unrecorded_communication(rank):
        return False
    innermost = rank.stack[0].file
    in_standard_library = "/lib/python3" in innermost and "-packages/" not in innermost
    return in_standard_library or (rank.gil_held and "/torch/" not in innermost)


def just_ran_out(rank: RankEvidence) -> LoaderPass | None:
    """A pass that ended as the rank came to a stop."""
    ended = [each for each in rank.loaders if each.exhausted and each.age_s <= rank.still_s + _JUST_BEFORE_S]
    return min(ended, key=lambda each: each.age_s, default=None)


def same_pass(ranks: Iterable[RankEvidence], wanted: LoaderPass) -> dict[int, LoaderPass]:
    return {
        rank.rank: each
        for rank in ranks
        for each in rank.loaders
        if (each.site, each.number) == (wanted.site, wanted.number)
    }
