"""Turns a seed into the plan of a correct distributed job. It is pure, and needs no torch.

A plan has one list of operations for the whole job, and at each step every rank issues its own part of that list in
order. So the earliest unfinished operation always has all its members, and a plan without a fault cannot deadlock.
"""

from dataclasses import dataclass, replace
from random import Random

MIXED = "cpu:gloo,cuda:nccl"
# These finish only when every member has issued the same thing.
STRICT = (
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "all_gather_into_tensor",
    "reduce_scatter",
    "coalesced_all_reduce",
    "functional_all_reduce",
    "functional_all_gather",
)
OTHER_COLLECTIVES = ("all_to_all", "gather", "scatter", "barrier", "all_gather_object")
CHAINS = ("send_recv", "isend_irecv")
TRANSFERS = (*CHAINS, "ring")
ALWAYS_WAITED = ("coalesced_all_reduce", "all_gather_object", "barrier", "send_recv", "ddp")
SIZES = (1, 4, 7, 64, 300, 1024, 5000, 16384, 70000)
DTYPES = ("float32", "float32", "float32", "float64", "bfloat16", "float16", "int64", "int32", "uint8")
KERNELS_IN_DDP_STEP = 30


@dataclass(frozen=True)
class Group:
    ranks: tuple[int, ...]
    backend: str
    made_by: str  # init, new_group, new_group_with_device, mesh_rows or mesh_columns


@dataclass(frozen=True)
class Operation:
    kind: str
    group: int  # its index in the plan's groups
    device: str
    size: int = 1
    dtype: str = "float32"
    root: int = 0  # a global rank
    is_async: bool = False  # waited for at the end of the step
    backwards: bool = False  # the direction of a transfer
    every: int = 1
    offset: int = 0

    def is_due(self, step: int) -> bool:
        return step % self.every == self.offset


@dataclass(frozen=True)
class Pause:
    rank: int
    step: int
    seconds: float
    is_busy: bool


@dataclass(frozen=True)
class Background:
    """A thread in each rank, with a gloo group of its own."""

    operations: tuple[Operation, ...]  # one round
    delays: tuple[float, ...]  # for each rank, the seconds before each round
    rounds: int
    every: int  # the steps between rounds, as for a checkpoint; 0 if the thread keeps its own time


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    step: int  # in a background thread, the round
    position: int  # the index of the operation that it comes before, or changes
    instead: tuple[Operation, ...] | None = None  # what the rank issues there, if the fault is of that sort
    kernel: int = 0  # where a GPU freezes


@dataclass(frozen=True)
class Plan:
    seed: int
    device: str
    is_eager: bool  # init_process_group is given a device_id
    groups: tuple[Group, ...]  # the first is the world
    operations: tuple[Operation, ...]
    steps: int
    seconds: float  # about how long the steps take, without pauses
    sync_every: int  # the steps between waits for the GPU; 0 for none
    slow_gpu: str  # the value of RIG_SLOW
    host_step_s: float
    pauses: tuple[Pause, ...]
    background: Background | None
    spins: bool
    launcher_ends_peers: bool  # when a rank fails, as torchrun does and srun does not
    fault: Fault | None = None

    @property
    def world_size(self) -> int:
        return len(self.groups[0].ranks)

    @property
    def longest_quiet_s(self) -> float:
        """About the longest that a correct run goes without issuing anything."""
        return max((pause.seconds for pause in self.pauses), default=0) + (self.seconds if self.slow_gpu else 0)

    def features(self) -> list[str]:
        kinds = {operation.kind for operation in self.operations}
        makers = {group.made_by for group in self.groups}
        used = [self.groups[operation.group] for operation in self.operations]
        present = {
            "eager": self.is_eager,
            "mixed": self.groups[0].backend == MIXED,
            "subgroups": any(group.made_by.startswith("new_group") for group in used),
            "device_id": "new_group_with_device" in makers,
            "mesh": "mesh_rows" in makers,
            "gloo": self.device == "cuda" and any(operation.device == "cpu" for operation in self.operations),
            "send": "send_recv" in kinds,
            "isend": "isend_irecv" in kinds,
            "ring": "ring" in kinds,
            "async": any(operation.is_async for operation in self.operations),
            "functional": any(kind.startswith("functional") for kind in kinds),
            "coalesced": "coalesced_all_reduce" in kinds,
            "ddp": "ddp" in kinds,
            "thread": self.background,
            "ahead": self.device == "cuda" and self.sync_every != 1,
            "slow_gpu": self.slow_gpu,
            "pauses": self.pauses,
            "long": self.seconds > 4,
        }
        return [name for name, is_present in present.items() if is_present]


