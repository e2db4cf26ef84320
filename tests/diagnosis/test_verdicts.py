import random
from dataclasses import replace
from signal import SIGABRT, SIGKILL, SIGTERM

import pytest

from stallwatch.diagnosis import diagnose
from stallwatch.diagnosis.branches import separating_quotes
from stallwatch.diagnosis.digests import digest, disputed_blocks
from stallwatch.diagnosis.graph import sink_components
from stallwatch.model.collectives import GroupState, Shape
from stallwatch.model.evidence import Exit, LoaderPass, RankEvidence, Thread, Wait
from stallwatch.model.frames import Frame
from stallwatch.model.hardware import Fault, Hardware
from stallwatch.model.vocabulary import Phase, Presence, Reason, WaitKind
from tests.support.scenes import OWN_ERROR, PEER_ERROR, at, blocked_in_transfer, group, in_transfer, live, rank

TWO, THREE, GPUS = group(2), group(3), group(3, "nccl")
REDUCE = ["all_reduce"]
LEFT = {"exit": Exit(0, 0), "phase": Phase.EXITING}
VICTIM = {"exit": Exit(1, 0), "phase": Phase.EXITING, "failure": PEER_ERROR}
RAISED = {"exit": Exit(1, 0), "phase": Phase.EXITING, "failure": OWN_ERROR}
TOLD = {"exit": Exit(-1, SIGTERM), "told_to_end": True, "current": False}
XID_79 = Hardware("GPU-1", 4, (Fault(Reason.GPU_FAULT, "fell off the bus, Xid 79", "reboot the node", 3.0),))


def killed(number, age_s=0.0):
    return {"exit": Exit(-1, number, age_s), "current": False}


def starting(number, **fields):
    return RankEvidence(number, phase=Phase.STARTING, **fields)


def outcome(evidence):
    verdict = diagnose(evidence)
    return verdict and (verdict.cause, list(verdict.culprit_ranks), verdict.proven)


