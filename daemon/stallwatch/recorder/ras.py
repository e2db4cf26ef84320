"""Reads the JSON of NCCL's RAS subsystem, and says what stands out in it.

RAS sees every communicator, also those that torch has not made. But it counts no send or recv, and nothing inside a
CUDA graph, and its counts are taken at different moments. So what it says is a note, and never a proof.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from pydantic import BaseModel, ValidationError

from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, printable

MAX_NOTES = 6
_IN_PROGRESS = 7
_ERRORS = {
    1: "a CUDA error",
    2: "a system error",
    3: "an internal error",
    6: "a remote or network error",
}  # ncclResult_t


class _Status(BaseModel):
    init_state: int = 0
    async_error: int = 0
    abort_flag: bool = False
    unresponsive: bool = False
    considered_dead: bool = False


class _Rank(BaseModel):
    rank: int
    host: str = ""
    pid: int = 0
    status: _Status = _Status()
    collective_counts: dict[str, int] = {}


class _Communicator(BaseModel):
    hash: str
    size: int
    ranks: list[_Rank] = []
    missing_ranks: list[_Rank] = []


class _Report(BaseModel):
    communicators: list[_Communicator]


def notes_on(data: bytes) -> list[str]:
    """Raises ValueError if the data is not RAS's."""
    try:
        communicators = _Report.model_validate_json(data).communicators
    except ValidationError:
        raise ValueError("its answer is not the JSON that NCCL documents") from None
    found = (
        f"NCCL RAS: in communicator {printable(each.hash, 20)} of {counted(each.size, 'rank')}, {finding}."
        for each in communicators
        for finding in _findings(each)
    )
    nothing = f"NCCL RAS sees no error, missing rank or unequal count in {counted(len(communicators), 'communicator')}."
    return list(islice(found, MAX_NOTES)) or [nothing]


def _findings(communicator: _Communicator) -> Iterator[str]:
    by_state: dict[str, list[_Rank]] = defaultdict(list)
    for rank in communicator.missing_ranks:
        is_dead, is_silent = rank.status.considered_dead, rank.status.unresponsive
        by_state["considered dead" if is_dead else "not answering" if is_silent else "not a member"].append(rank)
    for rank in communicator.ranks:
        if state := _trouble(rank.status):
            by_state[state].append(rank)
    yield from (f"{state}: {_named(ranks)}" for state, ranks in by_state.items())
    most: dict[str, int] = defaultdict(int)
    for rank in communicator.ranks:
        for kind, count in rank.collective_counts.items():
            most[kind] = max(most[kind], count)
    for kind, highest in islice(most.items(), 16):
        if behind := [rank for rank in communicator.ranks if rank.collective_counts.get(kind, 0) < highest]:
            yield f"fewer calls of {printable(kind, 30)} than the others' {highest}: {_named(behind)}"


def _trouble(status: _Status) -> str:
    for code in (status.async_error, status.init_state):
        if code not in (0, _IN_PROGRESS):
            return f"reporting {_ERRORS.get(code, f'error {code}')}"
    return "aborted" if status.abort_flag else "still initialising" if status.init_state else ""


def _named(ranks: list[_Rank]) -> str:
    """A communicator numbers its own ranks, so a process is named too."""
    first = min(ranks, key=lambda each: each.rank)
    process = f"{'the first is ' * (len(ranks) > 1)}pid {first.pid} on {printable(first.host, 64)}"
    return f"its {name_ranks([each.rank for each in ranks])} ({process})"
