"""Completes a verdict with the reason for the fault, the lines to quote and the advice."""

import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace

from stallwatch.diagnosis.activity import faults_of, has_error, in_compiler, in_loader, just_ran_out, raised, same_pass
from stallwatch.diagnosis.branches import diverging_frames, separating_quotes, source_line, unvisited_guard
from stallwatch.diagnosis.exits import was_killed
from stallwatch.diagnosis.view import Finding, JobView, Origin
from stallwatch.diagnosis.wording import batches, ranks_are
from stallwatch.model.evidence import Failure, RankEvidence
from stallwatch.model.frames import Frame, Stack, is_user_file, library_frame, user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, duration, printable, sentence
from stallwatch.model.verdict import Culprit, Quote, Verdict
from stallwatch.model.vocabulary import BackendError, Cause, Reason, WaitKind

_MAX_EXAMINED = 16
# CUDA's messages for hardware faults. An illegal address or a failed assertion is a bug in the code, so is not here.
_BROKEN_GPU = re.compile(
    r"uncorrectable (ECC|NVLink) error|cudaError(ECC|Nvlink)Uncorrectable|fallen off the bus", re.I
)
_NO_LINE_ADVICE = "Read the logs of the late ranks. If they are still running, `py-spy dump --pid PID` shows where."
_ADVICE = {
    Cause.MISMATCH: "Make every rank of the group call the same collective, with the same tensor size and dtype.",
    Cause.DEADLOCK: (
        "Call collectives in the same order on every rank, also across groups. Give each send a matching recv that "
        "can run at the same time."
    ),
    Cause.EXITED: "Read the culprit's own log. If it stopped early on purpose, make all ranks stop at the same step.",
    Cause.STALLED: (
        "Find out why the culprit's line is taking so long. If that is expected, wrap it in `with stallwatch.pause():`."
    ),
    Cause.STUCK: (
        "Check the GPUs of these ranks (look for Xid errors in dmesg) and their network links (ibstat). Then restart "
        "from a checkpoint."
    ),
    Cause.LOST: "Check that the node is up and reachable, and that its stallwatch agent is running.",
}


@dataclass(frozen=True)
class _Why:
    """A reason, and what it adds to the verdict."""

    reason: Reason
    summary: str = ""  # is added to the verdict's summary
    advice: str = ""
    quotes: tuple[Quote, ...] = ()
    failure: Failure | None = None


def explain(job: JobView, finding: Finding) -> Verdict:
    """The complete verdict. The first rule in _RULES that applies to any culprit gives the reason."""
    verdict = finding.verdict
    suspects = [job.ranks[rank] for rank in sorted(finding.culprits) if rank in job.ranks][:_MAX_EXAMINED]
    found = (why for rule in _RULES for rank in suspects if (why := rule(job, finding, rank)))
    why = next(found, _Why(Reason.UNKNOWN))
    culprits = tuple(_culprit(job, verdict, rank, origin) for rank, origin in sorted(finding.culprits.items()))
    quotes = why.quotes + verdict.quotes
    if not quotes and culprits and culprits[0].place and not verdict.undecided:
        place = culprits[0].place
        text = source_line(job.evidence.sources, place)
        verb = "was last seen at" if verdict.cause is Cause.EXITED else "is at"
        quotes = (Quote(f"Rank {culprits[0].rank} {verb}", place, text),) if text else ()
    has_no_line = verdict.cause is Cause.STALLED and not any(culprit.place for culprit in culprits)
    notes = verdict.notes
    if borrowed := [rank for rank, origin in {**finding.others, **finding.culprits}.items() if origin.borrowed]:
        notes += (
            f"The line shown for {name_ranks(borrowed)} is that of a nearby operation. PyTorch recorded no line of "
            "your code for this one, which is usual when backward() calls it.",
        )
    return replace(
        verdict,
        notes=notes,
        summary=f"{verdict.summary} {why.summary}".strip(),
        culprits=culprits,
        reason=why.reason,
        failure=why.failure,
        quotes=quotes,
        advice=verdict.advice or why.advice or (_NO_LINE_ADVICE if has_no_line else _ADVICE[verdict.cause]),
    )


def _culprit(job: JobView, verdict: Verdict, rank: int, origin: Origin) -> Culprit:
    each = job.evidence.ranks.get(rank)
    if each and each.failure and each.failure.uncaught and verdict.cause in (Cause.STALLED, Cause.EXITED):
        origin = Origin(each.failure.frames)
    place = user_frame(origin.stack)
    return Culprit(
        rank, each.host if each else "", place, library_frame(origin.stack), origin.approximate and place is not None
    )


def _quote(job: JobView, claim: str, place: Frame | None) -> tuple[Quote, ...]:
    return (Quote(claim, place, source_line(job.evidence.sources, place)),) if place else ()


