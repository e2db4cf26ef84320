"""Finds the node that failed: by the scheduler's word, by an Xid, or as the one end of all broken connections."""

from collections.abc import Collection, Iterable

from stallwatch.diagnosis.logs.failures import own_exceptions
from stallwatch.diagnosis.logs.view import LogView, earliest, is_after, is_before, name_nodes, quote
from stallwatch.diagnosis.view import Finding, JobView, Origin
from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.job_log import WAITING, Event
from stallwatch.model.job_log import EventKind as Kind
from stallwatch.model.text import sentence
from stallwatch.model.verdict import Verdict
from stallwatch.model.vocabulary import Cause, Reason

_RELATED_S = 120.0  # a fault that came longer before the job stopped has not stopped it
_GPU_WORDS = ("CUDA", "cuda", "CUBLAS", "CUDNN", "cuDNN")


def find_node_fault(job: JobView, view: LogView) -> Finding | None:
    return _lost_node(job, view) or _gpu_fault(job, view)


def _blame(job: JobView, verdict: Verdict, ranks: Collection[int] = ()) -> Finding:
    """Blames these ranks, or else all that are known to have run on the verdict's nodes."""
    on_nodes = [rank for rank, each in job.ranks.items() if each.host in verdict.nodes]
    return Finding(verdict, dict.fromkeys(ranks or on_nodes, Origin(())))


def _lost_node(job: JobView, view: LogView) -> Finding | None:
    # Slurm takes minutes to notice a dead node, so its line may come after the errors of the other ranks.
    lost = list(view.log.of(Kind.NODE_LOST))
    hosts = {x.host for x in lost} - view.hosts_of(Kind.TIMEOUT)
    if not hosts:
        return None
    verdict = Verdict(
        Cause.LOST,
        proven=True,
        summary=f"Slurm reports that {name_nodes(hosts)} failed.",
        quotes=(quote("Slurm lost the node", lost[0].line),),
        advice=f"Have {name_nodes(hosts)} checked, and restart the job from a checkpoint on other nodes.",
        nodes=tuple(sorted(hosts)),
    )
    return _blame(job, verdict)


def _gpu_fault(job: JobView, view: LogView) -> Finding | None:
    raised = own_exceptions(view)
    if raised and not any(word in x.message for x in raised for word in _GPU_WORDS):
        return None
    failure = earliest([*view.waits, *raised, *view.log.of(Kind.WATCHDOG_STUCK, Kind.EXIT)])
    faults = [x for x in view.log.of(Kind.NODE_FAULT) if x.address and _is_in_time(x, failure)]
    # Without a host and a time, only a CUDA error on a rank ties a fault to this job.
    if raised:
        hosts = {x.host for x in raised}
        faults = [x for x in faults if "" in hosts or not x.host or x.host in hosts] or [
            x for x in faults if x.time_s is not None
        ]
    elif any(x.status == -9 and x.is_root_cause for x in view.exits.values()):
        faults = [x for x in faults if x.time_s is not None]
    first = earliest([x for x in faults if x.fault and not x.fault.node_wide] or faults)
    if first is None or first.fault is None:
        return None
    on_node = {x.rank for x in raised if not (first.host and x.host) or x.host == first.host} - {UNKNOWN}
    ranks = [first.rank] if first.rank != UNKNOWN else list(on_node) if len(on_node) == 1 else []
    is_timed = first.time_s is not None and failure is not None and failure.time_s is not None
    summary = f"A GPU{f' of node {first.host}' if first.host else ''} {first.fault.what}."
    if failure and not is_timed:
        summary += " The logs do not show that this was when the job stopped, so check its time."
    verdict = Verdict(
        Cause.EXITED if raised else Cause.STUCK,
        proven=is_timed and bool(ranks) and ranks[0] in on_node,
        summary=summary,
        undecided=not (ranks or first.host),
        reason=Reason.GPU_FAULT,
        quotes=(
            quote("The kernel reported the fault", first.line),
            *(quote(f"Rank {x.rank} then failed", x.line) for x in raised if x.rank in ranks),
        ),
        advice=f"{sentence(first.fault.action)}.",
        nodes=(first.host,) if first.host else (),
    )
    return Finding(verdict, dict.fromkeys(ranks, Origin(())))


