"""The names that lint recognises: collectives, rank tests, and other sources of values that differ between ranks."""

import re
from functools import lru_cache

from stallwatch.lint.values import RANK_ZERO, Cause, Kind, Origin, Side, Value


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Function of torch.distributed -> the position of its `group` argument.
GROUP_POSITION = {
    "all_gather": 2,
    "all_gather_coalesced": 2,
    "all_gather_into_tensor": 2,
    "all_gather_object": 2,
    "all_gather_single": 2,
    "all_gather_tensor": 2,
    "all_reduce": 2,
    "all_reduce_coalesced": 2,
    "all_to_all": 2,
    "all_to_all_single": 4,
    "barrier": 0,
    "broadcast": 2,
    "broadcast_object_list": 2,
    "gather": 3,
    "gather_object": 3,
    "monitored_barrier": 0,
    "reduce": 3,
    "reduce_scatter": 3,
    "reduce_scatter_single": 3,
    "reduce_scatter_tensor": 3,
    "scatter": 3,
    "scatter_object_list": 3,
}
DISTRIBUTED_MODULE = re.compile(r"(torch\.distributed|deepspeed\.comm|dist|distributed_c10d)(\.|$)")
SAME_RESULT_ON_ALL_RANKS = re.compile(r"all_reduce|all_gather|broadcast")
OUTPUT_KEYWORDS = ("tensor_list", "output_tensor", "object_list", "tensor", "tensors")
NEW_GROUP = _names("new_group new_subgroups new_subgroups_by_enumeration init_device_mesh")
CHECKPOINT = _names("save load async_save save_state_dict load_state_dict")
STATE_DICT = _names(
    "get_state_dict get_model_state_dict get_optimizer_state_dict "
    "set_state_dict set_model_state_dict set_optimizer_state_dict"
)
WRAPPERS = {
    "DistributedDataParallel": Kind.DDP,
    "DDP": Kind.DDP,
    "FullyShardedDataParallel": Kind.FSDP,
    "FSDP": Kind.FSDP,
    "fully_shard": Kind.FSDP2,
}
BUFFERLESS_LAYERS = _names(
    "Linear Conv1d Conv2d Conv3d Embedding LayerNorm GroupNorm RMSNorm Dropout Flatten Identity "
    "ReLU GELU SiLU Tanh Sigmoid Softmax LogSoftmax MaxPool2d AvgPool2d"
)
# Words which show that a file's model has buffers. The models of these libraries nearly always do.
BUFFER_WORD = re.compile(r"(?i).*batch_?norm.*|register_buffer|resnet\d*|torchvision|timm|transformers")
FSDP_METHODS = _names("state_dict clip_grad_norm_")
FSDP_FUNCTIONS = _names("summon_full_params full_optim_state_dict optim_state_dict")
# These methods are collectives on any object, but lint cannot see on which group.
GROUP_METHODS = _names("barrier all_reduce all_gather allreduce allgather full_tensor")
WORLD_METHODS = _names("wait_for_everyone gather_for_metrics consolidate_state_dict")
RUNTIME_CLASSES = _names("Accelerator PartialState AcceleratorState Fabric")
RUNTIME_NAMES = _names("accelerator fabric strategy trainer")
RUNTIME_METHODS = _names(
    "barrier all_gather all_reduce broadcast gather gather_object reduce pad_across_processes broadcast_object_list "
    "reduce_boolean_decision check_trigger get_state_dict save_checkpoint main_process_first local_main_process_first"
)
# A file with none of these words cannot have a finding.
COLLECTIVE_WORDS = frozenset(GROUP_POSITION).union(
    NEW_GROUP, STATE_DICT, WRAPPERS, FSDP_FUNCTIONS, GROUP_METHODS, WORLD_METHODS, RUNTIME_METHODS,
    _names("backward manual_backward sync_dist torchmetrics distributed fabric Fabric prepare setup"),
)  # fmt: skip
DISTRIBUTED_WORDS = _names("distributed dist accelerate deepspeed DistributedSampler")

