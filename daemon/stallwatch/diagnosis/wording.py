"""The phrases that the sentences of several verdicts share."""

from collections.abc import Collection

from stallwatch.model.collectives import Group, numbered
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import sentence

UNDECIDED = "The evidence does not show which side is wrong."


def agree(ranks: Collection[int], singular: str, plural: str) -> str:
    """The word that agrees in number with the ranks."""
    return singular if len(set(ranks)) == 1 else plural


def ranks_are(ranks: Collection[int]) -> str:
    """The start of a sentence: 'Rank 3 is' or 'Ranks 0-2 are'."""
    return f"{sentence(name_ranks(ranks))} {agree(ranks, 'is', 'are')}"


def ranks_have(ranks: Collection[int]) -> str:
    """The start of a sentence: 'Rank 3 has' or 'Ranks 0-2 have'."""
    return f"{sentence(name_ranks(ranks))} {agree(ranks, 'has', 'have')}"


def operation_in_sentence(name: str, position: int, group: Group | None) -> str:
    """Such as 'all_reduce #51 of group 2'. The default group is left out, because most jobs have no other."""
    where = "" if group is None or group.is_default else f" of group {group.label}"
    return numbered(name, position) + where


def operation_in_table(name: str, position: int, group: Group | None) -> str:
    """Such as 'all_reduce #51 in group default_pg'. Every group is named, because rows are compared."""
    return numbered(name, position) + (f" in group {group.label}" if group else "")


def batches(count: int) -> str:
    return "1 batch" if count == 1 else f"{count:,} batches"