def _hardware(job: JobView, finding: Finding, rank: RankEvidence) -> _Why | None:
    """A fault that the node's agent saw on the rank's GPU or network."""
    if not rank.hardware or not faults_of(rank) or finding.verdict.cause in (Cause.MISMATCH, Cause.DEADLOCK):
        return None
    fault = faults_of(rank)[0]
    if (
        fault.node_wide
        and finding.verdict.cause is not Cause.STUCK
        and (raised(rank) or rank.gil_held or in_loader(rank))
    ):
        return None
    where = f"node ({rank.host})" if fault.node_wide else f"GPU ({rank.host}, GPU {rank.hardware.gpu_index})"
    lead = fault.age_s - rank.still_s
    when = f"{duration(abs(lead))} {'before' if lead >= 0 else 'after'} the stall"
    summary = f"Rank {rank.rank}'s {where} {fault.what}, {when}. {sentence(fault.action)}."
    return _Why(fault.reason, summary, f"{sentence(fault.action)}.")


def _device(job: JobView, finding: Finding, rank: RankEvidence) -> _Why | None:
    """A fault that CUDA or NCCL reported to the rank itself. This works without NVML."""
    if finding.verdict.cause in (Cause.MISMATCH, Cause.DEADLOCK):
        return None
    node = rank.host or f"rank {rank.rank}'s node"
    if rank.failure and (words := _BROKEN_GPU.search(rank.failure.message)):
        return _Why(
            Reason.GPU_FAULT,
            f"CUDA reported a hardware fault on rank {rank.rank}'s GPU: {words[0]}.",
            f"The code is not at fault. Take {node} out of service, check its GPU, and restart from a checkpoint.",
            failure=rank.failure,
        )
    if rank.driver_hung:
        return _Why(
            Reason.GPU_FAULT,
            f"The GPU driver is not responding on rank {rank.rank}.",
            f"Look for Xid errors in the kernel log (dmesg) of {node}. Reboot the node if nvidia-smi hangs too.",
        )
    if has_error(rank, BackendError.NETWORK):
        return _Why(
            Reason.NETWORK,
            f"NCCL reported a network error to rank {rank.rank}. The fault may be at either end of the connection.",
            f"Read that rank's log (NCCL_DEBUG=WARN names the remote end), and check the network links of {node}.",
        )
    return None


def _exception(job: JobView, finding: Finding, rank: RankEvidence) -> _Why | None:
    if not rank.failure or not raised(rank) or rank.failure.type == "StopIteration":
        return None
    others = (job.ranks[other].failure for other in finding.others)
    if not rank.failure.uncaught and any(x and x.frames == rank.failure.frames for x in others):
        return None  # the other ranks are in the same except block
    message = printable(rank.failure.message.strip().partition("\n")[0], 200)
    alive = ". Its process is still running" if rank.failure.uncaught and rank.exit is None else ""
    return _Why(
        Reason.EXCEPTION,
        f"Rank {rank.rank} raised {rank.failure.type}{': ' if message else ''}{message.rstrip('.')}{alive}.",
        "Fix that exception. Also make sure that error handling and clean-up code do not wait for other ranks.",
        _quote(job, f"Rank {rank.rank} raised the exception at", user_frame(rank.failure.frames)),
        rank.failure,
    )


def _signal(job: JobView, finding: Finding, rank: RankEvidence) -> _Why | None:
    if rank.stopped:
        return _Why(
            Reason.SIGNAL,
            f"Rank {rank.rank} has been stopped by SIGSTOP or by a debugger.",
            "Send it SIGCONT, or detach the debugger.",
        )
    if not (rank.exit and was_killed(rank) and finding.verdict.cause is Cause.EXITED):
        return None
    if rank.exit.signal == signal.SIGKILL:
        node = rank.host or "its node"
        return _Why(Reason.SIGNAL, advice=f"Look for the out-of-memory killer in the kernel log (dmesg) of {node}.")
    return _Why(
        Reason.SIGNAL,
        advice="Read the end of the culprit's own log. Set PYTHONFAULTHANDLER=1 to get a stack if it crashes again.",
    )


