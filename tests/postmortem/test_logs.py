"""Who is blamed for each kind of log, and that the logs which only look like it blame nobody."""

import tarfile
from pathlib import Path
from random import Random

import pytest

from stallwatch.postmortem.analysis import analyze_folder
from tests.scenarios.table import BY_NAME
from tests.support.log_lines import (
    dump_signal,
    head,
    nccl2_timeout,
    nccl_start,
    no_answer,
    old_timeout,
    prefixed,
    remote_error,
    stuck_watchdog,
    timeout,
    timeouts,
    torchrun,
    traceback,
    xid,
)
from tests.support.logs import analyze_text, interleaved

HERE = Path(__file__).parent
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
LAUNCH = "RuntimeError: CUDA error: unspecified launch failure"
CLOSED = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:407"
WAITED = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 20000ms for recv operation"
CALLED = (
    "RuntimeError: Detected mismatch between collectives on ranks. Rank {} is running collective: CollectiveFingerPrint"
    "(SequenceNumber=5, OpType={}), but Rank 9 is running collective: CollectiveFingerPrint(SequenceNumber=5)."
)
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON node-a CANCELLED AT 2026-03-11T03:01:39 DUE TO {} ***\n"
KILLED = "[Wed Mar 11 03:01:39 2026] Out of memory: Killed process {} (python) total-vm:9kB, anon-rss:8kB\n"
NODES = "".join(nccl_start(f"node-{name}", f"192.0.2.{rank}", rank, 3) for rank, name in enumerate("abc"))
LATE = timeouts([0, 1, 3]) + torchrun(1, -6)
CRASH = traceback(2, OOM) + torchrun(2, 1, at=100)
BANNER = "W0311 03:00:00.1 7000 torch/distributed/run.py:792] Setting OMP_NUM_THREADS environment variable for each\n"
OLD_EXIT = (
    "ERROR:torch.distributed.elastic.multiprocessing.api:failed (exitcode: -6) local_rank: 1 (pid: 9) of binary\n"
)
NOBODY = ((), "unknown")


def blame(analysis):
    return analysis.record.culprit_ranks, analysis.blame["confidence"]


def likely(*ranks):
    return ranks, "likely"


def proven(*ranks):
    return ranks, "proven"


