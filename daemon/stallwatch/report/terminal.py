"""The text that stallwatch prints about an incident or a warning, in a terminal or in a job's log.

Text that came from a job is untrusted, so every line has its control characters escaped.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime

from stallwatch.incidents.record import (
    ActionRecord,
    CulpritRecord,
    IncidentRecord,
    QuoteRecord,
    Revision,
    SideRecord,
    Status,
)
from stallwatch.model.recovery import ActionKind, Outcome
from stallwatch.model.text import counted, duration, listed, printable
from stallwatch.model.vocabulary import Confidence, Reason

MAX_ROWS = 8
MAX_SHORT_ROWS = 3
MAX_TRACEBACK_FRAMES = 8

_CONFIDENCE = {
    Confidence.PROVEN: "proven",
    Confidence.LIKELY: "the culprit is likely, not proven",
    Confidence.UNKNOWN: "no culprit can be named",
}
_WHY_ENDED: dict[str, str] = {
    ActionKind.ABORT: "because on_incident is abort",
    ActionKind.STOP: "which should not be tried again (stop)",
    ActionKind.RETRY: "so that it can be tried again (retry)",
    ActionKind.REPLACE_NODE: "so that it can be tried again without {nodes} (replace_node)",
}
_ENDING_MESSAGES: dict[str, str] = {
    Outcome.STARTED: "ending job {job}, {why}",
    Outcome.DONE: "ended job {job}",
    Outcome.INCOMPLETE: "could not yet end every rank of job {job}",
    Outcome.FAILED: "could not end job {job}",
}


def verdict_text(record: IncidentRecord) -> str:
    """The verdict: what went wrong, who is to blame, and what to do next."""
    return _joined([_headline(record), *_verdict_lines(record)])


def log_verdict_text(record: IncidentRecord, confidence: Confidence | None, nodes: Iterable[str]) -> str:
    """The verdict on a job that is over, from its log."""
    if confidence is None:
        advice = "  A job that hangs prints nothing until its timeout. To catch that: stallwatch run -- YOUR COMMAND"
        return _joined([f"{_headline(record)}. Its log has no timeout, crash or exit that stallwatch knows.", advice])
    lines = [f"stallwatch: job {record.job} failed ({_cause(record)}; {_CONFIDENCE[confidence]})"]
    lines += _verdict_lines(record.with_changes(advice=""))
    lines += [f"  Culprit: node {node}" for node in list(nodes)[:MAX_ROWS]]
    return _joined([*lines, f"  Next: {record.advice}"])


def revision_text(record: IncidentRecord) -> str:
    """The verdict of an incident that was diagnosed again, with the verdict that it replaces."""
    replaced = f"  This replaces the earlier verdict on incident {record.id}, {_earlier(record.revisions[-1])}"
    return _joined([_headline(record), *_verdict_lines(record), replaced])


def short_verdict_text(record: IncidentRecord) -> str:
    """The verdict in a few lines, for the end of a job's log."""
    role = "Candidate" if record.undecided else "Culprit"
    lines = [f"stallwatch: job {record.job} ({_cause(record)}): {record.summary}"]
    lines += [f"  {role}: {_culprit(culprit)}" for culprit in record.culprits[:MAX_SHORT_ROWS]]
    if len(record.culprits) > MAX_SHORT_ROWS:
        lines.append(f"  and {counted(len(record.culprits) - MAX_SHORT_ROWS, f'more {role.lower()}')}")
    if record.reason is Reason.BRANCH:  # the line to fix is then not the culprit's own
        lines += [_quote(quote) for quote in record.quotes[:2]]
    if ending := record.ending:
        lines.append(f"  stallwatch ended the job, {_why_ended(record, ending)}.")
    return _joined([*lines, f"  The full verdict is earlier in the job's log, and in incident {record.id}."])


