"""The words of the `diverged` warnings."""

from collections.abc import Sequence

from stallwatch.coordinator.replicas.order import Swap
from stallwatch.coordinator.replicas.weights import Difference, Split
from stallwatch.model.collectives import numbered
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, printable

MAX_SIDES = 4
_CHECK_SYNC = (
    "Check that the forward pass goes through the DDP wrapper and not through its .module, that no_sync() is not left "
    "on, and that every gradient is all-reduced."
)


def about_difference(found: Difference, name: str) -> str:
    """`name` is that of the parameter, where it is known."""
    weights, name, step = found.weights, printable(name, 200) or "a parameter", f"optimizer step {found.step:,}"
    if not weights.differs:
        return f"the replicas are drifting apart, as seen after {step}. {_cause(found)}"
    if weights.odd:
        text = f"{name} on {name_ranks(weights.odd)} differs from its replicas on {name_ranks(weights.sides[0][1])}"
    else:
        text = f"{name} differs between {name_ranks(weights.ranks)}, which should hold equal replicas of it"
    before = "" if found.equal_at is None else f", and they were equal after step {found.equal_at:,}"
    return f"{text}. That was seen after {step}{before}. {_cause(found)}"


def _cause(found: Difference) -> str:
    if found.positions.differs:
        return (
            "The ranks have not taken the same number of optimizer steps: they reached that step after "
            f"{_sides(found.positions, '{:,} collectives')}. Look for a step that only some ranks skip."
        )
    if found.rates.differs:
        return f"Their learning rates differ: {_sides(found.rates, '{:.6g}')}. Check the schedule and what drives it."
    if found.weights.odd:
        return (
            "Either code changes the weights or their gradients there alone, or that hardware is corrupting them. "
            "Checkpoints may be affected."
        )
    return f"Each rank is training a model of its own. {_CHECK_SYNC}"


def _sides(split: Split, form: str) -> str:
    return "; ".join(f"{form.format(value)} on {name_ranks(ranks)}" for value, ranks in split.sides[:MAX_SIDES])


def about_missing_steps(ranks: Sequence[int], at_step: int, taken: int) -> str:
    return (
        f"{name_ranks(ranks)} took no optimizer step after step {at_step:,}, while the rest of the DDP group took "
        f"{taken:,} more. The replicas no longer have the same weights. Look for a step that only some ranks take."
    )


def about_missing_gradients(ranks: Sequence[int], steps: int, at_step: int, largest: int) -> str:
    calls = f"no collective of more than {counted(largest, 'element')}" if largest else "no collective"
    return (
        f"{name_ranks(ranks)} began with the same model, and are not averaging its gradients: there was {calls} in "
        f"the {steps:,} optimizer steps up to step {at_step:,}. {_CHECK_SYNC}"
    )


def about_swap(swap: Swap, at_step: int | None) -> str:
    call = numbered(swap.entry.call.operation, swap.entry.position)
    when = f", up to optimizer step {at_step:,}" if at_step else ""
    return (
        f"the same collectives are called in a different order on {name_ranks(swap.ranks)} than on "
        f"{name_ranks(swap.others)}, so different values are mixed. {printable(call, 100)} came from "
        f"{printable(str(swap.own), 200)} on {name_ranks(swap.ranks)}, and from {printable(str(swap.theirs), 200)} on "
        f"{name_ranks(swap.others)}. That was seen {swap.repeats:,} times{when}. Call them in one order on every rank."
    )
