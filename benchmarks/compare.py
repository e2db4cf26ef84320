"""stallwatch beside torch alone, torchfrtrace and nvidia-resiliency-ext: the same job, faults and threshold.

Each run is kept in FOLDER/BACKEND/TOOL/FAULT with all that it printed, and is not run again without --again. The table
is worked out from what is kept. The faults, their culprit and their lines are model-labelled.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.scenarios.backends import GLOO, ON_RIG, ROOT, Backend
from tests.scenarios.harness import JOBS, PATIENCE_S, Started, line_of, start_run

JOB = Path(__file__).parent / "jobs/compared.py"
RESILIENCY_EXT = ROOT / ".venv-resiliency"
BACKENDS = {backend.name: backend for backend in (*ON_RIG, GLOO)}
CULPRIT, FAULT_STEP = 1, 30
THRESHOLD_S = 10
GIVE_UP_S = 90  # after the fault. Legacy NCCL waits a minute for its dumps before it ends a rank.


class Fault(NamedTuple):
    """A fault of rank CULPRIT. `name` is a function of the job, unless a switch of the rig brings the fault."""

    name: str
    title: str
    has_line: bool = True
    ranks: int = 3
    switch: str = ""


FAULTS = (
    Fault("extra_collective", "An extra `all_gather`"),
    Fault("two_ranks", "An extra barrier, in a job of two ranks", ranks=2),
    Fault("wrong_size", "A larger tensor"),
    Fault("wrong_root", "Another root in `broadcast`"),
    Fault("wrong_reduction", "`MAX` for `SUM`, which does not hang"),
    Fault("swallowed_error", "A caught error skips a collective", has_line=False),
    Fault("group_order", "Two groups in the other order"),
    Fault("skipped_send", "A pipeline stage skips its send", has_line=False),
    Fault("blocked_read", "A read from a socket blocks"),
    Fault("stuck_loader", "A loader's worker is stuck"),
    Fault("stuck_thread", "A background thread is stuck"),
    Fault("held_gil", "A regex holds the GIL"),
    Fault("busy_loop", "A busy endless loop"),
    Fault("stopped", "SIGSTOP"),
    Fault("late_for_init", "Stuck before `init_process_group`"),
    Fault("crash", "An uncaught exception"),
    Fault("killed", "SIGKILL"),
    Fault("leaves", "`sys.exit(0)` in mid-run"),
    Fault("frozen_gpu", "The GPU freezes", has_line=False, switch="RIG_FREEZE"),
    Fault("hung_driver", "The driver hangs", has_line=False, switch="RIG_DRIVER_HANG"),
    Fault("ecc_error", "An ECC error", has_line=False, switch="RIG_CUDA_ERROR"),
    Fault("network_hang", "Its collective never finishes", has_line=False, switch="RIG_NETWORK_HANG"),
    Fault("network_error", "NCCL reports a network error", has_line=False, switch="RIG_REMOTE_ERROR"),
)

# What PyTorch's manual advises for finding a hang. DETAIL has a run of its own: it checks each collective over gloo
# first, which slows a job, and raises before the Flight Recorder sees the call.
_TORCH_SETTINGS = {
    "TORCH_FR_BUFFER_SIZE": 2000,
    "TORCH_NCCL_DUMP_ON_TIMEOUT": 1,
    "TORCH_NCCL_DESYNC_DEBUG": 1,
    "TORCH_NCCL_ENABLE_TIMING": 1,
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": 2 * THRESHOLD_S,
}
_RESILIENCY_OPTIONS = {
    "--ft-initial-rank-heartbeat-timeout": THRESHOLD_S,
    "--ft-rank-heartbeat-timeout": THRESHOLD_S,
    "--ft-workload-check-interval": 0.5,
    "--ft-enable-nic-monitor": "false",
    "--monitor-interval": 0.1,
    "--max-restarts": 0,
}
TOOLS = ("torch", "torch-detail", "torchfrtrace", "resiliency-ext", "stallwatch")  # in the order they run

_ALARM = re.compile(
    r"Traceback \(most|Watchdog caught|Operation timed out|watchdog got stuck|Did not get \w+ heartbeat|"
    r"failed \(exitcode|closing signal|^\[rank\d+\]:\[[EF]"
)
_OUR_ALARM = re.compile(r"^stallwatch: (job \S+ (cannot continue|is not moving)|warning \(busy\))", re.M)
# Messages that point at ranks. The first kind that is in the log counts.
_BLAME = (
    re.compile(r"^\[rank(\d+)\].*(?:raised the following async exception|nccl hit async error)", re.M),
    re.compile(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier"),
    re.compile(r"caused the desync are:\s*(?:- )?\[([\d, ]+)\]"),
    re.compile(r"RankMonServer\S+:(\d+)\] Did not get \w+ heartbeat"),
)
_FIRST_TO_EXIT = (re.compile(r"Root Cause.*?rank +: (\d+)", re.S), re.compile(r"failed \(exit.* local_rank: (\d+)"))
_TORCHFRTRACE_BLAME = (
    re.compile(r"(?:Culprit rank |missing ranks: \{)([\d, ]+)"),
    re.compile(r"Rank (\d+) has an empty op list"),
    re.compile(r"missed FR dumps from ranks \(\{([\d, ]+)"),  # it says that it cannot decide, but a reader can
)


class Answer(NamedTuple):
    """What a tool said. `seconds` count from the fault, and are None if it said nothing."""

    seconds: float | None
    ranks: frozenset[int] = frozenset()
    has_line: bool = False
    remark: str = ""


def job_of(backend: Backend, fault: Fault, folder: Path, *arguments: object, **variables: object) -> tuple[list, dict]:
    """The command and the environment."""
    if fault.switch:
        variables[fault.switch] = f"{CULPRIT}:{FAULT_STEP + 1}"
    paths = [JOBS, variables.pop("PYTHONPATH", ""), os.environ.get("PYTHONPATH", "")]
    environment = backend.environment(
        CULPRIT=CULPRIT,
        FAULT_STEP=FAULT_STEP,
        PYTHONPATH=os.pathsep.join(str(path) for path in paths if path),
        TORCH_FR_DUMP_TEMP_FILE=folder / "dumps/trace_",
        **variables,
    )
    return backend.command(JOB, fault.name, folder, *arguments, ranks=fault.ranks), environment


def since_fault(folder: Path, moment: float | None = None) -> float:
    return (moment or time.time()) - float((folder / "fault").read_text())


def follow(job: Started, folder: Path, is_over=lambda: False) -> list[tuple[float, str]]:
    """The lines that the job prints, each with its seconds since the fault, until it ends or is given up."""
    started, lines, family = time.time(), [], set()
    try:
        while True:
            has_fault = (folder / "fault").exists()
            is_late = since_fault(folder) > GIVE_UP_S if has_fault else time.time() - started > PATIENCE_S
            is_last_look = is_late or job.process.poll() is not None or is_over()
            lines += [(time.time(), line) for line in job.stderr.split("\n")[len(lines) : -1]]
            if is_last_look:
                return [(round(since_fault(folder, moment), 2), line) for moment, line in lines]
            if has_fault and not family:
                with contextlib.suppress(psutil.Error):
                    family.update(job.process.children(recursive=True))
            time.sleep(0.1)
    finally:
        job.kill()
        for orphan in family:
            with contextlib.suppress(psutil.Error):
                orphan.kill()


def run_launcher(command: list, environment: dict, folder: Path) -> dict:
    with Started(["sh", "-c", 'exec "$@" >&2', "-", *command], folder, "job", environment) as job:
        lines = follow(job, folder)
    if any(seconds < 0 and _ALARM.search(line) for seconds, line in lines):
        raise RuntimeError("the job failed before its fault")
    return {"lines": lines}


def run_torch(backend: Backend, fault: Fault, folder: Path, **more: str) -> dict:
    return run_launcher(*job_of(backend, fault, folder, THRESHOLD_S, **_TORCH_SETTINGS, **more), folder)


def run_torchfrtrace(backend: Backend, fault: Fault, folder: Path) -> dict:
    """Reads the dumps of the tool `torch`. Its time is when the last was written, plus its own."""
    source = folder.parents[1] / "torch" / fault.name
    if not (source / "result.json").exists():
        raise RuntimeError("it needs a run of the tool torch")
    dumps = list(source.glob("dumps/*"))
    if not dumps:
        return {"lines": [], "remark": "no dumps"}
    started = time.time()
    command = [backend.python, "-m", "torch.distributed.flight_recorder.fr_trace", "--allow-incomplete-ranks"]
    output = subprocess.run([*command, "--prefix", "trace_", source / "dumps"], capture_output=True, text=True)
    seconds = since_fault(source, max(dump.stat().st_mtime for dump in dumps)) + time.time() - started
    lines = [(seconds, line) for line in (output.stdout + output.stderr).splitlines()]
    return {"lines": lines, "seconds": seconds, "remark": "fails" if output.returncode else ""}


def run_resiliency_ext(backend: Backend, fault: Fault, folder: Path) -> dict:
    if not RESILIENCY_EXT.exists():
        raise RuntimeError("it needs `scripts/make-environment resiliency`")
    command, environment = job_of(backend, fault, folder, PYTHONPATH=RESILIENCY_EXT)
    at = command.index("torch.distributed.run")
    options = [f"{option}={value}" for option, value in _RESILIENCY_OPTIONS.items()]
    command[at : at + 1] = "nvidia_resiliency_ext.fault_tolerance.launcher", "--ignore-missing-fault-tol-cfg", *options
    return run_launcher(command, environment, folder)


def run_stallwatch(backend: Backend, fault: Fault, folder: Path) -> dict:
    """Its first incident counts, or else its warning that a rank is busy."""
    command, environment = job_of(backend, fault, folder)
    first: dict = {}

    def has_answered() -> bool:
        if not first and (incidents := watcher.incidents()):
            first.update(ranks=[each["rank"] for each in incidents[0]["culprits"]])
        elif not first and (warnings := watcher.warnings("busy")):
            first.update(ranks=[each["rank"] for each in warnings], remark="warning")
        return bool(first and _OUR_ALARM.search(watcher.stderr))

    with start_run(folder, command, "--stall-after", THRESHOLD_S, env=environment) as watcher:
        lines = follow(watcher, folder, has_answered)
    has_answered()
    return {"lines": lines, "ranks": [], **first}


RUN = {
    "torch": run_torch,
    "torch-detail": lambda *job: run_torch(*job, TORCH_DISTRIBUTED_DEBUG="DETAIL"),
    "torchfrtrace": run_torchfrtrace,
    "resiliency-ext": run_resiliency_ext,
    "stallwatch": run_stallwatch,
}


def run(folder: Path, backend: Backend, tool: str, fault: Fault) -> bool:
    """Whether it gave a result. A run that never came to its fault gives none, and is tried again the next time."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "dumps").mkdir(parents=True)
    try:
        result = RUN[tool](backend, fault, folder)
    except (RuntimeError, FileNotFoundError) as error:
        print(f"{folder}: no result: {error}", file=sys.stderr)
        return False
    result.update(line=fault.has_line and line_of(JOB, f"# {fault.name}"), load=os.getloadavg()[0])
    (folder / "result.json").write_text(json.dumps(result, indent=0))
    print(f"{backend} {tool} {fault.name}: {cell(answer_in(folder, tool))}", file=sys.stderr)
    return True


