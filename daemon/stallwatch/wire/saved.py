"""Converts evidence to and from the file in an incident folder, from which the diagnosis can be repeated."""

from dataclasses import replace

from stallwatch.model.evidence import Evidence, SavedEvidence, Source
from stallwatch.model.ranks import MAX_WORLD_SIZE
from stallwatch.wire import codec

_RANKS_PER_PART = 256


def pack(evidence: Evidence) -> bytes:
    sources = tuple(Source(*item) for item in evidence.sources.items())
    saved = SavedEvidence(evidence.world_size, (), evidence.settled, sources, tuple(evidence.reported))
    saved = replace(saved, idle=evidence.idle, part_still_s=evidence.part_still_s, part_settled=evidence.part_settled)
    ranks = tuple(evidence.ranks.values())
    parts = (SavedEvidence(0, ranks[at : at + _RANKS_PER_PART]) for at in range(0, len(ranks), _RANKS_PER_PART))
    return codec.encode_merged([saved, *parts])


def unpack(data: bytes) -> Evidence:
    """Raises codec.BadMessage."""
    saved = codec.decode(SavedEvidence, data)
    if not 0 < saved.world_size <= MAX_WORLD_SIZE:
        raise codec.BadMessage("its world size is out of range")
    if not saved.ranks or any(
        not 0 <= entry.group < len(rank.groups) for rank in saved.ranks for entry in rank.entries
    ):
        raise codec.BadMessage("it has no ranks, or an entry without a group")
    return Evidence(
        saved.world_size,
        {rank.rank: rank for rank in saved.ranks},
        live=True,
        settled=saved.settled,
        sources={source.file: source.content for source in saved.sources},
        reported=frozenset(saved.reported),
        idle=saved.idle,
        part_still_s=saved.part_still_s,
        part_settled=saved.part_settled,
    )
