"""Turns the lines of logs into events, including those that span lines: tracebacks and torchrun's list of failures."""

import builtins
import re
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import IO

from ahocorasick_rs import BytesAhoCorasick, Implementation

from stallwatch.model.collectives import UNKNOWN
from stallwatch.model.frames import Frame
from stallwatch.model.job_log import WAITING, Event, LogLine
from stallwatch.model.job_log import EventKind as Kind
from stallwatch.postmortem.logs import formats
from stallwatch.postmortem.logs.exceptions import NATIVE, exception_in, kind_of, native_exception_in
from stallwatch.postmortem.logs.formats import Fields, recognise, short_host, waited_in
from stallwatch.postmortem.logs.prefixes import Message, messages, time_in, without_colours
from stallwatch.postmortem.logs.scan import Scanner
from stallwatch.postmortem.logs.store import EventStore

MAX_RANKS = 1 << 18  # a higher rank is taken for a garbled line, as the memory grows with it
MAX_QUOTED = 400
_MAX_FRAMES = 40
_MAX_WRITERS = 1024
_FIELD_REACH = 160
_MAX_LINES_WITH_SIZES = 2000  # some scripts print the world size at every step
_FOLLOW_UNCAUGHT_LINES = 1000
_LAST_LINES = 3
_FOLLOW_LINES = 30  # other ranks' lines may come between two lines of a traceback

_TRACEBACK, _ROOT_CAUSE = "Traceback (most recent call last)", "Root Cause (first observed"
_STACK = "Stack trace of the failed collective:"
# An excerpt may have the last line of a traceback without the first.
_UNCAUGHT = ("]: torch.", *(f"]: {name}: " for name in vars(builtins) if name.endswith("Error")))
_OWN_KEYWORDS = (_TRACEBACK, _ROOT_CAUSE, _STACK, "Failures:", "what(): ", "terminated with ", *_UNCAUGHT)
_FRAME = re.compile(r'File "([^"]{1,300})", line (\d{1,9}), in (\S{1,80})')
_STACK_FRAME = re.compile(r"#\d{1,4} (\S{1,80}) from (.{1,300}):(\d{1,9})")
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")
_FAILURE_FIELD = re.compile(
    r"(?<!\S)(?:time +: (?P<time>\d\S{1,30})|host +: (?P<host>\S{1,253})$"
    r"|rank +: (?P<rank>\d{1,6}) \(local_rank: (?P<local_rank>\d{1,6})"
    r"|exitcode +: (?P<status>-?\d{1,6}) \(pid: (?P<pid>\d{1,9}))"
)
_frame = lru_cache(maxsize=4096)(Frame)


@cache
def _keywords(with_sizes: bool) -> BytesAhoCorasick:
    keywords = (x for x in (*formats.KEYWORDS, *_OWN_KEYWORDS) if with_sizes or x not in formats.SIZE_KEYWORDS)
    return BytesAhoCorasick([keyword.encode() for keyword in keywords], implementation=Implementation.DFA)


@dataclass
class _Traceback:
    """A traceback whose last line has not come yet."""

    last_number: int
    fields: Fields
    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_MAX_FRAMES))
    unfinished: int = 1  # more if ranks that have no prefix print theirs at the same time
    is_mixed: bool = False