CASES = {
    # Silence
    "one silent rank": (LATE, likely(2)),
    "the last rank is silent": (timeouts([0, 1, 2]) + torchrun(1, -6), likely(3)),
    "nccl2": (nccl2_timeout(0) + nccl2_timeout(1) + nccl2_timeout(3) + torchrun(1, -6), likely(2)),
    "gloo": (traceback(0, WAITED) + traceback(1, CLOSED) + traceback(3, WAITED) + torchrun(1, 1), likely(2)),
    "torch 2.0": (old_timeout(0) + old_timeout(1) + old_timeout(3), likely(2)),
    "torch 2.0 with two groups": (old_timeout(0) + old_timeout(2) + old_timeout(0) + old_timeout(2), NOBODY),
    "a silent node": (timeouts(range(4)) + "world size: 8\n" + torchrun(1, -6), NOBODY),
    "one against one": (nccl2_timeout(0) + torchrun(0, -6, range(2)), NOBODY),
    "one rank's lines": (timeout(1), NOBODY),
    "only local rank 0 is shown": (prefixed("[default0]:", timeout(0)) + torchrun(1, -6), NOBODY),
    "the silent rank aborted": (timeouts([0, 1, 3]) + torchrun(2, -6), NOBODY),
    "folded by Ray": (timeouts([0, 1, 3]).replace("out.\n", "out. [repeated 2x across cluster]\n", 1), NOBODY),
    "a pod is missing": ("".join(prefixed(f"[pod/job-{x}/main] ", timeout(x)) for x in (0, 1, 3)), NOBODY),
    "a file is missing": ([timeout(0), timeout(1), timeout(3)], NOBODY),
    "a file shows no error": ([timeout(0), timeout(1), "step 50\n", timeout(3)], likely(2)),
    "a whole subgroup": ("".join(timeout(x + 1, group="3(tp)", group_rank=x) for x in range(3)), NOBODY),
    "a chain of groups": (timeouts([0, 1]) + timeout(3, group="2(tp)", group_rank=1) + torchrun(0, -6), likely(2)),
    # Counts
    "behind": (timeouts([0, 1]) + dump_signal(2) + dump_signal(3, 51) + "world size 16\n", likely(2)),
    "most are behind": (timeout(0) + dump_signal(1) + dump_signal(2) + dump_signal(3), NOBODY),
    "ahead": (timeouts([1, 2, 3], op="BROADCAST") + dump_signal(0, 51, 51), NOBODY),
    "no work yet": (timeouts([0, 1], number=1) + dump_signal(2, -1, 2**64 - 1), likely(2)),
    "left behind": (timeout(2, number=50) + timeouts([0, 1, 3]), likely(2)),
    "all in one call": (timeouts(range(4)) + torchrun(1, -6), NOBODY),
    "one watchdog stopped": (stuck_watchdog(2) + timeouts([0, 1, 3]), likely(2)),
    "the only log has a stopped watchdog": (stuck_watchdog(2), NOBODY),
    "named by torch": (
        timeout(0) + "world size 8\n\t     [5] finished collective #50, but didn't join collective #51\n",
        likely(5),
    ),
    "monitored_barrier": (
        traceback(0, "RuntimeError: [Rank 0]: Rank 2 failed to pass monitoredBarrier in 9 ms") + torchrun(0, 1),
        likely(2),
    ),
    # Mismatches
    "another operation": (timeouts([0, 1, 3]) + timeout(2, op="BROADCAST"), proven(2)),
    "another size": (timeouts([0, 1, 3]) + timeout(2, size=9), proven(2)),
    "sizes that may differ": (timeouts([0, 1, 3], op="ALLTOALL_BASE") + timeout(2, op="ALLTOALL_BASE", size=9), NOBODY),
    "a tie": (timeout(0) + timeout(1, op="BROADCAST"), NOBODY),
    "too few votes": (timeouts([0, 1]) + timeout(7, op="BROADCAST"), NOBODY),
    "the same number in another group": (
        timeouts([0, 1, 3]) + timeout(2, op="BROADCAST", group="4", group_rank=0),
        NOBODY,
    ),
    "debug mode": (
        "".join(traceback(x, CALLED.format(x, "BARRIER" if x == 1 else "REDUCE")) for x in range(3)),
        proven(1),
    ),
    "gloo aborts the receiver": (
        "  what():  [enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 8 vs 4\n"
        + traceback(0, CLOSED)
        + torchrun(1, -6),
        NOBODY,
    ),
    # Exceptions and exits
    "out of GPU memory": (CRASH, proven(2)),
    "a victim exits first": (traceback(0, CLOSED) + traceback(2, "Bad: x") + torchrun(0, 1), proven(2)),
    "a crash, and timeouts on another node": (
        [timeouts(range(4)) + torchrun(1, -6), traceback(5, OOM) + torchrun(5, 1, range(4, 8), 100, "node-b")],
        proven(5),
    ),
    "the same, in one file": (
        traceback(5, OOM) + torchrun(5, 1, range(4, 8), 100, "node-b") + timeouts(range(4)) + torchrun(1, -6),
        proven(5),
    ),
    "no prefix": (traceback(None, OOM) + torchrun(2, 1), proven(2)),
    "no prefix and a victim": (traceback(None, OOM) + traceback(None, CLOSED) + torchrun(0, 1), NOBODY),
    "a logged exception": (traceback(None, "OSError: retrying") + "step\n" * 9 + LATE, likely(2)),
    "a warning with a traceback": (
        prefixed("[rank0]:W0311 03:00:01.1 7 a.py:1] ", traceback(None, "KeyError: 1")) + LATE,
        likely(2),
    ),
    "an exception after a timeout": (timeouts(range(4)) + traceback(1, "ValueError: loss is NaN"), NOBODY),
    "every rank raises": ("".join(traceback(x, "KeyError: 'a'") for x in range(4)) + torchrun(0, 1), NOBODY),
    "a barrier in finally": (traceback(1, "KeyError: 'a'") + traceback(1, WAITED) + traceback(0, WAITED), likely(1)),
    "a loader that was told to end": (
        LATE
        + traceback(2, "_queue.Empty")
        + traceback(2, "RuntimeError: DataLoader worker (pid 9) is killed by signal: Terminated."),
        likely(2),
    ),
    "CUDA error on the watchdog": (
        f"{head(3, 99)} [PG 0 Rank 3] watchdog thread terminated with exception: CUDA error: misaligned address\n"
        + remote_error(0)
        + torchrun(0, -6),
        proven(3),
    ),
    "ECC and NVLink": (traceback(0, LAUNCH) + traceback(1, ECC) + traceback(2, LAUNCH) + torchrun(0, 1), proven(1)),
    "segmentation fault": (torchrun(3, -11), proven(3)),
    "only the launcher's lines": (torchrun(3, -6), NOBODY),
    "killed after the timeouts": (timeouts(range(3)) + timeout(3) + torchrun(3, -9), NOBODY),
    "mp.spawn": (
        traceback(0, CLOSED)
        + traceback(
            None, "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL"
        ),
        proven(1),
    ),
    "srun starts the ranks": (
        prefixed("0: ", remote_error(0))
        + "srun: error: node-b: task 5: Segmentation fault (core dumped)\nsrun: error: node-a: task 1: Killed\n",
        proven(5),
    ),
    "time limit": (CANCELLED.format("TIME LIMIT") + remote_error(0) + torchrun(2, -9, at=130), NOBODY),
    "network error on all but one": (remote_error(0) + remote_error(1) + remote_error(3) + torchrun(0, -6), NOBODY),
    # Nodes
    "node failure": (
        NODES + "srun: error: Node failure on node-b\n" + CANCELLED.format("NODE FAILURE, SEE LOG"),
        proven(1),
    ),
    "node failure without the node": (NODES + CANCELLED.format("NODE FAILURE, SEE LOG"), NOBODY),
    "InfiniBand": (
        NODES + no_answer("node-a", "192.0.2.1") + no_answer("node-c", "192.0.2.1") + remote_error(0),
        likely(1),
    ),
    "one broken link": (NODES + no_answer("node-a", "192.0.2.1") + remote_error(0), NOBODY),
    "one node's complaints": (NODES + no_answer("node-a", "192.0.2.1") + no_answer("node-a", "192.0.2.2"), NOBODY),
    "flushed requests": (
        NODES + no_answer("node-a", "192.0.2.1", "5") + no_answer("node-c", "192.0.2.1", "5") + remote_error(0),
        NOBODY,
    ),
    "Xid": ([NODES + timeouts(range(3)), xid(79, bus="1c")], likely(1)),
    "Xid and CUDA error": ([NODES + traceback(1, LAUNCH) + traceback(0, LAUNCH) + remote_error(2), xid(48)], proven(1)),
    "an old Xid": ([NODES + timeouts(range(3), at=7000), xid(79, bus="1c")], NOBODY),
    "a harmless Xid": ([NODES + timeouts(range(3)), xid(63, bus="1c")], NOBODY),
    "the kernel killed another process": ([timeouts(range(4)) + torchrun(1, -6), KILLED.format(9)], NOBODY),
    "a node's log just ends": (
        NODES
        + "node-a:100:9 [0] NCCL WARN socketProgress: Connection closed by remote peer node-b.lan<4>\n"
        + remote_error(0),
        likely(1),
    ),
    "a peer closed, and its log is missing": (
        "node-a:100:9 [0] NCCL WARN socketProgress: Connection closed by remote peer node-b.lan<4>\n" + remote_error(0),
        NOBODY,
    ),
    # The order of events
    "the late rank comes and finds nobody": (timeouts([0, 1, 3]) + dump_signal(2) + remote_error(2, at=900), likely(2)),
    "a timeout in a subgroup just after the signal": (
        timeouts([0, 1, 3]) + dump_signal(2) + timeout(2, at=705, group="4", group_rank=0),
        NOBODY,
    ),
    "Slurm cancels the step after a crash": (torchrun(3, -11, at=99) + CANCELLED.format("SIGNAL"), proven(3)),
    "an exception at the time limit": (CANCELLED.format("TIME LIMIT") + traceback(1, "RuntimeError: stop"), NOBODY),
    "an exception on SIGTERM": (traceback(0, "RuntimeError: stop") + CRASH, proven(2)),
    "a kill, and timeouts without times": ([old_timeout(0) + old_timeout(1), torchrun(3, -9, range(2, 4))], likely(3)),
    # Attempts
    "two nodes' logs, one after the other": (
        BANNER
        + torchrun(5, -9, range(4, 8), 100, "node-b").replace("7004", "7000")
        + BANNER
        + remote_error(0)
        + torchrun(0, -6, at=105),
        proven(5),
    ),
    "two hangs on torch 2.0": (
        "".join(map(old_timeout, (0, 1, 3))) + OLD_EXIT + "".join(map(old_timeout, (1, 2, 3))) + OLD_EXIT,
        likely(0),
    ),
    "torchrun restarts the ranks": (
        CRASH.partition("\nTraceback")[0] + "\n" + traceback(1, OOM) + torchrun(1, 1, at=130, pids=200),
        proven(1),
    ),
    "a crash, then a hang": (CRASH + timeouts([1, 2, 3], at=800) + torchrun(1, -6, at=860, pids=200), likely(0)),
    "a hang, then a crash": (LATE + traceback(3, OOM) + torchrun(3, 1, at=790, pids=200), proven(3)),
    "two hangs": (LATE + timeouts([1, 2, 3], at=1400) + torchrun(1, -6, at=1460, pids=200), likely(0)),
    "two hangs without a launcher": (timeouts([0, 1, 3]) + timeouts([1, 2, 3], at=9000, op="BROADCAST"), likely(0)),
    "an earlier attempt's file": (
        [CRASH, timeouts([1, 2, 3], at=9000) + torchrun(1, -6, at=9060, pids=200)],
        likely(0),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_blame(name):
    texts, expected = CASES[name]
    analysis = analyze_text(*([texts] if isinstance(texts, str) else texts))
    assert blame(analysis) == expected, analysis.record.summary


# Model-written and model-labelled, except the log of torch 2.16, which is from the rig.
SAMPLES = {
    "heartbeat_monitor_all_ranks": (NOBODY, "08:01:50"),
    "infiniband_retry_exceeded": (likely(1), "node cn-b"),
    "kubectl_remote_error_after_sigkill": (proven(3), "OOMKilled"),
    "ray_subgroup_deduplicated": (NOBODY, "RAY_DEDUP_LOGS=0"),
    "slurm_dump_signal_one_rank_behind": (likely(5), "gpu-b"),
    "torch216_all_time_out": (NOBODY, "comm_lib_trace_rank_"),
    "torch21_one_rank_silent": (likely(0), "writing checkpoint"),
}


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def wrapped(width):
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


COPIES = {
    "as it is": str,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR CR LF": lambda text: text.replace("\n", "\r\r\n"),
    "no last newline": str.rstrip,
    "with a prompt": lambda text: f"me@login:~$ cat job.log\n{text}me@login:~$ ",
    "coloured": each_line(lambda line: f"\x1b[1;31m{line[:30]}\x1b[0m{line[30:]}\x1b[K"),
    "escapes made visible": lambda text: text.replace("\x1b", "^["),
    "padded": each_line(lambda line: line.ljust(200)),
    "indented": each_line(lambda line: f"    {line}"),
    "no-break spaces": lambda text: text.replace("  ", " \xa0"),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "stamped by a CI": each_line(lambda line: f"2026-03-11T03:00:00.1234567Z {line}"),
    "Latin-1": lambda text: b"caf\xe9\n" + text.encode(),
    "a hole of zeros": lambda text: "\0" * 5000 + text,
    **{f"wrapped at {width}": wrapped(width) for width in (80, 120, 211)},
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("name", SAMPLES)
def test_sample_logs_as_people_save_them(name, copy):
    analysis = analyze_text(COPIES[copy]((HERE / f"logs/{name}.log").read_text()))
    expected, words = SAMPLES[name]
    assert blame(analysis) == expected, analysis.record.summary
    assert words in str(analysis.record.to_json())


@pytest.mark.parametrize(
    "prefix",
    [
        "3: ",
        "node-a: ",
        "[pod/job-0/main] 2026-03-11T03:00:00.1Z ",
        "[default1]:",
        "[1,0]<stderr>:",
        "web_1  | ",
        "(Worker pid=7) ",
    ],
)
def test_prefixes(prefix):
    assert blame(analyze_text(prefixed(prefix, LATE))) == likely(2)
    (culprit,) = analyze_text(prefixed(prefix, CRASH)).record.culprits
    assert (culprit.rank, culprit.file, culprit.line) == (2, "/srv/train.py", 12)


@pytest.mark.parametrize(
    "bar", ["\r 10%|█    | 1/10 [00:01<00:09]" * 3, "\r 10%|#| 1/10" * 200_000, "." * 3_000_000], ids=len
)
def test_lines_glued_to_each_other_and_to_a_progress_bar(bar):
    analysis = analyze_text("start\n" + bar + timeouts([0, 1, 3]).replace("\n", "") + "\n" + torchrun(1, -6))
    assert (blame(analysis), analysis.record.quotes[-3].line) == (likely(2), 2)


def test_the_deciding_lines_are_quoted_by_file_and_number():
    texts = {"a.log": "step\n" * 300_000 + remote_error(0) + torchrun(0, -6, range(2)), "b.log": traceback(2, OOM)}
    record = analyze_text(*texts.values(), names=texts).record
    assert [(x.file, x.line) for x in record.quotes[:2]] == [("b.log", 4), ("a.log", 300_001)]
    assert all(texts[x.file].split("\n")[x.line - 1].strip() == x.text for x in record.quotes)
    assert 'rank 0 as the "Root Cause"' in record.notes[-1]
    assert record.notes[-1].endswith("It is a victim.")


@pytest.mark.parametrize(
    ("texts", "reason", "nodes", "words"),
    [
        ([traceback(1, ECC)], "gpu_fault", [], "The code is not at fault"),
        ([torchrun(2, -9, at=100), KILLED.format(102)], "signal", [], "killed it for lack of memory"),
        (["srun: error: node-b: task 1: Out Of Memory\n" + remote_error(0)], "signal", ["node-b"], "lack of memory"),
        (["srun: error: Node failure on gpu[07-08]\n"], "unknown", ["gpu07", "gpu08"], "gpu07, gpu08 failed"),
        ([xid(79)], "gpu_fault", ["node-b"], "fell off the bus (Xid 79)"),
        ([CANCELLED.format("PREEMPTION")], "unknown", [], "cancelled the job (preemption)"),
        (
            [CRASH + LATE.replace("process 10", "process 20")],
            "unknown",
            [],
            "1 earlier one, with errors from job0.log:4",
        ),
    ],
)
def test_reasons_and_nodes(texts, reason, nodes, words):
    analysis = analyze_text(*texts)
    assert (analysis.record.reason, analysis.blame["culprit_nodes"]) == (reason, nodes)
    assert words in str(analysis.record.to_json())


def test_torchruns_folders_of_attempts_are_not_mixed():
    names = ["attempt_0/1/stderr.log", "attempt_1/1/stderr.log", "attempt_1/2/stderr.log"]
    analysis = analyze_text(traceback(1, OOM), traceback(1, CLOSED), traceback(2, OOM), names=names)
    assert (blame(analysis), "attempt_0/1/stderr.log:4" in analysis.record.notes[-1]) == (proven(2), True)


def test_the_traceback_in_torchruns_summary_gives_the_line_in_the_loader():
    text = traceback(None, "KeyError: Caught in worker") + "Original " + traceback(None, "KeyError: 'label'", line=7)
    (culprit,) = analyze_text(torchrun(2, 1) + "  traceback :" + prefixed("  ", text)[1:]).record.culprits
    assert (culprit.rank, culprit.line) == (2, 7)


def test_a_healthy_log_has_no_cause():
    text = NODES + traceback(None, "OSError: retrying") + "WARNING: CUDA out of memory, skipping\n" + "step\n" * 9
    assert analyze_text(text).record.cause is None


def rig_logs():
    """The logs that benchmarks/failed_jobs.py kept, with their paths shortened."""
    with tarfile.open(HERE / "logs/scenarios.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read().decode() for member in archive}


@pytest.mark.parametrize("backend", ["nccl", "nccl2", "gloo"])
def test_no_innocent_rank_is_named_in_real_logs_however_they_interleave(backend):
    named = 0
    for name, text in rig_logs().items():
        if name.startswith(f"{backend}/"):
            culprits = BY_NAME[Path(name).stem].on(backend).culprits
            found = analyze_text(text).record.culprit_ranks
            assert found in ((), culprits), name
            assert analyze_text(interleaved(text, Random(name))).record.culprit_ranks == found, name
            named += bool(found)
    assert named >= {"nccl": 21, "nccl2": 11, "gloo": 6}[backend]


def test_damaged_logs_are_read_without_an_error():
    random = Random(17)
    lines = [x for texts, _ in CASES.values() for x in "".join(texts).splitlines(keepends=True)]
    for _ in range(200):
        text = bytearray("".join(random.sample(lines, 25)).encode())
        for _ in range(random.choice((0, 30))):
            at = random.randrange(len(text))
            text[at : at + random.randrange(4)] = random.choice((b"9", b"99999", b"-", b"\n", b"\xff", b""))
        record = analyze_text(bytes(text)).record
        assert not (record.undecided and record.culprits)


@pytest.mark.parametrize(
    ("text", "action", "nodes"),
    [
        (xid(79), "replace_node", ("node-b",)),
        (xid(94), "retry", ()),
        ("srun: error: Node failure on gpu07\n", "replace_node", ("gpu07",)),
        ("srun: error: node-b: task 1: Out Of Memory\n" + remote_error(0), "retry", ()),
    ],
    ids=["dead GPU", "contained error", "lost node", "out of memory"],
)
def test_a_verdict_from_a_log_has_an_action(text, action, nodes):
    record = analyze_text(text).record
    assert (record.action, record.faulty_nodes) == (action, nodes)


@pytest.mark.parametrize("was_watched", [True, False])
def test_a_log_that_cannot_tell_points_to_stallwatchs_own_verdict_in_it(tmp_path, was_watched):
    saved = "stallwatch: Evidence: /srv/my runs/incidents/7d61/ (start with report.html)\n" * was_watched
    (log := tmp_path / "job.log").write_text(
        f"step 20\n{saved}W1231 13:09:22.439000 24450 api.py:753] Received 2 death signal, shutting down workers\n"
    )
    advice = analyze_folder(log).incident.verdict.advice
    assert ("line 2 of" in advice and "/srv/my runs/incidents/7d61." in advice) == was_watched
    assert ("To catch it next time" in advice) != was_watched