def evidence_text(record: IncidentRecord, folder: str, problem: str = "") -> str:
    """Where the evidence was saved, and what is missing from it. `problem` says why saving failed, if it did."""
    lines = [
        f"  Evidence: {folder}/" + ("" if problem or record.unfinished else " (start with report.html)"),
        f"    Flight Recorder dumps from {record.dumps:,} of {counted(record.world_size, 'rank')}. "
        "A dump is PyTorch's log of a rank's recent collectives.",
        *(f"    no dump from rank {missing.rank}: {missing.reason}" for missing in record.missing_dumps[:MAX_ROWS]),
    ]
    if len(record.missing_dumps) > MAX_ROWS:
        lines.append(f"    no dump from {counted(len(record.missing_dumps) - MAX_ROWS, 'more rank')}")
    if record.dumps_on_nodes:
        how = "" if record.status is Status.SNAPSHOT else f" To collect them: stallwatch incidents fetch {record.id}"
        lines.append(f"    The other ranks' dumps are on their nodes.{how}")
    if problem:
        lines.append(f"    The evidence is incomplete: {problem}")
    return _joined(lines)


def resolved_text(record: IncidentRecord) -> str:
    """Says that the job has recovered."""
    return printable(f"stallwatch: job {record.job} is moving again; incident {record.id} is resolved")


def action_text(record: IncidentRecord, action: ActionRecord) -> str:
    """Says what stallwatch is about to do to the job, or how that turned out."""
    return printable(f"stallwatch: {_action(record, action)} (incident {record.id}){_detail(action)}")


def action_advice(record: IncidentRecord) -> str:
    """What should be done with the job, and why. Empty for a record from before there were actions."""
    attempt = f" This was attempt {record.attempt}." if record.previous_incident else ""
    return f"{record.action}. {record.action_reason}{attempt}" if record.action else ""


def warning_text(kind: str, job: str, message: str) -> str:
    """A warning. `job` is empty if it concerns no single job."""
    return printable(f"stallwatch: warning ({kind}){f' in job {job}' if job else ''}: {message}")


def history_text(record: IncidentRecord) -> str:
    """What happened to an incident and when: its detection, new verdicts, actions, and its end."""
    events: list[tuple[datetime | None, str]] = [
        (record.detected_at, "detected"),
        *((old.replaced_at, f"diagnosed again, replacing the verdict {_earlier(old)}") for old in record.revisions),
        *((action.time, _action(record, action) + _detail(action)) for action in record.actions),
        (record.resolved_at, "resolved: the job is moving again"),
        (record.moved_on_at, "the job is moving again, but the mismatch may have corrupted its data"),
        (record.ended_at, "the job ended (an estimated time)" if record.ended_at_estimated else "the job ended"),
        (record.restarted_at, "the job was started again"),
    ]
    dated = sorted(((time, what) for time, what in events if time), key=lambda event: event[0])
    lines = [f"    {time:%Y-%m-%d %H:%M:%S %Z}  {what}" for time, what in dated]
    return _joined([f"  History of incident {record.id} ({record.status}):", *lines])


def short_place(place: CulpritRecord | SideRecord) -> str:
    """Such as 'train.py:12 in main'. Empty if the place is not known."""
    near = "near " if place.approximate else ""
    return f"{near}{place.file.rpartition('/')[2]}:{place.line} in {place.function}" if place.file else ""


def ranks_label(ranges: str) -> str:
    """'rank 3' for '3', and 'ranks 0-2' for '0-2'."""
    return f"rank {ranges}" if ranges.isdecimal() else f"ranks {ranges}"


