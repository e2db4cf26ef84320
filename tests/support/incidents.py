"""Made-up incidents for tests of the report."""

from dataclasses import replace

from stallwatch.model.collectives import Call, Entry, Group, GroupState, Shape
from stallwatch.model.evidence import Evidence, Exit, Failure, LoaderPass, RankEvidence, Thread, Transfer, Wait
from stallwatch.model.frames import Frame
from stallwatch.model.hardware import Fault, Hardware, Series
from stallwatch.model.incident import Incident
from stallwatch.model.ranks import Members
from stallwatch.model.verdict import Culprit, Quote, Side, Verdict, WaitsFor
from stallwatch.model.vocabulary import Cause, Reason, WaitKind

NOW = 1_800_000_000
TRAIN = "/srv/train.py"
SOURCE = """\
def compute(state):
    parts = make_room(state)
    dist.all_gather(parts, state)
    return sum(parts)

for step, batch in enumerate(loader):
    model(batch).backward()
    if rank == 0 and step % 6 == 0:
        print(compute(state))
"""
TORCH = tuple(Frame("/opt/lib/python3.11/site-packages/torch/c10d.py", line, "wrapper") for line in range(10, 15))
GATHERING = (*TORCH, Frame(TRAIN, 3, "compute"), Frame(TRAIN, 9, "<module>"))
REDUCING = (*TORCH, Frame(TRAIN, 7, "<module>"))
ALL_REDUCE = Call("all_reduce", (Shape((4096,)),), (Shape((4096,)),), "bfloat16")
ALL_GATHER = Call("all_gather", (Shape((2,)),), (Shape((8, 2)),), "float32")


def group_of(ranks, name="0", description="default_pg"):
    return Group(name, "nccl", Members.of(ranks), description)


def incident_of(evidence, verdict=None, **fields):
    return replace(Incident("a1b2", "llama-sft", evidence.world_size, verdict, dumped=tuple(evidence.ranks)), **fields)


def evidence_of(*ranks, world_size=0, **fields):
    return Evidence(world_size or len(ranks), {rank.rank: rank for rank in ranks}, **fields)


