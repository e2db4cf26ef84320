"""The tools `get_stacks` and `get_gpu_history`: each rank's stacks and GPU readings, as JSON values."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from stallwatch.mcp.cases import Case
from stallwatch.mcp.comparison import MAX_RANGES
from stallwatch.mcp.folders import Refused
from stallwatch.model.evidence import Evidence, RankEvidence
from stallwatch.model.frames import Stack
from stallwatch.model.hardware import Hardware
from stallwatch.model.incident import Document
from stallwatch.model.ranks import rank_ranges
from stallwatch.report.html import stacks, states
from stallwatch.report.html.folding import fold
from stallwatch.report.html.hardware import fault_text
from stallwatch.report.html.source import Sources
from stallwatch.report.html.words import names

LIBRARY_ENDS = 2  # frames kept at each end of a run of library frames


def _selected(evidence: Evidence, rank: int | None) -> list[RankEvidence]:
    if rank is None:
        return list(evidence.ranks.values())
    if rank not in evidence.ranks:
        raise Refused(f"there is no evidence from rank {rank}, only from {rank_ranges(evidence.ranks)}")
    return [evidence.ranks[rank]]


def stack_rows(case: Case, rank: int | None) -> list[Document]:
    """One row for each distinct stack. If `rank` is given, its other threads and all library frames are included."""
    evidence = case.analysis.evidence
    found = [
        (each.rank, view) for each in _selected(evidence, rank) for view in _views(evidence, each, rank is not None)
    ]
    sources, rows = Sources(evidence.sources), []
    for ranks, (what, facts, frames, is_failure) in fold(found, case.culprits, len(found)).shown:
        first = evidence.ranks[ranks.numbers[0]]
        row = {
            "ranks": rank_ranges(ranks.numbers, MAX_RANGES),
            "role": case.role(ranks.blamed),
            "hosts": names(evidence.ranks[number].host for number in ranks.numbers),
            "what": what,
            "facts": facts,
            "frames": list(_frames(sources, frames, whole=rank is not None)),
        }
        rows.append(row | ({"message": first.failure.message} if is_failure and first.failure else {}))
    return rows


def _views(
    evidence: Evidence, rank: RankEvidence, with_threads: bool
) -> Iterator[tuple[str, tuple[str, ...], Stack, bool]]:
    """Each stack of one rank, as (caption, facts about the rank, frames, whether it is an exception's)."""
    # The report's functions cut their lists to fit a web page. Passing them one rank at a time avoids that.
    alone = replace(evidence, ranks={rank.rank: rank})
    facts = (*states.rank_states(alone, ()).shown[0].facts, *rank.gaps)
    training = stacks.training_stacks(alone, ()).shown
    yield (
        (training[0].caption.rstrip(":"), facts, training[0].frames, False)
        if training
        else ("no stack", facts, (), False)
    )
    for failure in stacks.failures(alone, ()).shown:
        yield failure.caption, (), failure.frames, True
    for thread in rank.threads if with_threads else ():
        yield f"thread {thread.name}", (), thread.frames, False


def _frames(sources: Sources, stack: Stack, whole: bool) -> Iterator[Document]:
    """The frames, innermost first. If the reply must be cut, it then loses the least useful ones."""
    for step in reversed(sources.steps(stack)):
        frames = [asdict(frame) for frame in reversed(step.frames)]
        if step.skipped:
            yield {"frames_left_out": step.skipped}
        elif step.own:
            code = next((line.text.strip() for line in step.lines if line.number == step.frames[0].line), None)
            yield {**frames[0], "user_code": True, "code": code}
        elif whole or len(frames) <= 2 * LIBRARY_ENDS + 1:
            yield from frames
        else:
            yield from (
                *frames[:LIBRARY_ENDS],
                {"frames_left_out": len(frames) - 2 * LIBRARY_ENDS},
                *frames[-LIBRARY_ENDS:],
            )


def gpu_rows(case: Case, rank: int | None) -> dict[str, list[Document]]:
    """One row for each rank's GPU: culprits first, then GPUs with problems. If `rank` is given, also its readings."""
    known = [(each, each.hardware) for each in _selected(case.analysis.evidence, rank) if each.hardware]
    culprits = case.culprits
    known.sort(key=lambda pair: (pair[0].rank not in culprits, not (pair[1].faults or pair[1].slowdown), pair[0].rank))
    gpus = [
        {"rank": each.rank, "role": case.role(each.rank in culprits), "host": each.host, **_gpu(hardware)}
        for each, hardware in known
    ]
    return {"gpus": gpus} | ({"readings": _readings(known[0][1])} if known and rank is not None else {})


def _gpu(hardware: Hardware) -> Document:
    return {
        "uuid": hardware.gpu_uuid or None,
        "index": hardware.gpu_index if hardware.gpu_index >= 0 else None,
        "faults": [
            {"what": fault_text(fault), "action": fault.action, "age_s": round(fault.age_s, 1)}
            for fault in hardware.faults
        ],
        "slowdown": hardware.slowdown or None,
        "series": [
            {
                "name": one.name,
                "unit": one.unit,
                "latest": one.values[-1],
                "min": min(one.values),
                "max": max(one.values),
            }
            for one in hardware.history
            if one.values
        ],
    }


def _readings(hardware: Hardware) -> list[Document]:
    by_age: dict[float, dict[str, float]] = {}
    for series in hardware.history:
        for age_s, value in zip(series.ages_s, series.values, strict=False):
            by_age.setdefault(round(age_s, 3), {})[series.name] = value
    return [{"age_s": age_s, "values": values} for age_s, values in sorted(by_age.items())]
