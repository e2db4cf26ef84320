"""Plants one fault in a healthy plan, at a place where the job cannot then finish. It is pure, and needs no torch."""

from dataclasses import replace
from random import Random

from plan import CHAINS, STRICT, Fault, Operation, Plan, healthy_plan

# The rank stops taking part.
ABSENCES = ("sleeps", "locks", "raises", "exits", "killed", "stopped")
# The rank goes on, but has issued something else than its peers.
DEPARTURES = ("skips", "extra", "other_operation", "other_size", "other_dtype", "skips_send")
KINDS = (*ABSENCES, *DEPARTURES, "thread_sleeps", "gpu_freezes")


def faulty_plan(seed: int, backend: str = "nccl") -> Plan:
    """Seeds take the kinds in turn. If the job has no place for its kind, another is drawn."""
    plan, random = healthy_plan(seed, backend), Random(f"fault {seed}")
    kind = KINDS[seed % len(KINDS)]
    while (fault := _fault(random, plan, kind)) is None:
        kind = random.choice(KINDS)
    return replace(plan, fault=fault)


def _fault(random: Random, plan: Plan, kind: str) -> Fault | None:
    if kind == "thread_sleeps":
        if plan.background is None:
            return None
        rank, position = random.randrange(plan.world_size), random.randrange(len(plan.background.operations))
        return Fault(kind, rank, random.randrange(plan.background.rounds), position)
    positions = [n for n, operation in enumerate(plan.operations) if _suits(kind, operation)]
    if not positions:
        return None
    position = random.choice(positions)
    operation = plan.operations[position]
    ranks = plan.groups[operation.group].ranks
    if kind == "skips_send":
        ranks = ranks[1:] if operation.backwards else ranks[:-1]
    rank = random.choice(ranks)
    step = random.choice([step for step in range(plan.steps) if operation.is_due(step)])
    if kind == "gpu_freezes":
        return Fault(kind, rank, step, position, kernel=_kernels_up_to(plan, rank, step, position))
    return Fault(kind, rank, step, position, _instead(random, kind, operation))


def _suits(kind: str, operation: Operation) -> bool:
    if kind in ABSENCES:
        return True
    if kind == "gpu_freezes":
        return operation.device == "cuda"
    if kind == "skips_send":
        return operation.kind in CHAINS
    if operation.device == "cpu" and kind in ("other_size", "other_dtype", "other_operation"):
        return operation.kind in ("all_reduce", "functional_all_reduce")  # gloo finishes some others regardless
    return operation.kind in STRICT


def _instead(random: Random, kind: str, operation: Operation) -> tuple[Operation, ...] | None:
    if kind == "skips":
        return ()
    if kind == "skips_send":
        return (replace(operation, kind="recv_only"),)
    if kind == "extra":
        metric = replace(operation, kind=random.choice(("all_reduce", "all_gather")), size=2, is_async=False)
        return (random.choice((metric, metric, operation)), operation)
    if kind == "other_operation":
        others = [other for other in ("all_reduce", "all_gather", "broadcast") if other not in operation.kind]
        return (replace(operation, kind=random.choice(others)),)
    if kind == "other_size":
        return (replace(operation, size=random.choice((operation.size + 8, operation.size * 2 + 8))),)
    if kind == "other_dtype":
        is_wide = operation.dtype in ("float64", "int64")
        return (replace(operation, dtype="float32" if is_wide else "float64"),)
    return None


def _kernels_up_to(plan: Plan, rank: int, step: int, position: int) -> int:
    """Counts one for each operation. Some launch more, so the GPU freezes at this place or before it."""
    return (
        sum(
            operation.is_due(earlier) and operation.device == "cuda" and rank in plan.groups[operation.group].ranks
            for earlier in range(step + 1)
            for n, operation in enumerate(plan.operations)
            if (earlier, n) <= (step, position) and operation.kind != "barrier"
        )
        or 1
    )