def blamed_in(text: str, patterns: tuple[re.Pattern, ...]) -> frozenset[int]:
    named = next((" ".join(found) for pattern in patterns if (found := pattern.findall(text))), "")
    return frozenset(map(int, re.findall(r"\d+", named)))


def answer_in(folder: Path, tool: str) -> Answer | None:
    """None if the tool has not been run. The line counts wherever it was printed, even among many tracebacks."""
    if not (folder / "result.json").exists():
        return None
    result = json.loads((folder / "result.json").read_text())
    text = "\n".join(line for _, line in result["lines"])
    alarm = _OUR_ALARM if tool == "stallwatch" else _ALARM
    alarm_s = next((seconds for seconds, line in result["lines"] if alarm.search(line)), None)
    remark = result.get("remark", "")
    if tool == "stallwatch":
        ranks = frozenset(result["ranks"])
    elif tool == "torchfrtrace":  # its later findings follow from the first
        ranks = blamed_in("".join(text.split("internal record id")[:2]), _TORCHFRTRACE_BLAME)
    elif disagreed_with := re.findall(r"^\[rank.*but Rank (\d+) is running collective", text, re.M):
        ranks = frozenset(map(int, statistics.multimode(disagreed_with)))  # DETAIL leaves the count to its reader
    elif not (ranks := blamed_in(text, _BLAME)):
        ranks = blamed_in(text, _FIRST_TO_EXIT)
        remark = "first to exit" if ranks else ""
    has_line = result["line"] and re.search(rf'{JOB.name}(", line |:){result["line"]}\b', text)
    return Answer(result.get("seconds", alarm_s), ranks, bool(has_line), remark)


