"""Counts the batches that each DataLoader gives, without changing what it gives."""

import contextlib
import ctypes
import functools
import mmap
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from stallwatch.hook.stacks import user_place, walk
from stallwatch.model.blockers import RHYTHM_FACTOR
from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.evidence import LoaderPass

MAX_PASSES = 8
MAX_SITES = 1000
USUAL_AFTER_BATCHES = 3  # a pass must have given this many before its fetches have a usual time


@dataclass(slots=True)
class _Pass:
    site: str
    number: int
    length: int
    used_at: float
    skipped_before: int
    skipped_after: int = UNKNOWN
    batches: int = 0
    fetching_since: float = 0.0


@dataclass(slots=True)
class Fetched:
    """What the training thread has taken from loaders. Another thread that waits for one costs the job nothing."""

    thread: int | None
    batches: int = 0
    seconds: float = 0.0


fetched = Fetched(threading.main_thread().ident)
_passes: deque[_Pass] = deque(maxlen=MAX_PASSES)
_passes_at: dict[str, int] = {}
_longest_fetch_s: dict[str, float] = {}  # by site. The first of a pass is left out, as it starts the workers.
_skipped: Any = None  # in shared memory, so that forked workers add to it


def count_skipped(samples: int = 1) -> None:
    """Note dropped samples, for a data_imbalance verdict. Workers add without a lock, so it is a lower bound."""
    if _skipped is not None:
        with contextlib.suppress(TypeError, ValueError, OverflowError):  # it must not raise only with the hook on
            _skipped.value += int(samples)


def passes() -> tuple[LoaderPass, ...]:
    now = time.monotonic()
    return tuple(
        LoaderPass(
            site=each.site,
            number=each.number,
            batches=each.batches,
            exhausted=each.skipped_after != UNKNOWN,
            age_s=now - each.used_at,
            length=each.length,
            skipped=(_skipped.value if each.skipped_after == UNKNOWN else each.skipped_after) - each.skipped_before,
        )
        for each in tuple(_passes)
    )


def latest_sized() -> LoaderPass | None:
    sized = [each for each in tuple(_passes) if each.length != UNKNOWN]
    return LoaderPass(sized[-1].site, sized[-1].number, 0, length=sized[-1].length) if sized else None


def latest_pass() -> object:
    """A value that changes with each new pass over a loader."""
    return _passes[-1].site if _passes else None, _passes[-1].number if _passes else 0


def fetch_is_overdue() -> bool:
    """Whether a batch is being fetched, and that is taking far longer than it ever has for this loader."""
    now = time.monotonic()
    return any(
        each.batches >= USUAL_AFTER_BATCHES
        and 0 < each.fetching_since < now - RHYTHM_FACTOR * _longest_fetch_s.get(each.site, 0.0)
        for each in tuple(_passes)
    )


def watch(torch: Any) -> None:
    global _skipped
    _skipped = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))
    iterator_class = torch.utils.data.dataloader._BaseDataLoaderIter
    draw = iterator_class.__next__
    clock, is_compiling = time.monotonic, torch.compiler.is_compiling

    @functools.wraps(draw)
    def __next__(iterator: Any) -> Any:
        if is_compiling():
            return draw(iterator)
        state = iterator.__dict__
        current = state.get("_stallwatch_pass")
        # Persistent workers reuse one iterator, and reset its count for each epoch.
        if current is None or (current.batches and not state.get("_num_yielded")):
            current = state["_stallwatch_pass"] = _begin(iterator, torch)
        started = current.fetching_since = clock()
        try:
            batch = draw(iterator)
        except StopIteration:
            current.skipped_after = _skipped.value
            current.used_at = clock()
            raise
        finally:
            current.fetching_since = 0.0
        now = current.used_at = clock()
        if current.batches and now - started > _longest_fetch_s.get(current.site, 0.0):
            _longest_fetch_s[current.site] = now - started
        current.batches += 1
        if threading.get_ident() == fetched.thread:
            fetched.batches += 1
            fetched.seconds += current.used_at - started
        return batch

    iterator_class.__next__ = __next__


def _begin(iterator: Any, torch: Any) -> _Pass:
    place = user_place(walk(sys._getframe()))
    site = f"{place.file.rpartition('/')[2]}:{place.line}" if place else ""
    if len(_passes_at) >= MAX_SITES:
        _passes_at.clear()
        _longest_fetch_s.clear()
    number = _passes_at[site] = _passes_at.get(site, 0) + 1
    # Evaluation shards are often uneven on purpose.
    length = _length(iterator) if torch.is_grad_enabled() else UNKNOWN
    # Workers prefetch before the first batch is drawn, so the count starts where the last pass ended.
    before = next((each.skipped_after for each in reversed(tuple(_passes)) if each.skipped_after != UNKNOWN), 0)
    begun = _Pass(site, number, length, time.monotonic(), before)
    _passes.append(begun)
    return begun


def _length(iterator: Any) -> int:
    """Only torch's own samplers are asked: the __len__ of another may be slow, or issue a collective."""
    try:
        sampler = iterator._index_sampler
        for part in (sampler, getattr(sampler, "sampler", sampler)):
            if not type(part).__module__.startswith("torch.utils.data."):
                return UNKNOWN
        return len(sampler)
    except Exception:
        return UNKNOWN
