"""Says what a late rank is waiting for outside torch.distributed, and what to do about each kind of thing."""

from stallwatch.diagnosis.branches import quote
from stallwatch.diagnosis.view import Finding, JobView, Why
from stallwatch.diagnosis.wording import agree, ranks_are
from stallwatch.model.blockers import Blocker, BlockerKind
from stallwatch.model.evidence import RankEvidence
from stallwatch.model.frames import user_frame
from stallwatch.model.text import duration, printable
from stallwatch.model.vocabulary import Cause, Reason

MAX_THREADS_QUOTED = 2
_ALLOW = "If the wait is expected, name its function in STALLWATCH_ALLOW_WAITS_IN."
_REASON_AND_ADVICE = {
    BlockerKind.SOCKET: (
        Reason.IO,
        f"Check the service at the other end. Give the call a timeout, and a limited number of retries. {_ALLOW}",
    ),
    BlockerKind.FILE: (Reason.IO, "Check that file system from the rank's node, and look for its errors in dmesg."),
    BlockerKind.PIPE: (Reason.IO, "Find the process at the other end of the pipe. It has stopped reading or writing."),
    BlockerKind.STDIN: (
        Reason.IO,
        "Nobody can answer a prompt in a distributed job. Give the answer in an argument or a variable.",
    ),
    BlockerKind.FILE_LOCK: (
        Reason.LOCK,
        "End the process that holds the lock. If none does on any node, a killed job has left the file: delete it.",
    ),
    BlockerKind.LOCK: (Reason.LOCK, "Take the lock in a `with` block, and wait for nothing else while holding it."),
    BlockerKind.CHILD: (
        Reason.CHILD,
        "Find out what the child is doing. Give the wait a timeout, and read the child's output while waiting.",
    ),
    BlockerKind.QUEUE: (
        Reason.UNKNOWN,
        "Find out why the other side of the queue has stopped. Make it pass on its errors and its end, and give the "
        "wait a timeout.",
    ),
    BlockerKind.THREAD: (
        Reason.UNKNOWN,
        f"Find out why that thread does not finish, and give the wait a timeout. {_ALLOW}",
    ),
    BlockerKind.STORE: (Reason.STORE, "Find the rank that should set the key, and check that both spell it alike."),
    BlockerKind.SLEEP: (
        Reason.UNKNOWN,
        f"If it polls or retries, check what it waits for in its log, and limit the number of tries. {_ALLOW}",
    ),
}


def in_debugger(rank: RankEvidence) -> bool:
    return rank.blocker is not None and rank.blocker.kind is BlockerKind.DEBUGGER


def debugger(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    if not in_debugger(rank) or finding.verdict.cause is not Cause.STALLED:
        return None
    return Why(
        Reason.DEBUGGER,
        f"Rank {rank.rank} is stopped in a debugger.",
        "Continue or quit the debugger. If nobody is debugging, remove the breakpoint from the code.",
    )


def blocked(job: JobView, finding: Finding, rank: RankEvidence) -> Why | None:
    blocker = rank.blocker
    if finding.verdict.cause is not Cause.STALLED or blocker is None or blocker.kind not in _REASON_AND_ADVICE:
        return None
    others = ((number, job.ranks[number].blocker) for number in finding.culprits if number in job.ranks)
    alike = [number for number, x in others if x and (x.kind, x.name) == (blocker.kind, blocker.name)]
    summary = f"{ranks_are(alike)} {describe(blocker)}."
    places = {"That thread is at": blocker.holder_place}
    if blocker.kind in (BlockerKind.QUEUE, BlockerKind.THREAD) and not blocker.holder_place:
        own = [(printable(x.name, 60), place) for x in rank.threads if (place := user_frame(x.frames))]
        places = {f"Thread {name} of rank {rank.rank} is at": place for name, place in own[:MAX_THREADS_QUOTED]}
        summary += "" if rank.threads else f" {agree(alike, 'It has', 'They have')} no other thread."
    quotes = tuple(quote(job.evidence.sources, claim, place) for claim, place in places.items() if place)
    reason, advice = _REASON_AND_ADVICE[blocker.kind]
    return Why(reason, summary, advice, quotes, quotes_the_line=True)


def describe(blocker: Blocker) -> str:
    """Completes 'Rank 1 is ...'."""
    name, holder = printable(blocker.name, 300), printable(blocker.holder, 100)
    match blocker.kind:
        case BlockerKind.SOCKET if blocker.is_connecting:
            return f"trying to connect to {name or 'a server'}, which does not answer"
        case BlockerKind.SOCKET if name:
            return f"waiting on its connection to {name}, where nothing has arrived for {duration(blocker.quiet_s)}"
        case BlockerKind.SOCKET:
            return "waiting on a socket"
        case BlockerKind.FILE:
            return f"waiting for the file {name}" + (f", on {printable(blocker.mount, 300)}" if blocker.mount else "")
        case BlockerKind.FILE_LOCK:
            return f"waiting for the lock {name}, which {holder or 'no process on that node'} holds"
        case BlockerKind.LOCK:
            return f"waiting for the lock `{name}`" + (f", held by {holder}" if holder else "")
        case BlockerKind.PIPE:
            return f"blocked on {'a pipe' if name.startswith('pipe:') else name}"
        case BlockerKind.STDIN:
            return "waiting for an answer on standard input"
        case BlockerKind.CHILD:
            inner = f", which waits for {printable(blocker.child_waits_for, 300)}" if blocker.child_waits_for else ""
            return f"waiting for a child process{f': {name}' if name else ''}{inner}"
        case BlockerKind.QUEUE:
            return "waiting on a queue"
        case BlockerKind.THREAD:
            return f"waiting for {f'its thread {name}' if name else 'an event or a result from another thread'}"
        case BlockerKind.STORE:
            return f"waiting for {f'the key `{name}`' if name else 'a key'} in a torch.distributed store"
        case BlockerKind.SLEEP:
            return "sleeping"
        case BlockerKind.DEBUGGER:
            return "stopped in a debugger"
    return "waiting"
