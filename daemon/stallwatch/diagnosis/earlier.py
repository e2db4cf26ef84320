"""Finds what went wrong on a culprit before the hang: an exception, a killed worker, a lack of memory or a signal."""

import signal
from collections.abc import Iterator

from stallwatch.diagnosis.activity import ended_thread, raised
from stallwatch.diagnosis.branches import catching_handler, quote
from stallwatch.diagnosis.view import Finding, JobView, Why
from stallwatch.diagnosis.wording import agree
from stallwatch.model.blockers import BlockerKind
from stallwatch.model.evidence import Failure, FirstError, RankEvidence
from stallwatch.model.frames import Stack, user_frame
from stallwatch.model.ranks import name_ranks
from stallwatch.model.text import duration, printable, sentence, signal_name
from stallwatch.model.verdict import Quote
from stallwatch.model.vocabulary import Cause, Reason

_CAUGHT_WITHIN_S = 600.0  # a skipped step can go unnoticed until the end of the epoch
_CHILD_WITHIN_S = 120.0
_MAY_WAIT_FOR_CHILD = (BlockerKind.CHILD, BlockerKind.QUEUE, BlockerKind.PIPE, BlockerKind.THREAD, BlockerKind.SLEEP)
_OUT_OF_MEMORY_ADVICE = "Give the job more memory, or use less: fewer DataLoader workers, or a smaller prefetch."


def raising_stack(rank: RankEvidence, cause: Cause) -> Stack:
    """Where a culprit raised the exception that stopped it. Empty if there is none, or if it caught it and went on."""
    failure = rank.failure
    if failure and cause in (Cause.STALLED, Cause.EXITED) and (failure.uncaught or (failure.is_fatal and raised(rank))):
        return failure.first.frames if failure.first and not failure.from_peer else failure.frames
    return ended.frames if cause is Cause.STALLED and (ended := ended_thread(rank)) else ()


