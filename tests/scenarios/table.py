"""Every scenario and its right verdict. The same table is run on gloo, on the rig, on a GPU and from recordings."""

from dataclasses import dataclass, field, replace

from tests.scenarios.harness import line_of

NCCL = ("nccl", "nccl2")


@dataclass(frozen=True)
class Scenario:
    """A function in a script of jobs/, and what must be said of it. Without a cause it is healthy."""

    name: str
    ranks: int
    cause: str = ""
    reason: str = "unknown"
    culprits: tuple = ()
    words: str = ""  # that the terminal must show
    proven: bool = False
    script: str = "faults.py"
    function: str = ""  # where it is not the name. A comment with it marks the culprits' line.
    has_line: bool = True
    dumps: int | None = None  # the fewest that will do; all by default
    no_dump_because: str = ""  # the reason that must be given for each dump that is missing
    needs_ptrace: bool = False
    needs_outside_view: bool = False
    extra_patience_s: int = 0
    variables: dict = field(default_factory=dict)
    backends: tuple = ("gloo", *NCCL)
    differences: dict = field(default_factory=dict)  # backends -> the fields that differ there

    def __str__(self):
        return self.name

    @property
    def needs_rig(self):
        return any(name.startswith("RIG_") for name in self.variables)

    @property
    def is_recorded(self):
        """A recording has what the hooks sent, and not what the agent saw from outside."""
        return not (self.needs_ptrace or self.needs_outside_view)

    @property
    def marker(self):
        return f"# {self.function or self.name}"

    def on(self, backend):
        changes = {k: v for names, fields in self.differences.items() if backend in names for k, v in fields.items()}
        return replace(self, **changes)


def mismatch(name, ranks, reason, culprits, words, **more):
    return Scenario(name, ranks, "mismatch", reason, culprits, words, **{"proven": True, **more})


def deadlock(name, ranks, reason, culprits, words, proven_on_gloo=True, **more):
    """A wait for a GPU is never observed, so on NCCL no cycle is proven."""
    differences = {("gloo",): {"proven": proven_on_gloo}, **more.pop("differences", {})}
    return Scenario(name, ranks, "deadlock", reason, culprits, words, differences=differences, **more)


def stalled(name, ranks, reason, culprits, words, **more):
    return Scenario(name, ranks, "stalled", reason, culprits, words, **more)


def exited(name, ranks, reason, culprits, words, **more):
    return Scenario(name, ranks, "exited", reason, culprits, words, **{"proven": True, "dumps": 0, **more})


def healthy(name, ranks, **more):
    return Scenario(name, ranks, script="look_alikes.py", extra_patience_s=3, **more)


def with_switch(name, cause, reason, culprits, words, variables, function="correct_steps", **more):
    more = {"script": "nccl_faults.py", "backends": NCCL, "variables": variables, "function": function, **more}
    return Scenario(name, 3, cause, reason, culprits, words, **more)


ON_NCCL = {"script": "nccl_faults.py", "backends": NCCL}
BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": 1}
LOADER_LINE = line_of("faults.py", "loader worker")