CLOCK = re.compile(
    r"time\.(time|monotonic|perf_counter|process_time)(_ns)?|timeit\.default_timer|datetime\.datetime\.(now|utcnow)"
)
ENTROPY = re.compile(r"os\.urandom|uuid\.uuid[14]|secrets\.\w+")
TORCH_RANDOM = re.compile(r"torch\.(rand(n|int|perm)?(_like)?|bernoulli|multinomial)")
GENERATORS = _names("Random default_rng RandomState")
SEEDS_EVERYTHING = re.compile(r"seed_everything|seed_all|(set|setup|fix|init)_(random_|all_)?seeds?")
LOADER_NAME = re.compile(r"(^|_|data)loader$|_dl$", re.IGNORECASE)
READING_NAME = re.compile(r"(^|_)(load|read|open|fetch|decode)(_|$)")
REDUCING_NAME = re.compile(r"reduce|gather|broadcast|sync|across|global|world|dist_|_dist$|agree|all_(mean|sum)")
# Their result differs between ranks whenever an argument does.
PURE_FUNCTIONS = _names("int float bool str abs round min max sum any all divmod sorted tensor as_tensor array")
# They keep the length and order of their first argument.
SEQUENCE_VIEWS = _names("list tuple iter reversed tqdm track deepcopy copy")
TYPE_TESTS = _names("isinstance hasattr callable type is_tensor is_floating_point issubclass dim element_size")
LAYOUT_ATTRIBUTES = _names("dtype ndim device requires_grad is_cuda is_sparse layout grad_fn placements")
SHARES_MEMORY = _names("detach view values items")
MUTATORS = _names("append extend add add_ copy_ fill_ update")
# These come from a bug in the code or affect the whole job, so all ranks raise them together.
SHARED_EXCEPTIONS = _names(
    "ImportError ModuleNotFoundError AttributeError TypeError NameError NotImplementedError KeyboardInterrupt "
    "SystemExit DistError DistBackendError DistNetworkError DistStoreError CheckpointException"
)

_RANK_NUMBER = re.compile(
    r"(?:get_)?(?:(global|world)_|(local|node|group|[cdept]p|ddp|\w*parallel)_)?(?:rank|process_index)"
    r"|slurm_(?:procid|(localid|nodeid))|ompi_comm_world_(local_)?rank"
)
_LEADER = r"(?:main|master|primary|chief|leader|zero|rank_?(?:zero|0))"
_RANK_ZERO_TEST = re.compile(
    rf"(?:is|on)_(?:(local)_|global_|world_)?(?:process_)?{_LEADER}(?:_(?:process|proc|rank|worker))?"
    r"|(?:main|master)_process"
)
_OTHER_RANK_TEST = re.compile(r"is_(?:last|first)_(?:process|rank)|is_(?:pipeline_)?(?:first|last)_stage")
RANK_DECORATOR = re.compile(
    rf"(?:local_)?{_LEADER}(?:_process)?_only|(?:only_on|only|on|run_on)_(?:local_)?{_LEADER}(?:_process)?"
    r"|on_(?:last_|local_)?process"
)
_WORLD_SIZE = re.compile(r"(?:get_)?(?:world_size|num_processes|num_replicas)")
_LOCAL_DATA = re.compile(r"(?:(?:train|val|valid|eval|batch|local)_)?loss")


def by_name(name: str, line: int) -> Value | None:
    """Guesses a value from its name, such as `local_rank` or `is_main_process`. For values that lint cannot trace."""
    value = _convention(name)
    return value._replace(varies=value.varies._replace(line=line)) if value and value.varies else value


@lru_cache(maxsize=4096)
def _convention(name: str) -> Value | None:
    name = name.lstrip("_").lower()
    if match := _RANK_NUMBER.fullmatch(name):
        within = match[2] or match[3] or match[4] or ""
        return Value(Origin(Cause.RANK, 0, within), kind=Kind.RANK, side=Side(RANK_ZERO, holds=False))
    if match := _RANK_ZERO_TEST.fullmatch(name):
        return Value(Origin(Cause.RANK, 0, match[1] or ""), side=Side(RANK_ZERO))
    if _OTHER_RANK_TEST.fullmatch(name):
        return Value(Origin(Cause.RANK, 0), side=Side(name))
    if _WORLD_SIZE.fullmatch(name):
        return Value(kind=Kind.EVEN)
    if name in RUNTIME_NAMES:
        return Value(kind=Kind.RUNTIME)
    return Value(kind=Kind.LOADER) if LOADER_NAME.search(name) else None


def variable_by_name(name: str, line: int) -> Value | None:
    """Like `by_name`, but also knows `batch` and `loss`, which have a usual meaning only as variables."""
    if name == "batch":
        return Value(Origin(Cause.DATA, line), kind=Kind.BATCH)
    return Value(Origin(Cause.DATA, line)) if _LOCAL_DATA.fullmatch(name) else by_name(name, line)