EXITS = {
    "all finish": ([rank(0, TWO, 5, **LEFT), rank(1, TWO, 5, **LEFT)], None),
    "one finishes first": ([rank(0, TWO, 5, **LEFT), rank(1, TWO, 4, REDUCE)], ("stuck", [], False)),
    "all raise the same error": ([rank(0, TWO, 5, **RAISED), rank(1, TWO, 5, **RAISED)], None),
    "an error after the last collective": ([rank(0, TWO, 5, **RAISED), rank(1, TWO, 5, **LEFT)], None),
    "its entries have left the buffer": ([rank(0, TWO, 5), rank(1, TWO, 0, **LEFT)], None),
    "a crash, and the launcher is faster than any look": (
        [rank(0, GPUS, 5, **TOLD), rank(1, GPUS, 5, **RAISED | {"exit": Exit(1, 0, 0.1)})],
        ("exited", [1], True),
    ),
    "a CUDA error aborts a rank, and its peer's end is noticed first": (
        [rank(0, GPUS, 5, **TOLD | killed(SIGTERM, 0.1)), rank(1, GPUS, 5, failure=OWN_ERROR, **killed(SIGABRT))],
        ("exited", [1], True),
    ),
    "a crash, and the end of the peer that the launcher then ended is noticed just before it": (
        [rank(0, GPUS, 5, **TOLD | killed(SIGTERM, 0.004)), rank(1, GPUS, 5, **RAISED)],
        ("exited", [1], True),
    ),
    "a rank raises only after its peer was told to end": (
        [rank(0, GPUS, 5, **TOLD | killed(SIGTERM, 0.1)), rank(1, GPUS, 5, **RAISED)],
        None,
    ),
    "all are told to end": ([rank(0, TWO, 5, **TOLD), rank(1, TWO, 6, **VICTIM)], None),
    "all are killed": ([rank(0, TWO, 5, **killed(SIGKILL)), rank(1, TWO, 5, **killed(SIGKILL))], None),
    "killed after the grace period": (
        [rank(0, TWO, 5, **TOLD | killed(SIGTERM, 30)), rank(1, TWO, 5, **killed(SIGKILL))],
        None,
    ),
    "killed, and the launcher clears up": (
        [rank(0, TWO, 5, **TOLD), rank(1, TWO, 5, **killed(SIGKILL))],
        ("exited", [1], True),
    ),
    "killed before a heartbeat has shown its group, and the launcher clears up": (
        [starting(0, **TOLD), starting(1, **killed(SIGKILL, 0.1))],
        ("exited", [1], True),
    ),
    "cancelled while starting, and one rank needs SIGKILL": (
        [starting(0, **TOLD | killed(SIGTERM, 30)), starting(1, **killed(SIGKILL))],
        None,
    ),
    "one of two independent tasks is killed": ([starting(0), starting(1, **killed(SIGKILL))], None),
    "one of two independent tasks is killed, and the other is cancelled later": (
        [starting(0, **TOLD), starting(1, **killed(SIGKILL, 600))],
        None,
    ),
    "an early leaver outlives its victim": (
        [rank(0, TWO, 6, **VICTIM), rank(1, TWO, 5, exit=Exit(-1, SIGTERM), phase=Phase.LEFT)],
        ("exited", [1], True),
    ),
    "a victim swallows the error": (
        [rank(0, THREE, 6, **LEFT), rank(1, THREE, 5, **LEFT), rank(2, THREE, 6, **VICTIM)],
        ("exited", [1], True),
    ),
    "a victim raises an error of its own": (
        [rank(0, TWO, 6, **RAISED), rank(1, TWO, 5, **RAISED)],
        ("exited", [1], True),
    ),
    "NCCL aborts the victims": (
        [rank(0, GPUS, **killed(SIGABRT)), rank(1, GPUS, **killed(SIGKILL)), rank(2, GPUS, 5, REDUCE)],
        ("exited", [1], True),
    ),
    "one node is preempted, and the rest hang on": (
        [rank(0, GPUS, 5, REDUCE), rank(1, GPUS, 5, REDUCE), rank(2, GPUS, 5, **TOLD | killed(SIGTERM, 60))],
        ("exited", [2], True),
    ),
}
HANGS = {
    "a tie waits for the third": (
        [rank(0, THREE, 1, REDUCE), rank(1, THREE, 1, ["barrier"]), rank(2, THREE, 1)],
        ("mismatch", [0, 1], True),
    ),
    "two late ranks": ([rank(0, THREE, 1, REDUCE), rank(1, THREE, 1), rank(2, THREE, 1)], ("stalled", [1, 2], False)),
    "a pipeline's bubble": (
        [
            rank(0, THREE),
            rank(1, THREE, wait=in_transfer(THREE, "recv", 0)),
            rank(2, THREE, wait=in_transfer(THREE, "recv", 1)),
        ],
        ("stalled", [0], False),
    ),
    "a transfer under way": (
        [rank(0, TWO, wait=in_transfer(TWO, "send", 1)), rank(1, TWO, wait=in_transfer(TWO, "recv", 0))],
        ("stuck", [], False),
    ),
    "tags differ": (
        [blocked_in_transfer(0, TWO, "send", 1, 7), blocked_in_transfer(1, TWO, "recv", 0)],
        ("deadlock", [0, 1], True),
    ),
    "outstanding is not blocked": (
        [rank(0, TWO, wait=in_transfer(TWO, "recv", 1)), rank(1, TWO, 0, REDUCE, wait=None)],
        ("stalled", [1], False),
    ),
    "communicator set-up": (
        [rank(0, GPUS, issued=1, connecting=True), rank(1, GPUS, issued=0), rank(2, GPUS, issued=1, connecting=True)],
        ("stalled", [1], False),
    ),
    "set-up that all have entered": (
        [rank(number, GPUS, issued=1, connecting=True) for number in range(3)],
        ("stuck", [], False),
    ),
    "blocking waits": (
        [rank(0, GPUS, issued=8), *(rank(n, GPUS, issued=9, wait=Wait(WaitKind.COLLECTIVE, GPUS)) for n in (1, 2))],
        ("stalled", [0], False),
    ),
    "a GPU fault picks the culprit": (
        [rank(0, GPUS, 1, REDUCE), rank(1, GPUS, 1, REDUCE, hardware=XID_79), rank(2, GPUS, 1, REDUCE)],
        ("stuck", [1], False),
    ),
    "a silent node": (
        [rank(0, TWO, 1, REDUCE), RankEvidence(1, "b", Presence.LOST, current=False)],
        ("lost", [1], False),
    ),
    "a node without an agent": ([rank(0, TWO, 1, REDUCE)], ("stalled", [], False)),
    "a slow answer beside a late rank": (
        [rank(0, THREE, 1, REDUCE), rank(1, THREE, 1), rank(2, THREE, current=False)],
        ("stalled", [1], False),
    ),
    "different rounds of init": (
        [rank(0, TWO, 0, ["barrier"], generation=2, wait=None), rank(1, TWO, 1, generation=1)],
        ("stuck", [], False),
    ),
}