class LogReader:
    """Reads one log into a store."""

    def __init__(self, name: str, stream: IO[bytes], store: EventStore) -> None:
        self._name, self._store = name, store
        self._scanner = Scanner(stream, _keywords(True), lambda number: number <= self._follow_until)
        self._follow_until = self._failures_until = self._number = self._lines_read = 0
        self._tracebacks: OrderedDict[Hashable, _Traceback] = OrderedDict()
        self._failures: OrderedDict[str, Fields] = OrderedDict()  # the entry of torchrun's list, for each label
        self._stack: tuple[Message, list[Frame]] | None = None
        self._spawned: Fields = {}
        self._has_waited = False

    def read(self) -> None:
        self._store.files.append(self._name)
        for number, line in self._scanner:
            self._number = number
            self._lines_read += 1
            if self._lines_read == _MAX_LINES_WITH_SIZES:
                self._scanner.keywords = _keywords(False)
            if "x across cluster]" in line:
                self._store.folded.add(self._name)
            for message in messages(line):
                if message.body and not (self._read_stack(message) or self._read_failures(message)):
                    self._read_message(message)
        self._end_stack()
        events = self._store.events
        last = events[-1] if events and events[-1].line.file == self._name else None
        if last and last.kind is Kind.EXCEPTION and last.line.number + _LAST_LINES >= self._scanner.number:
            events[-1] = last._replace(is_fatal=True)  # the log ends with it

    def _follow(self, message: Message) -> None:
        lines = _FOLLOW_UNCAUGHT_LINES if message.is_uncaught or self._failures else _FOLLOW_LINES
        self._follow_until = max(self._follow_until, self._number + lines)

    def _read_stack(self, message: Message) -> bool:
        """The Python stack that the watchdog prints after a timeout. Its lines have no prefix."""
        if self._stack and (found := _STACK_FRAME.search(message.body)):
            self._stack[1].append(_frame(found[2], int(found[3]), found[1]))
            self._follow(message)
            if len(self._stack[1]) >= _MAX_FRAMES:
                self._end_stack()
            return True
        if self._stack and message.label == self._stack[0].label:
            self._end_stack()
        if _STACK in message.body:
            self._end_stack()
            self._stack = message, []
            self._follow(message)
        return False

    def _end_stack(self) -> None:
        if self._stack and self._stack[1]:
            self._emit(self._stack[0], {"kind": Kind.COUNTS, "frames": tuple(self._stack[1])})
        self._stack = None

    def _read_failures(self, message: Message) -> bool:
        if self._failures and self._number > self._failures_until:
            self._failures.clear()
        if _ROOT_CAUSE in message.body or message.body.endswith("Failures:"):
            self._failures[message.label] = {"is_root_cause": _ROOT_CAUSE in message.body}
            if len(self._failures) > _MAX_WRITERS:
                self._failures.popitem(last=False)
        elif (entry := self._failures.get(message.label)) and (
            found := _FAILURE_FIELD.search(message.body[:_FIELD_REACH])
        ):
            if found["time"] or found["host"]:
                entry.update({"time_s": time_in(found["time"])} if found["time"] else {"host": found["host"]})
            else:
                entry.update({name: int(text) for name, text in found.groupdict().items() if text})
            if found["status"]:
                self._emit(message, {"kind": Kind.EXIT, **entry})
        else:
            return False
        self._follow(message)
        self._failures_until = self._follow_until
        return True

    def _read_message(self, message: Message) -> None:
        body, writer = message.body, (message.label, message.rank, message.local_rank)
        traceback = self._tracebacks.get(writer)
        if traceback and not message.is_uncaught and self._number > traceback.last_number + _FOLLOW_LINES:
            del self._tracebacks[writer]
            traceback = None
        if spawned := _SPAWNED.search(body):
            self._spawned = {"local_rank": int(spawned[1]), "is_fatal": True}
        elif _TRACEBACK in body:
            self._begin_traceback(message, writer, traceback)
        elif traceback and (frame := _FRAME.search(body)):
            traceback.frames.append(_frame(frame[1], int(frame[2]), frame[3]))
            traceback.last_number = self._number
            self._follow(message)
        elif traceback and (error := exception_in(body, bool(traceback.frames) and not body.startswith(" "))):
            frames = () if traceback.is_mixed else tuple(reversed(traceback.frames))
            self._exception(message, *error, {**traceback.fields, "frames": frames})
            traceback.unfinished -= 1
            if not traceback.unfinished:
                del self._tracebacks[writer]
            if not (self._tracebacks or self._failures or self._stack):
                self._follow_until = self._number
        elif message.is_uncaught and (error := exception_in(body, False)):
            self._exception(message, *error, {})
        elif events := recognise(body):
            is_abort = native_exception_in(body) is not None
            for fields in events:
                self._emit(message, {"error": NATIVE, **fields} if is_abort and fields["kind"] in WAITING else fields)
        elif error := native_exception_in(body):
            self._exception(message, *error, {**waited_in(body), "is_fatal": True})

    def _begin_traceback(self, message: Message, writer: Hashable, unfinished: _Traceback | None) -> None:
        self._follow(message)
        if unfinished and message.rank == message.local_rank == UNKNOWN:
            unfinished.unfinished += 1
            unfinished.is_mixed = True
            return
        fields, self._spawned = self._spawned, {}
        # torchrun repeats the exception of a rank that uses @record. A DataLoader's holds that of its worker.
        entry = self._failures.get(message.label, {})
        if "traceback :" in message.body or (entry and message.body.startswith("  Original Traceback")):
            fields = {"is_fatal": True, **{key: entry[key] for key in entry.keys() & {"rank", "host", "time_s"}}}
        self._tracebacks[writer] = _Traceback(self._number, fields)
        if len(self._tracebacks) > _MAX_WRITERS:
            self._tracebacks.popitem(last=False)

    def _exception(self, message: Message, error: str, text: str, fields: Fields) -> None:
        fields = {"is_fatal": message.is_uncaught, "error": error, **fields}
        frames = fields.get("frames", ())
        if any(frame.function == "launch_agent" for frame in frames):
            fields["launcher"] = 0
        known = [x for x in recognise(message.body) if x["kind"] in (*WAITING, Kind.NAMED_LATE, Kind.EXIT)]
        for each in known:
            self._emit(message, each if each["kind"] not in WAITING else {**fields, **each})
        if all(each["kind"] is Kind.NAMED_LATE for each in known) and (kind := kind_of(error, text)):
            details = {"message": text[:MAX_QUOTED]} if kind is Kind.EXCEPTION else waited_in(text)
            self._emit(message, {**fields, **details, "kind": Kind.TIMEOUT if known else kind})

    def _emit(self, message: Message, fields: Fields) -> None:
        line = LogLine(self._name, self._number, message.text.strip()[:MAX_QUOTED])
        # A collector's stamp may be in another time zone than torch's. Only the kernel has no stamp of its own.
        stamped = message.text if fields["kind"] in (Kind.NODE_FAULT, Kind.OUT_OF_MEMORY) else message.body
        given = {"label": message.label, "host": message.host, "time_s": time_in(stamped)}
        if fields["kind"] is not Kind.NAMED_LATE:
            given |= {"rank": message.rank, "local_rank": message.local_rank}
        fields = given | fields
        if fields.get("group") == "0" and "group_rank" in fields:
            fields["rank"] = fields["group_rank"]  # more reliable than a prefix, which may be another rank's
        fields |= {name: short_host(fields[name]) for name in ("host", "peer") if fields.get(name)}
        event = Event(line=line, **fields)
        if max(event.rank, event.group_rank, event.local_rank, event.world_size - 1) >= MAX_RANKS:
            return
        if event.kind is Kind.TIMEOUT and not self._has_waited:
            self._has_waited = True
            if not event.error and (before := self._scanner.previous_line()):
                text = without_colours(before[1]).strip()[:MAX_QUOTED]
                self._store.last_output[line] = LogLine(self._name, before[0], text)
        self._store.add(event)