def mismatch(world_size=8, entries=20, culprit=0):
    """One rank gathers where its peers reduce. Each node of eight is also a tensor group."""
    world = group_of(range(world_size))
    nodes = [
        group_of(range(start, min(start + 8, world_size)), str(start + 1), "tp") for start in range(0, world_size, 8)
    ]
    last = entries // 2
    history = tuple(
        Entry(index % 2, index // 2 + 1, ALL_REDUCE, True, (NOW * 100 - entries + index) * 10**7, REDUCING)
        for index in range(2 * last - 2)
    )
    ranks = []
    for rank in range(world_size):
        call, stack = (ALL_GATHER, GATHERING) if rank == culprit else (ALL_REDUCE, REDUCING)
        ranks.append(
            RankEvidence(
                rank,
                f"node-{rank // 8}",
                groups=(GroupState(world, last), GroupState(nodes[rank // 8], last - 1)),
                entries=(*history, Entry(0, last, call, False, NOW * 10**9 + rank, stack)),
                wait=Wait(WaitKind.WORK),
                stack=stack,
                still_s=1.2,
                idle_s=1.0,
            )
        )
    peers = tuple(rank for rank in range(world_size) if rank != culprit)
    verdict = Verdict(
        Cause.MISMATCH,
        True,
        f"Rank {culprit} issued all_gather where its peers issued all_reduce.",
        (Culprit(culprit, f"node-{culprit // 8}", GATHERING[-2]),),
        reason=Reason.BRANCH,
        group=world,
        position=last,
        sides=(
            Side((culprit,), "all_gather", "float32[2]", GATHERING[-2]),
            Side(peers, "all_reduce", "bfloat16[4096]", REDUCING[-1]),
        ),
        waits=(WaitsFor(peers, (culprit,), f"all_reduce {last} in group default_pg"),),
        quotes=(Quote(f"Rank {culprit} alone took this branch", Frame(TRAIN, 8, "<module>"), "if rank == 0:"),),
        advice="Make every rank take the branch.",
    )
    evidence = evidence_of(*ranks, live=True, sources={TRAIN: SOURCE})
    return incident_of(evidence, verdict, began_at=NOW, detected_at=NOW + 1.2, timeout_left_s=598.8), evidence


def everything(text="", world_size=4):
    """Every section is filled, no two ranks are alike, and every string of the job holds the text."""
    ranks, sources = [], {}
    world = Group(f"name{text}", f"nccl{text}", Members.of(range(world_size + 1)), f"world{text}")
    ages = tuple(float(age) for age in range(300, 0, -5))
    for rank in range(world_size):
        file = f"/srv/file{text}{rank}.py"
        sources[file] = f"before{text}\nsource{text}\nafter{text}\n"
        stack = (*TORCH, Frame(f"/x/site-packages/lib{text}.py", 1, f"inner{text}"), Frame(file, 2, f"function{text}"))
        pair = group_of((rank, (rank + 1) % world_size), f"pair{rank}", f"pipe{text}")
        calls = [Call(f"op{text}"), Call("all_reduce", (Shape((rank,)),), dtype=f"dtype{text}")]
        send = Call("send", peer=(rank + 1) % world_size)
        entries = [Entry(0, at + 1, call, not at, NOW * 10**9 + at * 10**8, stack) for at, call in enumerate(calls)]
        history = tuple(
            Series(f"{name}{text}", f"{unit}{text}", ages, tuple(age * 7 % (40 + rank) + 30 for age in ages))
            for name, unit in (("temperature", "C"), ("power", "W"))
        )
        fault = Fault(Reason.GPU_FAULT, f"fell off bus {rank}{text}", f"reboot{text}", 40.0)
        ranks.append(
            RankEvidence(
                rank,
                f"host{text}{rank}",
                groups=(GroupState(world, 2), GroupState(pair)),
                entries=(*entries, Entry(1, 1, send, False, (NOW + 1) * 10**9)),
                wait=Wait(WaitKind.TRANSFER, pair, (Transfer(f"send{text}", send.peer),)),
                stack=stack,
                threads=(Thread(f"worker{text}", stack[-2:]),),
                failure=Failure(f"Error{text}", f"message{text}\nsecond line", stack),
                exit=Exit(signal=9, age_s=3.0) if rank == 1 else None,
                loaders=(LoaderPass(f"site{text}", 1, 9 + rank, rank == 0, 4.0),),
                still_s=5.0 + rank,
                hardware=Hardware(f"GPU-{text}{rank}", rank % 8, (fault,), f"heat{text}", history),
                gaps=(f"gap{text}{rank}",),
            )
        )
    place = ranks[0].stack[-1]
    verdict = Verdict(
        Cause.DEADLOCK,
        False,
        f"summary{text}",
        tuple(Culprit(rank.rank, rank.host, rank.stack[-1], rank.stack[-2], True) for rank in ranks[::2]),
        group=world,
        position=2,
        sides=tuple(Side((rank.rank,), f"action{text}", f"arguments{text}", place) for rank in ranks),
        waits=tuple(WaitsFor((rank,), ((rank + 1) % world_size,), f"what{text}") for rank in range(world_size)),
        failure=ranks[0].failure,
        quotes=(Quote(f"claim{text}", Frame(f"unsent{text}", 1, "f"), f"quoted{text}"),),
        notes=(f"note{text}",),
        advice=f"advice{text}",
    )
    evidence = evidence_of(*ranks, world_size=world_size + 1, live=True, sources=sources)
    strings = {field: f"{field}{text}" for field in ("id", "job", "namespace", "status")}
    return incident_of(evidence, verdict, missing_dumps={world_size: f"why{text}"}, **strings), evidence