@pytest.mark.parametrize("name", EXITS | HANGS)
def test_verdict(name):
    ranks, expected = (EXITS | HANGS)[name]
    assert outcome(live(*ranks)) == expected


def test_a_cycle_needs_two_identical_snapshots():
    assert outcome(live(*HANGS["tags differ"][0], settled=False)) == ("deadlock", [0, 1], False)


def test_a_gpu_fault_becomes_the_reason():
    verdict = diagnose(live(*HANGS["a GPU fault picks the culprit"][0]))
    assert verdict.reason == "gpu_fault"
    assert (
        "Rank 1's GPU (node, GPU 4) fell off the bus, Xid 79, 3.0 s before the stall. Reboot the node."
        in verdict.summary
    )


def test_gloos_abort_is_explained_even_when_the_survivors_agree():
    verdict = diagnose(
        live(rank(0, THREE, 5, **VICTIM), rank(1, THREE, **killed(SIGABRT)), rank(2, THREE, 5, **VICTIM))
    )
    assert "when tensor sizes differ, so another rank may be at fault" in verdict.summary


def test_a_rank_that_got_through_a_misnamed_group_is_blamed_at_its_new_group():
    pair, ours, theirs = group([0, 1], name="1"), group(3, name="2"), group(3, name="1")
    creating = {
        "wait": Wait(WaitKind.NEW_GROUP, ours),
        "groups_created": 3,
        "groups": (GroupState(THREE), GroupState(pair)),
    }
    through = rank(2, theirs, 0, ["barrier"], groups_created=2, stack=at(8), created_from=at(7))
    verdict = diagnose(live(RankEvidence(0, **creating), RankEvidence(1, **creating), through))
    assert (verdict.cause, [(x.rank, x.place.line) for x in verdict.culprits]) == ("mismatch", [(2, 7)])


def with_frames(evidence, *stacks):
    return replace(
        evidence, entries=tuple(x._replace(frames=stack) for x, stack in zip(evidence.entries, stacks, strict=True))
    )


def test_an_entry_without_frames_takes_the_nearest_and_says_so():
    odd = with_frames(rank(0, GPUS, 1, ["broadcast"], stack=at(99)), at(5), ())
    [culprit] = diagnose(live(odd, rank(1, GPUS, 1, REDUCE), rank(2, GPUS, 1, REDUCE))).culprits
    assert (culprit.place.line, culprit.approximate) == (5, True)


@pytest.mark.parametrize(
    ("called_on", "waits_on", "lines"),
    [(7, 99, {(1, 2, 3): 7}), (8, 99, {(1,): 7, (2,): 8, (3,): 99}), (7, 50, {(1, 2): 7, (3,): 50})],
)
def test_a_rank_that_sent_no_frames_joins_the_side_of_those_that_are_like_it(called_on, waits_on, lines):
    four = group(4, "nccl")
    verdict = diagnose(
        live(
            rank(0, four, 1, ["broadcast"]),
            with_frames(rank(1, four, 1, REDUCE, stack=at(99)), at(5), at(7)),
            with_frames(rank(2, four, 1, REDUCE, stack=at(99)), at(5), at(called_on)),
            with_frames(rank(3, four, 1, REDUCE, stack=at(waits_on)), (), ()),
        )
    )
    assert {side.ranks: side.place.line for side in verdict.sides if 0 not in side.ranks} == lines


def test_the_point_where_the_ranks_drifted_apart_is_quoted():
    odd = with_frames(rank(0, GPUS, 3, ["broadcast"]), at(1), at(7), at(7), at(8))
    usual = [with_frames(rank(number, GPUS, 3, REDUCE), at(1), at(2), at(2), at(3)) for number in (1, 2)]
    assert any(
        "on different lines since collective #2" in x.claim and x.place.line == 7
        for x in diagnose(live(odd, *usual)).quotes
    )


def test_numbers_shifted_by_graph_capture_prove_nothing():
    usual = rank(1, GPUS, 3)
    shifted = replace(
        usual, rank=0, entries=tuple(x._replace(call=replace(x.call, operation="all_gather")) for x in usual.entries)
    )
    assert diagnose(live(shifted, usual, rank(2, GPUS, 3))) is None


SOURCE = """\ufefffor batch in loader:
    if bad(batch):
        continue
    try:
        step()
    except Error:
        recover()
    if rank == 0:
        log()
    else:
        wait()
    sync()
finish()
""".replace("\n", "\r\n")


