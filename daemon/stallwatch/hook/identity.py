"""Works out which rank of which job this process is."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stallwatch.hook import job_settings
from stallwatch.model.heartbeat import Hello
from stallwatch.model.launchers import names_launcher

JOB_VARIABLE = "STALLWATCH_JOB"
CLAIM_VARIABLE = "STALLWATCH_CLAIM"
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_RUN_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")


def from_environment() -> Hello | None:
    """The hello that follows from a launcher's variables, which are set before torch knows the rank."""
    claim = _launched_as()
    if claim is None or any(map(names_launcher, sys.orig_argv[1:4])):
        return None
    # A rank's children inherit RANK and WORLD_SIZE. The claim variable tells them that the rank is taken.
    owner, _, inherited = os.environ.get(CLAIM_VARIABLE, "").partition(" ")
    mark = f"{claim.rank} {claim.world_size} {claim.rendezvous}"
    if inherited == mark and owner != str(os.getpid()):
        return None
    os.environ[CLAIM_VARIABLE] = f"{os.getpid()} {mark}"
    return claim


def from_init(arguments: dict[str, Any], rank: int, world_size: int, launched: Hello | None) -> Hello | None:
    """The hello that follows from init_process_group's arguments. For -1, torch reads the environment instead."""
    rank = rank if rank >= 0 else _number("RANK")
    world_size = world_size if world_size > 0 else _number("WORLD_SIZE")
    if not 0 <= rank < world_size:
        return None
    if (
        launched
        and (launched.rank, launched.world_size) == (rank, world_size)
        and ("TORCHELASTIC_RUN_ID" in os.environ or _is_slurm_task())
    ):
        return launched
    address = urlsplit(str(arguments.get("init_method") or "env://"))
    store = arguments.get("store")
    while getattr(store, "underlying_store", None) is not None:
        store = store.underlying_store  # type: ignore[union-attr]
    if store is not None and hasattr(store, "port"):
        return _hello(rank, world_size, store.host, str(store.port))
    if address.scheme == "tcp":
        return _hello(rank, world_size, address.hostname or "", str(address.port))
    if path := getattr(store, "path", address.path):
        # A file may be shared between nodes, unless it is in a folder that never is.
        return _hello(rank, world_size, "localhost" if path.startswith(("/tmp/", "/dev/shm/")) else "file", path)
    return _hello(
        rank, world_size, os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT") or f"parent {os.getppid()}"
    )


def _launched_as() -> Hello | None:
    if _is_slurm_task():
        # The script sets the master's address only later, so the step has to name the job.
        rank, size = _number("SLURM_PROCID"), _number("SLURM_NTASKS")
        claim = _hello(rank, size, "slurm", f"{os.environ.get('SLURM_CLUSTER_NAME')} {os.environ['SLURM_STEP_ID']}")
    else:
        claim = _hello(
            _number("RANK"), _number("WORLD_SIZE"), os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
        )
    return claim if 0 <= claim.rank < claim.world_size and claim.master_host else None


def _is_slurm_task() -> bool:
    is_task = "SLURM_STEP_ID" in os.environ and _number("SLURM_NTASKS") > 1 and "TORCHELASTIC_RUN_ID" not in os.environ
    return is_task and _number("WORLD_SIZE") in (-1, _number("SLURM_NTASKS"))


def ranks_on_node() -> int:
    """How many ranks share this node's limits. Without a launcher that says so, it assumes a node with 8 GPUs."""
    return count if (count := _number("LOCAL_WORLD_SIZE")) > 0 else 8


def confirmed(hello: Hello) -> Hello:
    return replace(hello, confirmed=True)


def _hello(rank: int, world_size: int, host: str, place: str) -> Hello:
    parts = [place, os.environ.get(JOB_VARIABLE, ""), *(os.environ.get(name, "") for name in _RUN_VARIABLES)]
    settings = job_settings.read()
    return Hello(
        pid=os.getpid(),
        rank=rank,
        world_size=world_size,
        job=_job_name(),
        master_host=host,
        rendezvous="|".join(parts),
        namespace=_namespace(),
        stall_after=settings.stall_after,
        on_incident=settings.on_incident,
        hard_limit=settings.hard_limit,
        error_file=_error_file(),
        restarts_left=_restarts_left(),
    )


def _job_name() -> str:
    if name := os.environ.get(JOB_VARIABLE):
        return name
    if "SLURM_JOB_ID" in os.environ:
        return f"{os.environ.get('SLURM_JOB_NAME', 'slurm')}-{os.environ['SLURM_JOB_ID']}"
    if sys.argv[:1] == ["-m"] and "-m" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-m") + 1]
    script = Path(sys.argv[0] if sys.argv else "")
    return (script.parent.name if script.stem == "__main__" else script.stem).lstrip("-") or "job"


def _namespace() -> str:
    try:
        return os.environ.get("POD_NAMESPACE") or _NAMESPACE_FILE.read_text().strip()
    except OSError:
        return ""


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else -1


def _restarts_left() -> int:
    allowed, used = _number("TORCHELASTIC_MAX_RESTARTS"), _number("TORCHELASTIC_RESTART_COUNT")
    return min(max(allowed - max(used, 0), 0), 1 << 31)


def _error_file() -> str:
    path = os.path.realpath(os.environ.get("TORCHELASTIC_ERROR_FILE") or os.devnull)
    # A path that is not valid text cannot be sent.
    return path if path.isprintable() and path != os.devnull else ""