def healthy_plan(seed: int, backend: str = "nccl") -> Plan:
    random = Random(f"job {seed}")
    device = "cuda" if backend == "nccl" else "cpu"
    world = tuple(range(random.choice((2, 3, 3, 4, 4, 4))))
    is_eager = device == "cuda" and random.random() < 0.5
    if device == "cuda" and random.random() < 0.3:
        backend = MIXED
    groups = _groups(random, Group(world, backend, "init"), is_eager)
    operations = _operations(random, groups, device)
    steps = random.randint(10, 24)
    seconds = round(random.uniform(4.5, 6) if random.random() < 0.12 else random.uniform(0.6, 1.3), 2)
    sync_every = random.choice((1, 1, 1, 4, 9, 0, 0))

    slow_gpu, host_step_s = "", seconds / steps
    if device == "cuda" and random.random() < (0.2 if sync_every == 1 else 0.6):
        kernels = 1 + KERNELS_IN_DDP_STEP * any(operation.kind == "ddp" for operation in operations)
        slow_gpu = f"{random.choice(('all', random.choice(world)))}:{max(1, int(1000 * host_step_s / kernels))}"
        host_step_s = 0

    pauses = tuple(
        Pause(random.choice(world), random.randrange(steps), round(random.uniform(0.3, 1.6), 2), random.random() < 0.4)
        for _ in range(random.choice((0, 0, 0, 1, 1, 2)))
    )
    background = None
    if random.random() < 0.35:
        groups.append(Group(world, "gloo", "new_group"))
        background = _background(random, groups, steps, seconds)
    return Plan(
        seed=seed,
        device=device,
        is_eager=is_eager,
        groups=tuple(groups),
        operations=operations,
        steps=steps,
        seconds=seconds,
        sync_every=sync_every,
        slow_gpu=slow_gpu,
        host_step_s=host_step_s,
        pauses=pauses,
        background=background,
        spins=random.random() < 0.1,
        launcher_ends_peers=random.random() < 0.7,
    )


def _groups(random: Random, world: Group, is_eager: bool) -> list[Group]:
    groups, size = [world], len(world.ranks)
    if size == 4 and random.random() < 0.35:
        groups += [Group(ranks, world.backend, "mesh_rows") for ranks in ((0, 1), (2, 3))]
        groups += [Group(ranks, world.backend, "mesh_columns") for ranks in ((0, 2), (1, 3))]
    for _ in range(random.choice((0, 1, 1, 2, 3))):
        ranks = tuple(sorted(random.sample(world.ranks, random.randint(2, size))))
        has_device = world.backend != "gloo" and random.random() < 0.4
        groups.append(Group(ranks, world.backend, "new_group_with_device" if has_device else "new_group"))
    if world.backend != "gloo" and random.random() < 0.3:
        # With a device_id, the ranks outside a new group split the world's communicator, and gloo's members do not.
        ranks = world.ranks if is_eager else tuple(sorted(random.sample(world.ranks, random.randint(2, size))))
        groups.append(Group(ranks, "gloo", "new_group"))
    return groups


def _operations(random: Random, groups: list[Group], device: str) -> tuple[Operation, ...]:
    # One collective of the whole world ties the ranks together, and every other group is used at least once.
    operations = [_operation(random, groups, 0, random.choice(("all_reduce", *STRICT)), device)]
    indexes = [*range(1, len(groups)), *(random.randrange(len(groups)) for _ in range(random.randint(1, 4)))]
    for index in indexes:
        kind = random.choice(random.choices((STRICT, OTHER_COLLECTIVES, TRANSFERS), (5, 2, 4))[0])
        backend = groups[index].backend
        is_on_cpu = backend == "gloo" or (backend == MIXED and random.random() < 0.4)
        operations.append(_operation(random, groups, index, kind, "cpu" if is_on_cpu else "cuda"))
    if random.random() < 0.25:
        index = random.choice([n for n, group in enumerate(groups) if group.backend == groups[0].backend])
        operations.append(Operation("ddp", index, device))
    random.shuffle(operations)
    return tuple(operations)


def _operation(random: Random, groups: list[Group], index: int, kind: str, device: str) -> Operation:
    if kind == "all_gather_object" and device == "cuda":
        kind = "all_gather"  # it needs the result of a kernel, and the rig's kernels compute nothing
    every = random.choice((1, 1, 1, 1, 1, 2, 3, 5))
    return Operation(
        kind=kind,
        group=index,
        device=device,
        size=random.choice(SIZES),
        dtype=random.choice(DTYPES),
        root=random.choice(groups[index].ranks),
        is_async=kind == "isend_irecv" or (kind not in ALWAYS_WAITED and random.random() < 0.25),
        backwards=random.random() < 0.5,
        every=every,
        offset=random.randrange(every),
    )


def _background(random: Random, groups: list[Group], steps: int, seconds: float) -> Background:
    kinds = random.sample(("all_gather_object", "gather", "scatter", "broadcast", "all_reduce", "barrier"), 3)
    operations = (_operation(random, groups, len(groups) - 1, kind, "cpu") for kind in kinds)
    every = random.choice((0, 0, 4, 7))
    rounds = steps // every if every else random.randint(3, 10)
    return Background(
        operations=tuple(replace(operation, is_async=False, every=1, offset=0) for operation in operations),
        delays=tuple(round(random.uniform(0, min(1.5, seconds / rounds)), 3) for _ in groups[0].ranks),
        rounds=rounds,
        every=every,
    )
