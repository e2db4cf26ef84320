"""Completes a verdict with the reason for the fault, the lines to quote and the advice."""

import re
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace

from stallwatch.diagnosis import blockers, branches, earlier
from stallwatch.diagnosis.activity import faults_of, has_error, in_compiler, in_loader, just_ran_out, raised, same_pass
from stallwatch.diagnosis.exits import was_killed
from stallwatch.diagnosis.parting import framework_note, second_thread, task_name
from stallwatch.diagnosis.view import Finding, JobView, Origin, Why
from stallwatch.diagnosis.wording import batches, ranks_are
from stallwatch.model.blockers import BlockerKind
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.frames import Frame, Stack, is_user_file, library_frame, user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import counted, duration, sentence
from stallwatch.model.verdict import Culprit, Quote, Side, Verdict
from stallwatch.model.vocabulary import BackendError, Cause, Reason, WaitKind

_MAX_EXAMINED = 16
_MAX_NOTED = 2
_NAMES_A_THING = (BlockerKind.SOCKET, BlockerKind.FILE, BlockerKind.FILE_LOCK, BlockerKind.LOCK, BlockerKind.STORE)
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
        "Find out why the culprit's line is taking so long. If that is expected, name its function in "
        "STALLWATCH_ALLOW_WAITS_IN, or wrap it in `with stallwatch.pause():`."
    ),
    Cause.STUCK: (
        "Check the GPUs of these ranks (look for Xid errors in dmesg) and their network links (ibstat). Then restart "
        "from a checkpoint."
    ),
    Cause.LOST: "Check that the node is up and reachable, and that its stallwatch agent is running.",
}


def explain(job: JobView, finding: Finding) -> Verdict:
    """The complete verdict. The first rule in _RULES that applies to any culprit gives the reason."""
    verdict = finding.verdict
    suspects = [job.ranks[rank] for rank in sorted(finding.culprits) if rank in job.ranks][:_MAX_EXAMINED]
    found = (why for rule in _RULES for rank in suspects if (why := rule(job, finding, rank)))
    why = next(found, Why(Reason.UNKNOWN))
    culprits = tuple(_culprit(job, verdict, rank, origin) for rank, origin in sorted(finding.culprits.items()))
    quotes = why.quotes + verdict.quotes
    if (why.quotes_the_line or not quotes) and culprits and not verdict.undecided:
        quotes = (*_own_line(job, verdict, culprits[0]), *quotes)
    has_no_line = verdict.cause is Cause.STALLED and not any(culprit.place for culprit in culprits)
    notes = (*_notes(job, finding, suspects, why), *verdict.notes)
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
        sides=tuple(replace(side, approximate=_is_guessed(finding, side)) for side in verdict.sides),
        reason=why.reason,
        failure=why.failure,
        quotes=quotes,
        in_debugger=any(map(blockers.in_debugger, job.ranks.values())),
        advice=verdict.advice or why.advice or (_NO_LINE_ADVICE if has_no_line else _ADVICE[verdict.cause]),
    )


def _is_guessed(finding: Finding, side: Side) -> bool:
    origins = (finding.culprits.get(rank) or finding.others.get(rank) for rank in side.ranks)
    return side.place is not None and any(x and x.approximate and user_frame(x.stack) == side.place for x in origins)


def _own_line(job: JobView, verdict: Verdict, culprit: Culprit) -> tuple[Quote, ...]:
    if culprit.place is None or not branches.source_line(job.evidence.sources, culprit.place):
        return ()
    claim = f"Rank {culprit.rank} {'was last seen at' if verdict.cause is Cause.EXITED else 'is at'}"
    return (branches.quote(job.evidence.sources, claim, culprit.place, guessed=culprit.approximate),)


def _notes(job: JobView, finding: Finding, suspects: list[RankEvidence], why: Why) -> Iterator[str]:
    cause = finding.verdict.cause
    if cause in (Cause.MISMATCH, Cause.DEADLOCK) and (note := framework_note(*_two_sides(finding))):
        yield note
    for rank in suspects[:_MAX_NOTED]:
        yield from earlier.notes(rank, why)
    first = suspects[0] if suspects and cause is Cause.STALLED else None
    if first and first.blocker and why.reason is Reason.EXCEPTION and first.blocker.kind in _NAMES_A_THING:
        yield f"Rank {first.rank} is now {blockers.describe(first.blocker)}."
    told = [each.rank for each in job.ranks.values() if each.told_to_end and each.exit is None]
    if 0 < len(told) < len(job.ranks) and not any(each.exit for each in job.ranks.values()):
        yield (
            f"Only {name_ranks(told)} got a signal to end, such as SIGTERM. If the job acts on that signal, all "
            "ranks must first agree on it, with an all_reduce of the flag."
        )