def _is_in_time(fault: Event, failure: Event | None) -> bool:
    if failure is None:
        return True
    return not (is_after(fault, failure, _RELATED_S) or is_after(failure, fault, failure.waited_s + _RELATED_S))


def find_broken_link(job: JobView, view: LogView) -> Finding | None:
    """A rank that times out closes its connections, so only errors from before the first timeout count."""

    def before_timeout(events: Iterable[Event]) -> list[Event]:
        timeout = view.first_timeout
        return [x for x in events if timeout is None or is_before(x, timeout)]

    errors = before_timeout(view.log.of(Kind.LINK_ERROR))
    links = errors or before_timeout(x for x in view.log.of(Kind.LINK_CLOSED, Kind.PEER_ERROR) if x.peer)
    links = [x for x in links if x.peer != x.host and not x.peer.startswith(("127.", "::1", "localhost"))]
    if not links:
        return None
    common = set.intersection(*({x.host, x.peer} for x in links)) - {""}
    # One node that complains of several others may be the only one whose log was given.
    hubs = [host for host in common if len({x.host for x in links if x.peer == host} - {""}) > 1]
    ports = [x for x in view.log.of(Kind.NODE_FAULT) if not x.address and x.host in common]
    if not hubs and len({x.host for x in ports}) == 1:
        hubs = [ports[0].host]
    peers = {x.peer for x in links}
    if not errors and len(peers) == 1 and peers <= view.hosts_of(Kind.START) - view.hosts_of(Kind.EXIT, Kind.CLOSED):
        hubs = list(peers)  # its log is here, and it just ends
    if not errors and set(hubs) & view.hosts_of(*WAITING):
        hubs = []  # its ranks closed their connections because they had lost another rank
    examples = list({(x.host, x.peer): x for x in reversed(links)}.values())[::-1][:3]
    did = "got no answer from" if errors else "lost its connection to"
    quotes = [quote(f"{x.host or 'A rank'} {did} {x.peer}", x.line) for x in examples]
    if len(hubs) != 1:
        ends = {x.peer for x in links} | ({x.host for x in links} - {""} if errors else set())
        if not errors and len(ends) > 1:
            return None
        summary = (
            f"Connections failed between {name_nodes(ends)}."
            if len(ends) > 1
            else f"Connections to {name_nodes(ends)} closed."
        )
        verdict = Verdict(
            Cause.STUCK if errors else Cause.EXITED,
            proven=False,
            summary=f"{summary} The log cannot tell where the fault is.",
            undecided=True,
            reason=Reason.NETWORK if errors else Reason.UNKNOWN,
            quotes=tuple(quotes),
            advice=f"Check {name_nodes(ends)}, and give the logs of all nodes to `stallwatch analyze` together.",
        )
        return Finding(verdict, {})
    is_alive = any(x.host == hubs[0] for x in (*links, *ports))
    verdict = Verdict(
        Cause.STUCK if errors else Cause.LOST,
        proven=False,
        summary=f"Every connection that failed has node {hubs[0]} at one end. "
        + (
            "That node still wrote to the log, so its link is the likely fault." if is_alive else "It reported nothing."
        ),
        reason=Reason.NETWORK if errors else Reason.UNKNOWN,
        quotes=(*quotes, *(quote(f"{x.host} lost a port", x.line) for x in ports[:1])),
        advice=f"Check that {hubs[0]} is up, and check its links and cables (ibstat). Restart the job without it.",
        nodes=(hubs[0],),
    )
    return _blame(job, verdict)
