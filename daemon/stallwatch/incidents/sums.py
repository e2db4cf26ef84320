"""Adds up incidents and the GPU time that they have cost, by job, team, node, cause or bug.

Each rank counts as one GPU.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from stallwatch.incidents.filters import BadFilter
from stallwatch.incidents.rows import Row
from stallwatch.model.incident import Document, timestamp
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import Word

MAX_NAMES = 8  # in each list of a sum


class By(Word):
    """What incidents are grouped by."""

    JOB = "job"
    TEAM = "team"
    NODE = "node"
    CAUSE = "cause"
    BUG = "bug"


_KEYS: dict[By, Callable[[Row], object]] = {
    By.JOB: attrgetter("name", "namespace"),
    By.TEAM: attrgetter("team"),
    By.CAUSE: attrgetter("cause"),
    By.BUG: attrgetter("fingerprint"),
}


def parse_by(text: str | None) -> By:
    """Raises BadFilter."""
    try:
        return By((text or By.JOB).strip().lower())
    except ValueError:
        raise BadFilter(f"by should be one of {', '.join(By)}, not '{printable(text or '', 60)}'") from None


def summarise(rows: Sequence[Row], by: By) -> list[Document]:
    """One sum for each group of the rows, which must be oldest first. The costliest group comes first.

    Nodes are the exception: those with the most incidents that count against them come first.
    """
    if by is By.NODE:
        return _by_node(rows)
    groups: dict[object, list[Row]] = defaultdict(list)
    for key, row in zip(map(_KEYS[by], rows), rows, strict=True):
        groups[key].append(row)
    sums = [{**_names(by, group[-1]), **total(group), **_details(group)} for group in groups.values()]
    return sorted(sums, key=lambda each: (-each["lost_gpu_s"], -each["incidents"], each[by] or ""))


def total(rows: Iterable[Row], shared_by_nodes: bool = False) -> Document:
    """The count and the lost time of these incidents. With `shared_by_nodes`, one node's share of that time."""
    count = incomplete = 0
    wall_s = to_verdict = to_restart = to_moving = estimate = 0.0
    for row in rows:
        share = 1 / len(row.nodes) if shared_by_nodes and row.nodes else 1.0
        gpus, lost_s = row.world_size * share, row.to_verdict_s + row.to_restart_s + row.to_moving_s
        count += 1
        incomplete += not row.is_complete
        wall_s += lost_s * share
        to_verdict += row.to_verdict_s * gpus
        to_restart += row.to_restart_s * gpus
        to_moving += row.to_moving_s * gpus
        estimate += (row.timeout_estimate_s or lost_s) * gpus
    return {
        "incidents": count,
        "incomplete": incomplete,
        "lost_s": round(wall_s, 1),
        "lost_gpu_s": round(to_verdict + to_restart + to_moving, 1),
        "to_verdict_gpu_s": round(to_verdict, 1),
        "to_restart_gpu_s": round(to_restart, 1),
        "to_moving_gpu_s": round(to_moving, 1),
        "timeout_estimate_gpu_s": round(estimate, 1),
    }


def _by_node(rows: Sequence[Row]) -> list[Document]:
    groups: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        for node in row.nodes or [""]:
            groups[node].append(row)
    sums = []
    for node, group in groups.items():
        against = [row for row in group if row.blames_nodes]
        blame = {"against_node": len(against), "against_node_jobs": len(set(map(_KEYS[By.JOB], against)))}
        sums.append({"node": node or None, **blame, **total(group, shared_by_nodes=True), **_details(group)})
    return sorted(sums, key=lambda each: (-each["against_node"], -each["lost_gpu_s"], each["node"] or ""))


def _names(by: By, latest: Row) -> Document:
    if by is By.JOB:
        return {"job": latest.name, "namespace": latest.namespace or None, "job_id": latest.job_id or None}
    if by is not By.BUG:
        return {by.value: _KEYS[by](latest) or None}
    # Incidents without a fingerprint are not one bug, so the latest of them does not describe the others.
    facts = {"bug": latest.fingerprint, **{x: getattr(latest, x) for x in ("cause", "reason", "place", "summary")}}
    return {name: (latest.fingerprint and value) or None for name, value in facts.items()}


def _details(group: Sequence[Row]) -> Document:
    return {
        "first_seen": timestamp(group[0].at),
        "last_seen": timestamp(group[-1].at),
        "last_incident": group[-1].id,
        **{f"{field}s": _latest(group, name) for field, name in (("job", "name"), ("user", "user"), ("team", "team"))},
    }


def _latest(group: Sequence[Row], field: str) -> list[str]:
    return list(filter(None, dict.fromkeys(map(attrgetter(field), reversed(group)))))[:MAX_NAMES]