@pytest.mark.parametrize(
    ("ours", "theirs", "lines", "claim"),
    [
        (9, 5, [8], "Only we took this branch"),
        (11, 9, [8], "Only we took this branch"),
        (12, 9, [8], "They took this branch, but we did not"),
        (7, 12, [6], "Only we entered this except block"),
        (13, 5, [1, 2, 3, 6], "We left this loop before they did"),
        (5, 13, [1, 2, 3, 6], "We stayed in this loop after they left it"),
        (5, 12, [2, 3], "We took this branch (a guess)"),
    ],
)
def test_the_separating_line_is_quoted(ours, theirs, lines, claim):
    quotes = separating_quotes(
        {"t.py": SOURCE}, (Frame("t.py", ours, "f"),), (Frame("t.py", theirs, "f"),), "we", "they"
    )
    assert ([x.place.line for x in quotes], quotes[0].claim) == (lines, claim)
    assert quotes[0].text == SOURCE.lstrip("\ufeff").splitlines()[lines[0] - 1].strip()


def test_digests_agree_across_skew_and_wrapping_but_show_one_changed_call():
    def node(number, count, keep, changed=None):
        whole = rank(number, THREE, count)
        entries = [
            x._replace(call=replace(x.call, dtype="int32")) if x.position == changed else x for x in whole.entries
        ]
        return digest(live(replace(whole, entries=tuple(entries[-keep:]))))

    assert disputed_blocks([*node(0, 100, 70), *node(1, 93, 50)]) == {}
    assert disputed_blocks([*node(0, 100, 70), *node(1, 93, 50, changed=70)]) == {THREE: [65]}


def test_sinks_match_brute_force():
    chance = random.Random(0)
    for _ in range(300):
        edges = {node: chance.sample(range(8), chance.randint(0, 2)) for node in range(8)}
        reach = {node: {node} for node in edges}
        for _ in edges:
            reach = {node: seen.union(*(edges[x] for x in seen)) for node, seen in reach.items()}
        expected = {frozenset(seen) for node, seen in reach.items() if all(node in reach[x] for x in seen)}
        assert set(map(frozenset, sink_components(edges, edges.get))) == expected


@pytest.mark.parametrize(
    ("late", "summary"),
    [
        ([1], "Ranks 0, 2 are waiting for rank 1 in all_reduce #51. Rank 1 has not called it."),
        ([1, 2], "Rank 0 is waiting for ranks 1-2 in all_reduce #51. Ranks 1-2 have not called it."),
    ],
)
def test_the_summary_of_a_stall_agrees_in_number(late, summary):
    world = replace(THREE, description="default_pg")
    assert diagnose(live(*(rank(n, world, 50, [] if n in late else REDUCE) for n in range(3)))).summary == summary


def test_a_mismatch_in_a_later_tensor_shows_in_the_summary():
    def reducing(number, second):
        whole = rank(number, GPUS, 0, REDUCE)
        call = replace(whole.entries[0].call, inputs=(Shape((8,)), Shape((second,))))
        return replace(whole, entries=(whole.entries[0]._replace(call=call),))

    summary = diagnose(live(reducing(0, 4), reducing(1, 5), reducing(2, 4))).summary
    assert "(13 elements in all), but ranks 0, 2" in summary
    assert summary.endswith("(12 elements in all).")


WORKER_LOOP = Frame("/site-packages/torch/utils/data/_utils/worker.py", 349, "_worker_loop")
QUEUE = Frame("/usr/lib/python3.12/multiprocessing/queues.py", 113, "get")


@pytest.mark.parametrize(
    ("name", "frames", "is_quoted"),
    [
        pytest.param("any name", (*at(40), WORKER_LOOP, *at(9)), True, id="a worker in the dataset's code"),
        pytest.param("DataLoader worker 7", (QUEUE, WORKER_LOOP, *at(9)), False, id="an idle worker"),
        pytest.param("DataLoader worker 7", at(40), False, id="a thread that only has a worker's name"),
    ],
)
def test_a_stuck_loader_worker_is_known_by_its_stack(name, frames, is_quoted):
    loading = (Frame("/site-packages/torch/utils/data/dataloader.py", 1, "__next__"), *at(9))
    verdict = diagnose(live(rank(0, TWO, 1, REDUCE), rank(1, TWO, 1, stack=loading, threads=(Thread(name, frames),))))
    assert (verdict.reason, [x.place.line for x in verdict.quotes]) == ("dataloader", [40] if is_quoted else [])


