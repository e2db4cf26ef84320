"""Works out which job a rank belongs to, from what its hook says and what the agent can verify."""

import hashlib
import ipaddress
from dataclasses import replace

import psutil

from stallwatch.agent.ranks.origin import command_line, find_slurm_job
from stallwatch.agent.ranks.process import Process, boot_id
from stallwatch.model.cluster import RankIdentity, Workload
from stallwatch.model.heartbeat import Hello
from stallwatch.model.ranks import MAX_WORLD_SIZE
from stallwatch.model.text import printable
from stallwatch.model.vocabulary import OnIncident

MAX_NAME = 100
PROCESS_IS_GONE = "the process that connected is gone"


class Refused(Exception):
    """The agent will not watch a process, at least for now. The message says why."""


def identify(hello: Hello, process: Process, workload: Workload | None) -> RankIdentity:
    """Checks a hook's hello and computes the id of its job. Raises Refused."""
    if hello.pid != process.own_pid():
        raise Refused(f"pid {hello.pid} is not the process that connected")
    if _effective_uid(process.pid) != process.uid:
        raise Refused(f"pid {hello.pid} no longer belongs to the user that connected")
    if not 0 <= hello.rank < hello.world_size <= MAX_WORLD_SIZE:
        raise Refused(f"rank {hello.rank} of {hello.world_size} is impossible (the limit is {MAX_WORLD_SIZE:,} ranks)")
    namespace = workload.namespace if workload else hello.namespace
    # A loopback address means something only within one boot and one network namespace.
    host = f"{boot_id()} {process.network_namespace()}" if _is_local(hello.master_host) else hello.master_host.lower()
    # Agents of every version must hash exactly these facts, or they would split one job in two.
    facts = (process.uid, workload is not None, namespace, host, hello.rendezvous, hello.world_size)
    return RankIdentity(
        job_id=_hash(facts),
        restarts_left=max(hello.restarts_left, 0),
        owner_uid=process.uid,
        job=printable(hello.job, MAX_NAME)[: MAX_NAME + 3] or "job",
        rank=hello.rank,
        world_size=hello.world_size,
        pid=process.pid,
        workload=workload,
        namespace=printable(namespace, MAX_NAME)[:MAX_NAME],
        confirmed=hello.confirmed,
        stall_after=max(hello.stall_after, 0.0),
        hard_limit=max(hello.hard_limit, 0.0),
        # A job whose wish cannot be read is never ended.
        on_incident=hello.on_incident if hello.on_incident in ("", *OnIncident) else OnIncident.REPORT.value,
    )


def with_origin(identity: RankIdentity, process: Process) -> RankIdentity:
    """Adds the rank's Slurm job, and the id that stays the same when its job is started again."""
    slurm_job, workload = find_slurm_job(process), identity.workload
    # A scheduler names the job. Without one, a restart is the same user running the same command.
    origin = slurm_job or (workload and workload.owner) or command_line(process.pid)
    series = _hash((process.uid, workload is not None, identity.namespace, identity.job, origin))
    return replace(identity, series=series, slurm_job=slurm_job)


def _hash(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:12]


def _effective_uid(pid: int) -> int | None:
    try:
        return psutil.Process(pid).uids().effective
    except psutil.Error:
        return None


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        name = host.lower().rstrip(".")
        return name in ("", "localhost", "localhost.localdomain", "ip6-localhost") or name.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