def exception(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    """An exception that ended the training code, or that it is handling."""
    failure = rank.failure
    if not failure or not raised(rank) or failure.type == "StopIteration":
        return None
    others = (job.ranks[other].failure for other in finding.others)
    if not failure.uncaught and any(x and x.frames == failure.frames for x in others):
        return None  # the other ranks are in the same except block
    theirs = ((number, job.ranks[number].failure) for number in finding.culprits if number in job.ranks)
    alike = [number for number, x in theirs if x and (x.type, x.frames) == (failure.type, failure.frames)]
    summary = f"{sentence(name_ranks(alike))} raised {_named(failure)}."
    quotes = _raised_at(job, f"Rank {rank.rank} raised the exception at", failure.frames)
    if failure.first:
        summary += f" That came from an earlier {_named(failure.first)}."
        quotes += _raised_at(job, "The earlier exception was raised at", failure.first.frames)
    if rank.exit is None and (failure.uncaught or failure.is_fatal):
        summary += f" {agree(alike, 'Its process is', 'Their processes are')} still running."
    advice = "Fix that exception. Also make sure that error handling and clean-up code do not wait for other ranks."
    if finding.verdict.cause is Cause.STALLED and not (failure.uncaught or failure.is_fatal):
        advice = "The rank has caught that exception. If it tries again and again, limit the number of tries."
    return Why(Reason.EXCEPTION, summary, advice, quotes, failure)


def dead_thread(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    if finding.verdict.cause is not Cause.STALLED or (failure := ended_thread(rank)) is None:
        return None
    return Why(
        Reason.EXCEPTION,
        f"Rank {rank.rank} is waiting for its thread {printable(failure.thread, 60)}, which ended with "
        f"{_named(failure)}.",
        "Fix that exception. Also make the thread pass its errors on, so that the training thread raises them.",
        _raised_at(job, "The thread raised the exception at", failure.frames),
        failure,
    )


def caught(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    """An exception that only the culprit caught, in a `try` around a call that the other ranks went on to make."""
    if finding.verdict.cause not in (Cause.MISMATCH, Cause.DEADLOCK, Cause.EXITED) or rank.failure:
        return None
    sources, others = job.evidence.sources, [job.ranks[x] for x in finding.others if x in job.ranks]
    for failure in rank.earlier_failures:
        if failure.thread or failure.age_s > rank.still_s + _CAUGHT_WITHIN_S:
            continue
        handler = catching_handler(sources, failure.frames, failure.type)
        is_shared = any(x.type == failure.type for other in others for x in other.earlier_failures)
        is_around_call = any(
            catching_handler(sources, x.stack, failure.type) == handler for x in finding.others.values()
        )
        if handler and is_around_call and not is_shared:
            return Why(
                Reason.EXCEPTION,
                f"Before that, rank {rank.rank} caught {_named(failure)}. It went on without the rest of that step.",
                "Let the exception end the job. Or all_reduce a failure flag, and skip the step on every rank.",
                (
                    quote(sources, f"Rank {rank.rank} caught the exception at", handler),
                    *_raised_at(job, "It was raised at", failure.frames),
                ),
                failure,
            )
    return None


def dead_child(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    may_wait_for_it = rank.blocker is None or rank.blocker.kind in _MAY_WAIT_FOR_CHILD
    if finding.verdict.cause is not Cause.STALLED or not may_wait_for_it or not (ending := _child_ending(rank)):
        return None
    advice = "Read that worker's output. Also check on the workers while waiting, so that a death raises an error."
    return Why(Reason.CHILD, ending, _OUT_OF_MEMORY_ADVICE if rank.oom_kills else advice, quotes_the_line=True)


def killed_advice(rank: RankEvidence) -> str:
    """What to do about a rank that SIGKILL ended."""
    if rank.oom_kills:
        return _OUT_OF_MEMORY_ADVICE
    if rank.knows_oom_kills:
        return "Find out who sent the signal: the scheduler, a user, or a tool that watches memory, such as Ray's."
    return f"Look for the out-of-memory killer in the kernel log (dmesg) of {rank.host or 'its node'}."


def notes(rank: RankEvidence, why: Why) -> Iterator[str]:
    """What else is known of a culprit's past, and is not in the reason."""
    if why.reason is not Reason.CHILD and (ending := _child_ending(rank)):
        yield ending
    ends = (rank.exit, rank.failed_child.exit if rank.failed_child and _child_ending(rank) else None)
    if rank.knows_oom_kills and any(end and end.signal == signal.SIGKILL for end in ends):
        yield (
            f"Memory ran out: the kernel's out-of-memory killer has acted in the cgroup of rank {rank.rank}."
            if rank.oom_kills
            else f"The kernel's out-of-memory killer has not acted in the cgroup of rank {rank.rank}."
        )
    for failure in [x for x in rank.earlier_failures if x.thread and x is not why.failure][:1]:
        yield (
            f"Thread {printable(failure.thread, 60)} of rank {rank.rank} ended {duration(failure.age_s)} ago, with "
            f"{_named(failure)}. That may be unrelated."
        )


def _child_ending(rank: RankEvidence) -> str:
    child = rank.failed_child
    if child is None or child.exit is None or child.exit.age_s > rank.still_s + _CHILD_WITHIN_S:
        return ""
    end = child.exit
    how = f"was killed by {signal_name(end.signal)}" if end.signal > 0 else f"exited with status {end.code}"
    return f"A worker process of rank {rank.rank} ({printable(child.name, 60)}) {how}."


def _named(error: Failure | FirstError) -> str:
    message = printable(error.message.strip().partition("\n")[0], 200).rstrip(".")
    return f"{printable(error.type, 100)}{': ' if message else ''}{message}"


def _raised_at(job: JobView, claim: str, frames: Stack) -> tuple[Quote, ...]:
    return (quote(job.evidence.sources, claim, place),) if (place := user_frame(frames)) else ()