SCENARIOS = (
    mismatch("metric_on_rank_zero", 3, "branch", (0,), "   if rank == 0 and step == 5:"),
    mismatch("async_mismatch", 3, "branch", (1,), "Only rank 1 took this branch"),
    mismatch(
        "uneven_shards", 3, "data_imbalance", (0,), "Ranks 1-2 ran out of data after 3 batches. Rank 0 is on batch 4"
    ),
    mismatch("different_root", 3, "unknown", (2,), "broadcast with root 1"),
    mismatch(
        "larger_tensor",
        3,
        "unknown",
        (1,),
        "float32[4096]",
        differences={("gloo",): {"words": "the mistake may be on the rank that sent", "dumps": 0}},
    ),
    mismatch("silent_dtype", 3, "unknown", (2,), "int32[4]", differences={("gloo",): {"words": "nothing hung"}}),
    mismatch("barrier_in_finally", 2, "exception", (1,), "ValueError: bad sample"),
    mismatch("skipped_new_group", 3, "unknown", (2,), "Call new_group on every rank"),
    mismatch("mismatch_after_reinit", 3, "branch", (2,), "at collective #1."),
    mismatch("functional_mismatch", 3, "branch", (1,), "Rank 1 called all_gather"),
    mismatch("coalesced_size_mismatch", 3, "unknown", (1,), "Rank 1 called all_reduce", **ON_NCCL),
    mismatch("mismatch_while_hosts_run_ahead", 3, "branch", (0,), "Rank 0 called broadcast", **ON_NCCL),
    mismatch("split_skipped_by_non_member", 3, "branch", (2,), "even those outside the new group", **ON_NCCL),
    mismatch("mismatch_with_blocking_waits", 3, "branch", (1,), "called all_gather", variables=BLOCKING, **ON_NCCL),
    deadlock("group_order", 3, "unknown", (2,), "in a different order than in earlier"),
    deadlock("ring_of_sends", 3, "unknown", (0, 1, 2), "does not point to one rank"),
    deadlock("batch_of_receives", 2, "unknown", (0, 1), "recv in group default_pg", proven_on_gloo=False),
    deadlock("stage_runs_out", 2, "data_imbalance", (0,), "ran out of data after 6 batches"),
    deadlock("collective_left_for_destroy", 3, "branch", (0,), "called destroy_process_group instead", **ON_NCCL),
    deadlock("tensor_on_the_wrong_device", 3, "unknown", (1,), "in a different order than in earlier", **ON_NCCL),
    stalled("runaway_regex", 2, "gil_held", (1,), "holds Python's GIL", needs_ptrace=True),
    stalled("lock_before_init", 2, "unknown", (1,), "Rank 1 has not called"),
    stalled("asleep_beside_a_logger", 3, "unknown", (2,), "Rank 2 has not called"),
    stalled("stuck_loader", 2, "dataloader", (1,), f"stuck at:  faults.py:{LOADER_LINE}", needs_ptrace=True),
    stalled("filtered_samples", 2, "data_imbalance", (1,), "Rank 1 ran out of data after 3 batches"),
    stalled("stuck_compiler", 2, "compile", (1,), "is compiling"),
    stalled("exception_in_living_process", 2, "exception", (1,), "Its process is still running"),
    stalled(
        "stopped",
        2,
        "signal",
        (1,),
        "Rank 1 has been stopped by SIGSTOP",
        dumps=1,  # two, if a sample has read the rank just before it stopped
        no_dump_because="the process is stopped",
        needs_ptrace=True,
    ),
    stalled("late_for_first_collective", 3, "unknown", (1,), "Rank 1 has not called"),
    stalled("late_for_first_transfer", 3, "unknown", (1,), "Rank 1 has not called"),
    stalled("late_for_device_mesh", 4, "unknown", (3,), "Rank 3 has not called"),
    stalled("late_in_a_ring", 4, "unknown", (2,), "Rank 2 has not called"),
    stalled("late_between_ring_and_all_reduce", 3, "unknown", (1,), "in all_reduce #6."),
    stalled("late_stage_of_batched_pipeline", 3, "unknown", (1,), "Rank 1 has not called"),
    stalled("asleep_in_backward", 2, "unknown", (1,), "Rank 1 has not called"),
    stalled("asleep_on_the_training_thread", 2, "unknown", (1,), "Rank 1 has not called"),
    stalled("engine_does_not_come", 2, "unknown", (), "Rank 0 is waiting for processes outside the job"),
    stalled("non_member_late_for_split", 3, "unknown", (2,), "are waiting for rank 2 in new_group", **ON_NCCL),
    stalled("late_with_blocking_waits", 3, "unknown", (1,), "Rank 1 has not called", variables=BLOCKING, **ON_NCCL),
    exited(
        "early_stop",
        3,
        "unknown",
        (1,),
        "Rank 1 exited",
        differences={
            NCCL: {"cause": "deadlock", "reason": "branch", "proven": False, "words": "Rank 1 called destroy_proc"}
        },
    ),
    exited("exit_without_destroy", 3, "unknown", (1,), "Rank 1 exited", has_line=False, dumps=3),
    exited("killed", 3, "signal", (2,), "was killed by SIGKILL", has_line=False),
    exited("crash", 2, "exception", (1,), "MemoryError: out of memory", dumps=2),
    with_switch("frozen_gpu", "stuck", "unknown", (), "does not point to one rank", {"RIG_FREEZE": "1:20"}),
    with_switch(
        "endless_kernel_with_timing",
        "stuck",
        "unknown",
        (1,),
        "started on the other GPUs, but not on rank 1",
        {"RIG_SLOW": "1:600000", "TORCH_NCCL_ENABLE_TIMING": 1},
        backends=("nccl",),
    ),
    with_switch(
        "hung_driver",
        "stuck",
        "unknown",
        (1,),
        "does not finish",
        {"RIG_DRIVER_HANG": "1:20"},
        dumps=2,
        needs_outside_view=True,
        extra_patience_s=4,
        differences={("nccl",): {"reason": "gpu_fault"}},
    ),
    with_switch(
        "ecc_error",
        "exited",
        "gpu_fault",
        (1,),
        "The code is not at fault",
        {"RIG_CUDA_ERROR": "1:20"},
        needs_outside_view=True,
        proven=True,
        has_line=False,
        dumps=0,
    ),
    with_switch("network_hang", "stuck", "unknown", (), "does not point to one rank", {"RIG_NETWORK_HANG": "all:20"}),
    with_switch(
        "network_hang_on_one_rank",
        "stuck",
        "unknown",
        (1,),
        "moved on without rank 1",
        {"RIG_NETWORK_HANG": "1:20"},
    ),
    with_switch(
        "network_hang_in_a_ring",
        "stuck",
        "unknown",
        (),
        "does not point to one rank",
        {"RIG_NETWORK_HANG": "all:20"},
        "correct_ring",
    ),
    with_switch(
        "network_error",
        "exited",
        "network",
        (1,),
        "NCCL reported a network error to rank 1",
        {"RIG_REMOTE_ERROR": "1:20"},
        proven=True,
        has_line=False,
        dumps=0,
        differences={("nccl",): {"cause": "stuck", "proven": False}},  # its watchdog waits a minute before it aborts
    ),
    healthy("async_save", 3),
    healthy("wait_on_a_future", 3),
    healthy("slow_to_the_first_ring", 3),
    healthy("subgroups_and_pipeline", 4),
    healthy("receive_posted_early", 3),
    healthy("work_in_backward", 2),
    healthy("work_on_the_training_thread", 2),
    healthy("engine_is_late", 2),
    healthy("work_while_the_others_destroy", 3, backends=NCCL),
    healthy("work_with_blocking_waits", 3, backends=NCCL, variables=BLOCKING),
    healthy("deep_run_ahead", 3, backends=NCCL, variables={"RIG_SLOW": "all:60"}),
)
BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}


def scenarios_on(backend):
    return [scenario.on(backend) for scenario in SCENARIOS if backend in scenario.backends]