def has_waited(answer: Answer) -> bool:
    """Whether the threshold is part of its time. A tool may count from the step before the fault."""
    return answer.seconds is not None and answer.seconds > THRESHOLD_S - 1


def cell(answer: Answer | None) -> str:
    if answer is None:
        return "not run"
    if answer.seconds is None:
        return answer.remark or "silent"
    seconds = f"T{answer.seconds - THRESHOLD_S:+.1f}" if has_waited(answer) else f"{answer.seconds:.1f}"
    ranks = "rank" + "s" * (len(answer.ranks) > 1) + " " + ", ".join(map(str, sorted(answer.ranks)))
    ranks = f"**{ranks}**" if answer.ranks == {CULPRIT} else ranks if answer.ranks else "no rank"
    return ", ".join(filter(None, (f"{seconds} s", ranks, "line" * answer.has_line, answer.remark)))


def median_beyond_threshold(answers: list[Answer]) -> str:
    beyond = [each.seconds - THRESHOLD_S * has_waited(each) for each in answers if each.seconds is not None]
    return f"{statistics.median(beyond):.1f} s" if beyond else ""


def counting(condition):
    return lambda answers: f"{sum(map(condition, answers))} of {len(answers)}"


TOTALS = {
    "Names the culprit alone": counting(lambda each: each.ranks == {CULPRIT}),
    "The same, and prints its line": counting(lambda each: each.ranks == {CULPRIT} and each.has_line),
    "Names it among others": counting(lambda each: each.ranks > {CULPRIT}),
    "Names only innocent ranks": counting(lambda each: bool(each.ranks) and CULPRIT not in each.ranks),
    "Names no rank": counting(lambda each: not each.ranks),
    "Speaks before T": counting(lambda each: each.seconds is not None and not has_waited(each)),
    "Median time, less T where it waited": median_beyond_threshold,
}