def _culprit(job: JobView, verdict: Verdict, rank: int, origin: Origin) -> Culprit:
    each = job.evidence.ranks.get(rank)
    if each and (frames := earlier.raising_stack(each, verdict.cause)):
        origin = Origin(frames)
    place = user_frame(origin.stack)
    return Culprit(
        rank, each.host if each else "", place, library_frame(origin.stack), origin.approximate and place is not None
    )


def _quote(job: JobView, claim: str, place: Frame | None) -> tuple[Quote, ...]:
    return (branches.quote(job.evidence.sources, claim, place),) if place else ()


def _hardware(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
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
    return Why(fault.reason, summary, f"{sentence(fault.action)}.")


def _device(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    """A fault that CUDA or NCCL reported to the rank itself. This works without NVML."""
    if finding.verdict.cause in (Cause.MISMATCH, Cause.DEADLOCK):
        return None
    node = rank.host or f"rank {rank.rank}'s node"
    if rank.failure and (words := _BROKEN_GPU.search(rank.failure.message)):
        return Why(
            Reason.GPU_FAULT,
            f"CUDA reported a hardware fault on rank {rank.rank}'s GPU: {words[0]}.",
            f"The code is not at fault. Take {node} out of service, check its GPU, and restart from a checkpoint.",
            failure=rank.failure,
        )
    if rank.driver_hung:
        return Why(
            Reason.GPU_FAULT,
            f"The GPU driver is not responding on rank {rank.rank}.",
            f"Look for Xid errors in the kernel log (dmesg) of {node}. Reboot the node if nvidia-smi hangs too.",
        )
    if has_error(rank, BackendError.NETWORK):
        return Why(
            Reason.NETWORK,
            f"NCCL reported a network error to rank {rank.rank}. The fault may be at either end of the connection.",
            f"Read that rank's log (NCCL_DEBUG=WARN names the remote end), and check the network links of {node}.",
        )
    return None


def _signal(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    if rank.stopped:
        return Why(
            Reason.SIGNAL,
            f"Rank {rank.rank} has been stopped by SIGSTOP or by a debugger.",
            "Send it SIGCONT, or detach the debugger.",
        )
    if not (rank.exit and was_killed(rank) and finding.verdict.cause is Cause.EXITED):
        return None
    if rank.exit.signal == signal.SIGKILL:
        return Why(Reason.SIGNAL, advice=earlier.killed_advice(rank))
    return Why(
        Reason.SIGNAL,
        advice="Read the end of the culprit's own log. Set PYTHONFAULTHANDLER=1 to get a stack if it crashes again.",
    )


def _data_imbalance(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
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
                return Why(Reason.DATA_IMBALANCE, summary, advice, _separation(job, finding, rank))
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
        return Why(Reason.DATA_IMBALANCE, summary, advice, _separation(job, finding, rank))
    return None


def _expects_transfer(job: JobView, rank: RankEvidence) -> bool:
    histories = job.histories_of[rank.rank].values()
    if any(history.open_transfers for history in histories) or (rank.wait and rank.wait.transfers):
        return True
    return bool(rank.wait and rank.wait.kind is WaitKind.WORK and not any(x.open_collectives for x in histories))


def _busy_with(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    """What a late rank is busy with: a native call, its DataLoader or a compiler."""
    if finding.verdict.cause is not Cause.STALLED:
        return None
    if rank.gil_held:
        return Why(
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
        found = (x.blocker for x in rank.threads if _is_fetching_worker(x.frames) and x.blocker)
        blocker = next(found, None) or rank.blocker
        who = "It" if blocker is rank.blocker else "A worker"
        detail = f" {who} is {blockers.describe(blocker)}." if blocker and blocker.kind in _NAMES_A_THING else ""
        return Why(
            Reason.DATALOADER,
            f"Rank {rank.rank} is waiting for its DataLoader.{detail}",
            "Check the storage or service that the dataset reads. Also look for a loop that resamples for ever, or a "
            "lock that was held when the worker was forked. Give the DataLoader a timeout.",
            quotes,
        )
    if in_compiler(rank):
        is_locked_out = (lock := rank.blocker) is not None and lock.kind is BlockerKind.FILE_LOCK
        return Why(
            Reason.COMPILE,
            f"Rank {rank.rank} is compiling."
            + (f" It is {blockers.describe(lock)}." if is_locked_out and lock else ""),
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
    them = name_ranks(r for r, origin in others.items() if origin.stack == theirs.stack)
    sources = job.evidence.sources
    # The stages of a pipeline pass the same send or recv one after another.
    finished = next((entry for entry in reversed(rank.entries) if entry.done), None)
    passed = finished.frames if finished and finished.call.is_transfer else ()
    quotes = None
    if not theirs.approximate:
        quotes = branches.separating_quotes(sources, mine.stack, theirs.stack, us, them, passed)
    if quotes is None and theirs.stack:
        visited = set(theirs.stack)
        if theirs.approximate and (other := job.ranks.get(next(iter(others)))):
            visited.update(other.stack, *{entry.frames for entry in other.entries})
        quotes = branches.unvisited_guard(sources, mine.stack, visited, us)
        quotes = quotes or branches.jump_quotes(sources, theirs.stack, us, only_suspect=True)
        if not quotes and framework_note(mine.stack, theirs.stack, us, them):
            quotes = branches.steering_guard(sources, mine.stack)
    return tuple(quotes or ())


def _two_sides(finding: Finding) -> tuple[Stack, Stack, str, str]:
    """The stacks of the first culprit and of the first rank that differs from it, and the ranks that have each."""
    origins = {rank: x for rank, x in {**finding.culprits, **finding.others}.items() if not x.borrowed}
    mine = next((origins[rank].stack for rank in finding.culprits if rank in origins), ())
    theirs = next((x.stack for x in origins.values() if x.stack != mine), ())
    us, them = (name_ranks(rank for rank, x in origins.items() if x.stack == stack) for stack in (mine, theirs))
    return mine, theirs, us, them


def _shared_group(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    """Two threads of each rank call collectives on one group, and they got there in a different order."""
    mine, theirs, us, them = _two_sides(finding)
    if finding.verdict.cause is not Cause.MISMATCH or (helper := second_thread(mine, theirs)) is None:
        return None
    first, second = (us, them) if helper is mine else (them, us)
    return Why(
        Reason.UNKNOWN,
        f"{sentence(first)} made that call on a second thread, which runs {task_name(helper)}, and {second} on "
        "another. Two threads share this group, so the order of their calls is left to chance.",
        "Give the background thread a group of its own, from new_group(). For async_save, pass it as process_group.",
        _quote(job, f"{sentence(first)} called it from the second thread at", user_frame(helper))
        + _quote(job, f"{sentence(second)} called at", user_frame(theirs if helper is mine else mine)),
    )


def _left_early(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    """A rank has left a loop that the others are still in, through a jump that only some ranks take."""
    mine, theirs, us, _ = _two_sides(finding)
    sources, cause = job.evidence.sources, finding.verdict.cause
    has_ended = cause is Cause.EXITED and not rank.failure and not was_killed(rank)
    if not (has_ended or (cause is Cause.STALLED and branches.has_left_loop(sources, mine, theirs))):
        return None
    if quotes := branches.jump_quotes(sources, theirs, us, only_suspect=True):
        advice = "Make all ranks agree on that condition first, with an all_reduce or a broadcast of the flag."
        return Why(Reason.BRANCH, advice=advice, quotes=tuple(quotes))
    quotes = branches.jump_quotes(sources, theirs, us) if has_ended else []
    return Why(Reason.UNKNOWN, quotes=tuple(quotes), quotes_the_line=True) if quotes else None


def _branch(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    if finding.verdict.cause not in (Cause.MISMATCH, Cause.DEADLOCK):
        return None
    quotes = _separation(job, finding, rank)
    advice = "Move the collective out of the condition, or make all ranks agree on the condition first."
    return Why(Reason.BRANCH, advice=advice, quotes=quotes) if quotes else None


_RULES: tuple[Callable[[JobView, Finding, RankEvidence], Why | None], ...] = (
    _hardware,
    _device,
    blockers.debugger,
    earlier.exception,
    earlier.dead_thread,
    _signal,
    earlier.caught,
    _data_imbalance,
    _busy_with,
    _shared_group,
    _branch,
    _left_early,
    earlier.dead_child,
    blockers.blocked,
)