def table(rows: list[list[str]], indent: str = "") -> list[str]:
    """The rows as lines with aligned columns. A column that is empty in every row is left out."""
    rows = [[printable(cell, 300) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()
        for row in rows
    ]


def _joined(lines: Iterable[str]) -> str:
    return "\n".join(printable(line) for line in lines)


def _headline(record: IncidentRecord) -> str:
    if record.cause is None:
        return f"stallwatch: job {record.job}: no fault was found"
    state = "cannot continue" if record.proven else "is not moving"
    facts = "; ".join([_cause(record), *_timing(record)])
    return f"stallwatch: job {record.job} {state} ({facts})"


def _cause(verdict: IncidentRecord | Revision) -> str:
    has_reason = verdict.reason not in (None, Reason.UNKNOWN)
    return f"{verdict.cause}, reason: {verdict.reason}" if has_reason else str(verdict.cause)


def _timing(record: IncidentRecord) -> Iterator[str]:
    diagnosed_at = record.revisions[-1].replaced_at if record.revisions else record.detected_at
    seconds = (diagnosed_at - record.began_at).total_seconds() if diagnosed_at and record.began_at else 0.0
    if record.proven:
        yield f"proven {duration(seconds)} after progress stopped" if seconds >= 0.1 else "proven"
    elif seconds:
        yield f"no progress for {duration(seconds)}"
    # The time left was measured at the first verdict, so it would be wrong beside a later one.
    if record.timeout_left_s is not None and not record.revisions:
        yield f"PyTorch would time out in {duration(record.timeout_left_s)}"


def _verdict_lines(record: IncidentRecord) -> Iterator[str]:
    if record.cause is None:
        return
    yield f"  {record.summary}"
    if error := record.exception:
        # Not the heading that Python prints, which log scanners would take for a crash of stallwatch.
        yield "  The exception was raised here (most recent call last):"
        for frame in reversed(error.frames[:MAX_TRACEBACK_FRAMES]):
            yield f"    {frame.file}:{frame.line} in {frame.function}"
        yield f"    {error.type}: {error.message[:500]}"
    if record.group and record.collective:
        yield f"  At collective #{record.collective} of process group {record.group}:"
    elif record.sides:
        yield "  What each rank did:"
    sides = record.sides[:MAX_ROWS]
    yield from table([[ranks_label(x.ranks), x.action, x.arguments, short_place(x)] for x in sides], "    ")
    if len(record.sides) > MAX_ROWS:
        yield f"    and {len(record.sides) - MAX_ROWS:,} more, in the report"
    for quote in record.quotes:
        if quote.function == "":  # a line of a log
            yield from (f"  {quote.claim}:", f"    {quote.file}:{quote.line}: {quote.text}")
        else:
            yield _quote(quote)
    yield from (f"  {note}" for note in record.notes)
    role = "Candidate" if record.undecided else "Culprit"
    yield from (f"  {role}: {_culprit(culprit)}" for culprit in record.culprits[:MAX_ROWS])
    if len(record.culprits) > MAX_ROWS:
        yield f"  and {counted(len(record.culprits) - MAX_ROWS, f'more {role.lower()}')}"
    if record.advice:
        yield f"  Next: {record.advice}"
    if record.action:
        yield f"  Action: {action_advice(record)}"


def _quote(quote: QuoteRecord) -> str:
    return f"  {quote.claim}:  {quote.file.rpartition('/')[2]}:{quote.line}   {quote.text}".rstrip()


def _culprit(culprit: CulpritRecord) -> str:
    text = f"rank {culprit.rank}"
    if where := culprit.pod or culprit.host:
        text += f" on {where}"
    if culprit.file:
        text += f", {'near' if culprit.approximate else 'at'} {culprit.file}:{culprit.line}"
    if (library := culprit.library) and library.file:
        text += f", inside {library.file.rpartition('-packages/')[2]}:{library.line} in {library.function}"
    return text


def _earlier(revision: Revision) -> str:
    return f'"{revision.summary}" ({_cause(revision)})'


def _action(record: IncidentRecord, action: ActionRecord) -> str:
    if action.action in _WHY_ENDED and action.outcome in _ENDING_MESSAGES:
        return _ENDING_MESSAGES[action.outcome].format(job=record.job, why=_why_ended(record, action))
    return f"action {action.action} on job {record.job}: {action.outcome}"


def _why_ended(record: IncidentRecord, action: ActionRecord) -> str:
    return _WHY_ENDED[action.action].format(nodes=listed(record.faulty_nodes))


def _detail(action: ActionRecord) -> str:
    return f". {action.detail}" if action.detail else ""
