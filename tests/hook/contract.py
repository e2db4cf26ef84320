"""What every backend must show the hook, and that its row of traits is true. Each backend's test calls `check`."""

from contextlib import closing
from pathlib import Path

from stallwatch.model.backends import TRAITS
from stallwatch.model.collectives import Root, TransferCount
from stallwatch.model.frames import user_frame
from stallwatch.model.heartbeat import FromHook
from stallwatch.wire import codec
from tests.recordings.replay import Replay
from tests.scenarios.harness import Started, line_of

JOB = Path(__file__).parent / "jobs/contract.py"


def check(folder, backend):
    def state(name):
        message = codec.decode(FromHook, (folder / name).read_bytes())
        with closing(Replay(2)) as job:
            job.play(0.0, 0, message)
            return message.inspection, job.evidence(settled=False).ranks[0]

    env = backend.environment(STALLWATCH=1, STALLWATCH_SOCKET=folder / "no-agent")
    with Started(backend.command(JOB, folder), folder, "job", env) as job:
        assert job.wait() == 0, job.stderr
    traits = TRAITS[backend.name]

    assert bool(state("idle")[0].dumps) == traits.safe_to_read_moving

    answer, evidence = state("three finished")
    [group], [counter] = answer.heartbeat.groups, answer.heartbeat.counters
    assert (group.backend, list(group.members), group.traits, group.foreign) == (backend.name, [0, 1], traits, False)
    assert group.timeout_s == (1800 if traits.runs_on_host else 600)
    assert (counter.issued, counter.mixed, counter.unsure) == (3, False, False)
    assert [(lane.enqueued, lane.completed) for lane in answer.heartbeat.lanes] == [(3, 3)]
    assert [(x.position, x.call.operation, x.done) for x in evidence.entries] == [
        (position, "all_reduce", True) for position in (1, 2, 3)
    ]

    answer, evidence = state("one open")
    assert [lane.outstanding for lane in answer.heartbeat.lanes] == [True]
    [entry] = [entry for entry in evidence.entries if not entry.done]
    assert (entry.position, entry.call.operation, entry.call.arguments) == (4, "broadcast", "int32[2, 3]")
    assert user_frame(entry.frames).line == line_of(JOB, "# the open call")
    assert evidence.groups[0].roots == (Root(4, "broadcast", 1),)

    answer, evidence = state("after transfers")
    [counter] = answer.heartbeat.counters
    assert (counter.issued, counter.mixed) == ((5, False) if traits.counts_collectives else (7, True))
    assert evidence.groups[0].transfers == (TransferCount("send", 1, 0, 2),)
    assert [(x.position, x.done) for x in evidence.entries if not x.call.is_transfer][-1] == (5, True)
    assert answer.heartbeat.problems == ()
