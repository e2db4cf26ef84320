import contextlib
import itertools
import pickle
from dataclasses import replace
from signal import SIGTERM
from types import SimpleNamespace

import pytest

from stallwatch.agent.inspection.evidence import Findings, RankAccess, assemble, with_exit_as_of
from stallwatch.agent.inspection.inspector import Inspector
from stallwatch.agent.ranks.state import Rank
from stallwatch.model.cluster import CollectEvidence, RankIdentity
from stallwatch.model.evidence import Exit, Source
from stallwatch.model.frames import Frame
from stallwatch.model.heartbeat import Heartbeat, Inspection, RawDump, SequenceCounter
from stallwatch.model.vocabulary import Phase
from tests.support.coordinator import in_loop
from tests.support.scenes import group


@contextlib.asynccontextmanager
async def closing(inspector):
    try:
        yield inspector
    finally:
        await inspector.close()


@pytest.mark.parametrize("is_stopped", [False, True])
@in_loop
async def test_only_a_rank_that_answers_is_known_to_have_recorded_nothing(is_stopped):
    """It may have joined and issued collectives since its last heartbeat."""
    process = SimpleNamespace(is_alive=lambda: False, is_stopped=lambda: is_stopped)
    rank = Rank(process, RankIdentity("id", "job", 1, 2), lambda: 0)
    if not is_stopped:
        rank.send = lambda message: rank.on_inspection(Inspection(message.inspect.id, Heartbeat()))
    async with closing(Inspector("node", lambda: 0)) as inspector:
        dump = await inspector.dump(rank, force=True)
    if is_stopped:
        assert (dump.data, dump.problem) == (b"", "the process is stopped")
    else:
        assert (pickle.loads(dump.data)["entries"], dump.problem) == ([], "")


LEGACY = group(2, "nccl")
DUMP = RawDump("nccl", b'{"version": "2.10", "pg_config": {}}')


def heartbeat_at(issued, **facts):
    return Heartbeat(Phase.RUNNING, 1, True, (LEGACY,), (SequenceCounter(issued, **facts),))


def rank_on_nccl(clock):
    process = SimpleNamespace(is_alive=lambda: False, is_stopped=lambda: False, backend_cpu_s=lambda: 0.0)
    return Rank(process, RankIdentity("id", "job", 1, 2), lambda: clock.now)


@pytest.mark.parametrize(("ends_at", "problem"), [(1, ""), (60, "the process ended before it could be read")])
@in_loop
async def test_the_dump_taken_when_a_peer_crashed_outlasts_an_inspection_that_may_not_read(ends_at, problem):
    clock = SimpleNamespace(now=0)
    rank, issued = rank_on_nccl(clock), itertools.count(4)

    def answer(message):
        found = {"dumps": (DUMP,)} if message.inspect.force else {"gaps": ("nccl: not read",)}
        rank.on_inspection(Inspection(message.inspect.id, heartbeat_at(next(issued)), **found))

    rank.send = answer
    async with closing(Inspector("node", lambda: clock.now)) as inspector:
        await inspector.preserve(rank)
        await inspector.evidence(rank, CollectEvidence(()))
        rank.on_exit(Exit(-1, SIGTERM), ends_at)
        assert (await inspector.dump(rank, force=True)).problem == problem


PLACE, SCRIPT = Frame("/job/train.py", 2, "<module>"), Source("/job/train.py", "if done:\n    exit()\n")


@in_loop
async def test_an_exit_report_outlasts_a_later_answer():
    rank = rank_on_nccl(SimpleNamespace(now=0))
    rank.on_inspection(Inspection(0, heartbeat_at(4), stack=(PLACE,), sources=(SCRIPT,)))
    rank.on_inspection(Inspection(1, heartbeat_at(4), stack=(Frame("/lib/python3/threading.py", 9, "_shutdown"),)))
    rank.on_exit(Exit(0, 0), 0)
    async with closing(Inspector("node", lambda: 0)) as inspector:
        evidence, sources = await inspector.evidence(rank, CollectEvidence((), detail=True))
    assert (evidence.stack, sources) == ((PLACE,), (SCRIPT,))


@in_loop
async def test_a_rank_whose_peer_crashed_leaves_its_frames_and_source_when_the_launcher_ends_it():
    clock = SimpleNamespace(now=0)
    rank, issued = rank_on_nccl(clock), itertools.count(4)

    def answer(message):
        request, heartbeat = message.inspect, replace(heartbeat_at(next(issued)), place=PLACE)
        sources = (SCRIPT,) if SCRIPT.file in request.source_files else ()
        rank.on_inspection(Inspection(request.id, heartbeat, dumps=(DUMP,), has_frames=request.frames, sources=sources))

    rank.send = answer
    rank.on_heartbeat(replace(heartbeat_at(3), place=PLACE))
    async with closing(Inspector("node", lambda: clock.now)) as inspector:
        await inspector.preserve(rank)
        await inspector.evidence(rank, CollectEvidence(()))
        assert rank.reading.has_frames
        clock.now = 60  # a rank that carries on is read cheaply again
        rank.on_heartbeat(heartbeat_at(next(issued)))
        await inspector.evidence(rank, CollectEvidence(()))
        assert not rank.reading.has_frames
        rank.on_exit(Exit(-1, SIGTERM), 60)
        assert (await inspector.evidence(rank, CollectEvidence((), detail=True)))[1] == (SCRIPT,)


@pytest.mark.parametrize("answers", [True, False])
def test_a_rank_is_taken_to_be_connecting_only_if_it_has_just_said_so(answers):
    rank = rank_on_nccl(SimpleNamespace(now=0))
    rank.on_inspection(Inspection(1, heartbeat_at(1, connecting=True)))
    findings = Findings(RankAccess.ANSWERED if answers else RankAccess.NO_ANSWER)
    assert assemble(rank, findings, CollectEvidence(()), 0).groups[0].connecting == answers


def test_exits_keep_their_order_however_long_each_rank_took_to_read():
    clock = SimpleNamespace(now=0)
    ages = []
    for ended_at, read_at in ((1, 3), (2, 9)):
        rank, clock.now = rank_on_nccl(clock), read_at
        rank.on_exit(Exit(1, 0), ended_at)
        evidence = assemble(rank, Findings(RankAccess.EXITED), CollectEvidence(()), read_at)
        ages.append(with_exit_as_of(evidence, rank, 10).exit.age_s)
    assert ages == [9, 8]