def test_an_elif_is_quoted_rather_than_the_if_that_nobody_took():
    sources = {"t.py": "if a:\n    x()\nelif b:\n    y()\nz()\n"}
    ours, theirs = (Frame("t.py", 4, "f"),), (Frame("t.py", 5, "f"),)
    assert separating_quotes(sources, ours, theirs, "we", "they")[0].text == "elif b:"


def test_a_fault_that_the_job_outlived_is_not_blamed():
    old = replace(XID_79, faults=(replace(XID_79.faults[0], age_s=540),))
    verdict = diagnose(live(rank(0, GPUS, 1, REDUCE), rank(1, GPUS, 1, REDUCE, hardware=old), rank(2, GPUS, 1, REDUCE)))
    assert (verdict.culprits, verdict.reason) == ((), "unknown")


def test_an_nccl_barrier_can_finish_against_an_all_reduce():
    odd = rank(0, GPUS, 0, ["barrier"])
    odd = replace(odd, entries=(odd.entries[0]._replace(done=True),))
    assert outcome(live(odd, rank(1, GPUS, 1), rank(2, GPUS, 1))) == ("mismatch", [0], True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        pytest.param({"loaders": (LoaderPass("val.py:3", 1, 4, exhausted=True),)}, {}, id="validation on one rank"),
        pytest.param(*[{"failure": replace(OWN_ERROR, uncaught=False)}] * 2, id="a handler that all are in"),
    ],
)
def test_what_is_beside_the_point_is_not_the_reason(ours, theirs):
    odd = with_frames(rank(0, THREE, 0, ["barrier"], **ours), at(8))
    usual = [with_frames(rank(n, THREE, 0, REDUCE, wait=Wait(WaitKind.WORK), **theirs), at(3)) for n in (1, 2)]
    assert diagnose(live(odd, *usual)).reason == "branch"


CALLBACKS = """\
if __name__ == "__main__":
    def on_step():
        if rank == 0:
            log()
        log()
    trainer.fit()
"""


@pytest.mark.parametrize(("line", "reason", "quoted"), [(4, "branch", 3), (5, "unknown", 5)])
def test_a_condition_in_a_frameworks_callback_is_quoted(line, reason, quoted):
    fit = (Frame("/site-packages/lightning/loop.py", 1, "run"), Frame("/srv/train.py", 6, "<module>"))
    odd = with_frames(rank(0, THREE, 0, ["barrier"]), (Frame("/srv/train.py", line, "on_step"), *fit))
    usual = [with_frames(rank(n, THREE, 0, REDUCE), fit) for n in (1, 2)]
    verdict = diagnose(live(odd, *usual, sources={"/srv/train.py": CALLBACKS}))
    assert (verdict.reason, verdict.quotes[0].place.line) == (reason, quoted)


AFTER_BACKWARD = """\
if training:
    model(batch).backward()
    if rank == 0:
        if step % 20 == 0:
            log()
    log()
"""


@pytest.mark.parametrize(("line", "reason", "quoted"), [(5, "branch", 3), (6, "unknown", 6)])
def test_a_condition_is_quoted_where_backward_issued_the_others_operation(line, reason, quoted):
    def at_line(number):
        return (Frame("/srv/train.py", number, "<module>"),)

    world = replace(THREE, backend="nccl")
    odd = with_frames(rank(0, world, 1, ["barrier"]), at_line(2), at_line(line))
    usual = [rank(n, world, 1, REDUCE) for n in (1, 2)]
    usual = [replace(x, entries=(x.entries[0]._replace(frames=at_line(2)), x.entries[1])) for x in usual]
    verdict = diagnose(live(odd, *usual, sources={"/srv/train.py": AFTER_BACKWARD}))
    assert (verdict.reason, verdict.quotes[0].place.line) == (reason, quoted)


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_a_rank_that_has_made_a_group_is_not_late_for_it_whatever_backend_the_waiting_rank_assumes(backend):
    world, assumed, made = group(3, backend=backend), group(3, name="1"), group(3, name="1", backend=backend)
    waiting = RankEvidence(0, groups=(GroupState(world),), groups_created=2, wait=Wait(WaitKind.NEW_GROUP, assumed))
    through = RankEvidence(1, groups=(GroupState(world), GroupState(made)), groups_created=2)
    late = RankEvidence(2, groups=(GroupState(world),), groups_created=1)
    assert diagnose(live(waiting, through, late)).culprit_ranks == (2,)