def faults_on(backend: Backend) -> list[Fault]:
    return [fault for fault in FAULTS if backend.on_rig or not fault.switch]


def table(root: Path, backend: Backend) -> str:
    """Markdown, with a column for each tool that has a result."""
    faults = faults_on(backend)
    columns = {tool: [answer_in(root / backend.name / tool / x.name, tool) for x in faults] for tool in TOOLS}
    columns = {tool: answers for tool, answers in columns.items() if any(answers)}
    rows = [[f"Fault of rank {CULPRIT}, on {backend}", *columns], ["---"] * (len(columns) + 1)]
    rows += [[x.title, *(cell(answers[row]) for answers in columns.values())] for row, x in enumerate(faults)]
    rows += [[f"*{title}*", *(total([*filter(None, x)]) for x in columns.values())] for title, total in TOTALS.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) if columns else f"{backend}: no results\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT / "build/compare", help="where results are kept")
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=TOOLS, help="with none, it only prints the table")
    parser.add_argument("--faults", nargs="+", choices=[fault.name for fault in FAULTS], metavar="FAULT")
    parser.add_argument("--again", action="store_true", help="replace the results that are kept")
    parser.add_argument("--at-once", type=int, default=3, help="how many jobs run together. They mostly wait.")
    options = parser.parse_args()
    root, backends = options.folder.resolve(), [BACKENDS[name] for name in options.backends]
    for backend in backends:
        if options.tools and not backend.python.exists():
            parser.error(f"{backend} needs `scripts/make-environment {backend}`")
    done = []
    for tool in (tool for tool in TOOLS if tool in options.tools):
        jobs = [
            (folder, backend, tool, fault)
            for backend in backends
            for fault in faults_on(backend)
            if fault.name in (options.faults or [fault.name])
            for folder in [root / backend.name / tool / fault.name]
            if options.again or not (folder / "result.json").exists()
        ]
        with ThreadPoolExecutor(options.at_once) as pool:
            done += pool.map(lambda job: run(*job), jobs)
    print(*(table(root, backend) for backend in backends), sep="\n", end="")
    return 0 if all(done) else 1


if __name__ == "__main__":
    sys.exit(main())
