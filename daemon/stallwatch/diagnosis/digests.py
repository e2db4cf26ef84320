"""Checksums of the collectives that ranks have called. They let nodes be compared without sending all entries."""

import zlib
from collections import defaultdict
from collections.abc import Iterable

from stallwatch.diagnosis.view import JobView
from stallwatch.model.cluster import Digest
from stallwatch.model.collectives import COALESCED, Group
from stallwatch.model.evidence import Evidence

BLOCK = 16


def digest(evidence: Evidence) -> tuple[Digest, ...]:
    """One node's checksums, for each group and each block of BLOCK positions.

    A checksum covers a block from its start up to a last position. The oldest block is left out if its start has left
    the Flight Recorder's buffer. Agents of different versions must compute the same checksums.
    """
    digests = []
    for group, cohort in JobView(evidence).cohorts():
        found: set[tuple[int, int]] = set()
        # Equal calls are usually one object.
        calls = {id(entry.call): entry.call for history in cohort.values() for entry in history.collectives}
        texts = {key: repr(tuple(call.signature(group.on_host))).encode() for key, call in calls.items()}
        for history in cohort.values():
            latest: dict[int, tuple[int, int]] = {}
            for _, position, call, *_ in history.collectives:
                block, offset = divmod(position - 1, BLOCK)
                if block in latest or not offset:
                    checksum = latest[block][1] if block in latest else 0
                    latest[block] = position, zlib.crc32(texts[id(call)], checksum ^ offset)
            skipped = {(x.position - 1) // BLOCK for x in history.collectives if x.call.operation == COALESCED}
            found.update(value for block, value in latest.items() if block not in skipped)
        if found:
            positions, checksums = zip(*sorted(found), strict=True)
            digests.append(Digest(group, positions, checksums))
    return tuple(digests)


def disputed_blocks(digests: Iterable[Digest]) -> dict[Group, list[int]]:
    """For each group, the first position of every block whose checksums differ."""
    seen: dict[Group, set[tuple[int, int]]] = defaultdict(set)
    for each in digests:
        seen[each.group].update(zip(each.last_positions, each.checksums, strict=False))
    disputed: dict[Group, set[int]] = {}
    for group, pairs in seen.items():
        if len(one_each := dict(pairs)) < len(pairs):
            disputed[group] = {position - (position - 1) % BLOCK for position, _ in pairs - one_each.items()}
    return {group: sorted(positions) for group, positions in disputed.items()}