def _data_imbalance(job: JobView, finding: Finding, rank: RankEvidence) -> _Why | None:
    """One rank has run out of data while another has more."""
    advice = "Give all ranks the same number of batches, or end the epoch on all ranks together, as DDP's join() does."
    others = [
        job.ranks[other] for other in (finding.others or finding.culprits) if other != rank.rank and other in job.ranks
    ]
    for short, long in [(rank, other) for other in others[:_MAX_EXAMINED]] + [
        (other, rank) for other in others[:_MAX_EXAMINED]
    ]:
        for ended in reversed([each for each in short.loaders if each.exhausted]):
            passes = same_pass([rank, *others], ended)
            going = passes.get(long.rank)
            if (
                going
                and not going.exhausted
                and going.batches > ended.batches
                and going.age_s <= min(x.age_s for x in long.loaders)
            ):
                ran_out = [r for r, each in passes.items() if each.exhausted and each.batches == ended.batches]
                going_on = [r for r, each in passes.items() if not each.exhausted and each.batches == going.batches]
                skipped = f" ({counted(ended.skipped, 'sample')} skipped)" if ended.skipped else ""
                summary = (
                    f"{sentence(name_ranks(ran_out))} ran out of data after {batches(ended.batches)}{skipped}. "
                    f"{ranks_are(going_on)} on batch {going.batches:,}."
                )
                return _Why(Reason.DATA_IMBALANCE, summary, advice, _separation(job, finding, rank))
    last = just_ran_out(rank)
    if (
        last is None
        or finding.verdict.undecided
        or in_loader(rank)
        or any(each.exhausted for each in same_pass(others, last).values())
    ):
        return None
    if any(_expects_transfer(job, each) for each in others) and finding.verdict.cause is not Cause.STALLED:
        advice = "Make the number of batches a multiple of the number of micro-batches in one step."
        summary = (
            f"Rank {rank.rank} ran out of data after {batches(last.batches)}, but other ranks expect more from it."
        )
        return _Why(Reason.DATA_IMBALANCE, summary, advice, _separation(job, finding, rank))
    return None


def _expects_transfer(job: JobView, rank: RankEvidence) -> bool:
    histories = job.histories_of[rank.rank].values()
    if any(history.open_transfers for history in histories) or (rank.wait and rank.wait.transfers):
        return True
    return bool(rank.wait and rank.wait.kind is WaitKind.WORK and not any(x.open_collectives for x in histories))


def _busy_with(job: JobView, finding: Finding, rank: RankEvidence) -> _Why | None:
    """What a late rank is busy with: a native call, its DataLoader or a compiler."""
    if finding.verdict.cause is not Cause.STALLED:
        return None
    if rank.gil_held:
        return _Why(
            Reason.GIL_HELD,
            f"Rank {rank.rank} is in a call to native code that holds Python's GIL and has not returned.",
            "Limit the size of that call's input, or run it in a separate process with a timeout.",
        )
    if in_loader(rank):
        places = [user_frame(x.frames) for x in rank.threads if _is_fetching_worker(x.frames)]
        quotes = tuple(
            q
            for place in list(dict.fromkeys(places))[:3]
            for q in _quote(job, "A DataLoader worker is stuck at", place)
        )
        return _Why(
            Reason.DATALOADER,
            f"Rank {rank.rank} is waiting for its DataLoader.",
            "Check the storage or service that the dataset reads, and give the DataLoader a timeout.",
            quotes,
        )
    if in_compiler(rank):
        return _Why(
            Reason.COMPILE,
            f"Rank {rank.rank} is compiling.",
            "Look for a stale lock file in the compiler's cache. Set TORCH_LOGS=recompiles to see whether only this "
            "rank recompiles.",
        )
    return None


def _is_fetching_worker(frames: Stack) -> bool:
    """Whether this is the stack of a DataLoader worker that is in the user's code, and not idle in torch's loop."""
    for depth, frame in enumerate(frames):
        if frame.function == "_worker_loop" and not is_user_file(frame.file):
            return user_frame(frames[:depth]) is not None
    return False


def _separation(job: JobView, finding: Finding, rank: RankEvidence) -> tuple[Quote, ...]:
    """Quotes the lines at which a culprit went a different way from the other ranks."""
    mine = finding.culprits[rank.rank]
    others = finding.others or {r: origin for r, origin in finding.culprits.items() if origin.stack != mine.stack}
    theirs = next(iter(others.values()), None)
    if theirs is None or mine.approximate:
        return ()
    us = name_ranks(r for r, origin in finding.culprits.items() if origin.stack == mine.stack)
    diverged = None if theirs.approximate else diverging_frames(mine.stack, theirs.stack)
    if diverged is None:
        visited = set(theirs.stack)
        if theirs.approximate and (other := job.ranks.get(next(iter(others)))):
            visited.update(other.stack, *{entry.frames for entry in other.entries})
        return tuple(unvisited_guard(job.evidence.sources, mine.stack, visited, us) if theirs.stack else ())
    them = name_ranks(r for r, origin in others.items() if origin.stack == theirs.stack)
    quotes = separating_quotes(job.evidence.sources, *diverged, us, them)
    claim = f"{sentence(them)} reached line {diverged[1].line}, but {us} reached this line"
    return tuple(quotes) or _quote(job, claim, diverged[0])


def _branch(job: JobView, finding: Finding, rank: RankEvidence) -> _Why | None:
    if finding.verdict.cause not in (Cause.MISMATCH, Cause.DEADLOCK):
        return None
    quotes = _separation(job, finding, rank)
    advice = "Move the collective out of the condition, or make all ranks agree on the condition first."
    return _Why(Reason.BRANCH, advice=advice, quotes=quotes) if quotes else None


_RULES: tuple[Callable[[JobView, Finding, RankEvidence], _Why | None], ...] = (
    _hardware,
    _device,
    _exception,
    _signal,
    _data_imbalance,
    _busy_with,
    _branch,
)
