"""The messages of torch, NCCL, the launchers, Slurm and the kernel that tell of a failure.

A message is tried only against the formats whose keyword it holds, and the first that fits is taken. A named group of
a pattern fills the event's field of that name.
"""

import re
import signal
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stallwatch.model import driver_lines, xids
from stallwatch.model.collectives import COALESCED, DEFAULT_GROUP, UNKNOWN
from stallwatch.model.hardware import Fault
from stallwatch.model.job_log import EventKind as Kind
from stallwatch.model.vocabulary import Reason
from stallwatch.recorder.names import operation_of

Fields = dict[str, Any]

_N = r"\d{1,9}(?!\d)"
_COUNT = r"-?\d{1,20}"
_HOST = r"[\w.-]{1,253}"
_NUMBERS = {"rank", "pid", "local_rank", "world_size", "group_rank", "position", "enqueued", "completed", "status"}
_MAX_LISTED = 256  # of the ranks, tasks or hosts that one line names
_SIGNALS = {signal.strsignal(number): -number for number in signal.Signals}

_GROUP = re.compile(
    r"\[(?:PG (?:ID \d{1,9} PG )?(?:GUID )?(?P<group>\w{1,64}) ?(?:\((?P<description>[^()]{0,100})\))? {1,2})?"
    rf"Rank (?P<group_rank>{_N})\]"
)
_NCCL2_GROUP = re.compile(rf"\[TC\]\[rank=(?P<group_rank>{_N})\](?:\[name=(?P<group>[^\]]{{1,64}})\])?")
_WORK = re.compile(
    r"Work[A-Z]{4,5}\((?:SeqNum=(?P<position>\d{1,18}), )?OpType=(?P<operation>\w{1,60})"
    r"(?:, NumelIn=(?P<inputs>\d{1,20}), NumelOut=(?P<outputs>\d{1,20}))?"
)
_COUNTS = re.compile(
    rf"[Ll]ast enqueued (?:NCCL )?work: (?P<enqueued>{_COUNT}),.{{0,100}}? "
    rf"last completed (?:NCCL )?work: (?P<completed>{_COUNT})"
)
_WAITED = re.compile(r"(?:ran for|after|waiting|stuck for|monitoredBarrier in) (\d{1,12}) ?(ms|millis|s\b|seconds)")
_NCCL_WRITER = re.compile(rf"(?<![\w.-])(?P<host>{_HOST}):(?P<pid>{_N}):\d{{1,9}} \[\d{{1,3}}\] ")
_SYSLOG_HOST = re.compile(rf"(?<![\w.-])(?P<host>{_HOST}) kernel: ")
_LAUNCHER = re.compile(r"[EWI]\d{4} [\d:.]{8,16} +(\d{1,20}) ")
_ADDRESS = re.compile(r"[\d.]+|.*:.*")


class Format(NamedTuple):
    """One kind of message."""

    kind: Kind
    keywords: tuple[str, ...]
    pattern: re.Pattern[str] | None
    finish: Callable[[Fields, str], list[Fields]] | None


def short_host(host: str) -> str:
    """A host's name without its domain, since each program writes it in its own way."""
    return host.removeprefix("::ffff:") if _ADDRESS.fullmatch(host) else host.partition(".")[0]


def _fields(found: re.Match[str] | None) -> Fields:
    given = found.groupdict().items() if found else ()
    return {name: int(text) if name in _NUMBERS else text for name, text in given if text is not None}


def _listed(text: str) -> Iterator[int]:
    """The numbers of a list such as '1, 4-6'."""
    for first, last in re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", text)[:_MAX_LISTED]:
        yield from range(int(first), int(last or first) + 1)[:_MAX_LISTED]


def _from_backend(fields: Fields, text: str) -> list[Fields]:
    """Adds the group, the operation, the counts and the time waited, wherever the message has them."""
    for pattern in (_GROUP, _NCCL2_GROUP, _WORK, _COUNTS):
        fields = _fields(pattern.search(text)) | fields
    if fields.get("description") == DEFAULT_GROUP:
        fields["group"] = "0"
    if waited := _WAITED.search(text):
        fields["waited_s"] = int(waited[1]) / (1000 if waited[2].startswith("m") else 1)
    for count in fields.keys() & {"enqueued", "completed"}:
        if not 0 <= fields[count] < 1 << 63:  # "none yet" is -1, which some versions print without its sign
            fields[count] = 0
    inputs, outputs = int(fields.pop("inputs", UNKNOWN)), int(fields.pop("outputs", UNKNOWN))
    if name := fields.get("operation"):
        fields["operation"] = COALESCED if "COALESCED" in name else operation_of(name)[0]
        fields["elements"] = outputs if fields["operation"] == "all_gather" else inputs
        if fields["operation"] == "all_gather" and inputs > 0 and outputs % inputs == 0:
            fields["world_size"] = outputs // inputs
    return [fields]


def _dump_signal(fields: Fields, text: str) -> list[Fields]:
    return _from_backend({"is_signaller": "from this local rank" in text}, text)


def _fingerprint(fields: Fields, text: str) -> list[Fields]:
    return [{**fields, "message": re.sub(r",? ?Tensor(DeviceTypes|Dtypes)=.*", "", fields["message"])}]


def _each_late_rank(fields: Fields, text: str) -> list[Fields]:
    return [{"group_rank": rank} for rank in _listed(fields["ranks"])][:_MAX_LISTED]


def _from_nccl(fields: Fields, text: str) -> list[Fields]:
    if "bus" in fields:
        fields["address"] = f"{int(fields.pop('bus'), 16) >> 4:x}"
    return [_fields(_NCCL_WRITER.search(text)) | fields]


def _port_fault(fields: Fields, text: str) -> list[Fields]:
    fault = Fault(Reason.NETWORK, "lost an InfiniBand port", "check the node's links (ibstat)", node_wide=True)
    return _from_nccl({"fault": fault}, text)


def _from_launcher(fields: Fields, text: str) -> list[Fields]:
    if name := fields.pop("signal", None):
        fields["status"] = -getattr(signal.Signals, name, signal.SIGKILL)
    launcher = _LAUNCHER.search(text)
    return [{**fields, "launcher": int(launcher[1]) if launcher else 0}]


def _each_task(fields: Fields, text: str) -> list[Fields]:
    host, tasks, how = fields["host"], list(_listed(fields["tasks"]))[:_MAX_LISTED], fields["how"].strip()
    host = "" if re.search(r"[\[,]", host) else host
    if how.startswith("Out Of Memory"):
        return [{"kind": Kind.OUT_OF_MEMORY, "host": host}]
    status = fields.get("status", _SIGNALS.get(how))
    return [{"host": host, "label": str(task), "status": status} for task in tasks if status]


def _each_host(fields: Fields, text: str) -> list[Fields]:
    hosts = []
    for stem, numbers in re.findall(r"([\w.-]+)(?:\[([\d,-]+)\])?", fields["hosts"]):
        width = len(re.split("[,-]", numbers)[0])
        hosts += [f"{stem}{number:0{width}}" for number in _listed(numbers)] or [stem]
    return [{"host": host} for host in hosts[:_MAX_LISTED]]


def _cancelled(fields: Fields, text: str) -> list[Fields]:
    # The host in this message is only the step's first node, even after the failure of another.
    reason = fields.get("why", "").strip().lower()
    if reason == "task failure":
        return []
    return [{"message": f"Slurm cancelled the job{f' ({reason})' if reason else ''}", "host": "", "label": ""}]


def _from_kernel(fields: Fields, text: str) -> list[Fields]:
    return [_fields(_SYSLOG_HOST.search(text)) | fields]


def _xid(fields: Fields, text: str) -> list[Fields]:
    line = driver_lines.parse(text[text.index("NVRM: ") :])
    if line is None or not (xid := xids.meaning(line.code, line.fatal)).stops_work:
        return []
    domain, bus, device = line.address
    what = f"{xid.what} (Xid {line.code})"
    fault = Fault(Reason.GPU_FAULT, what, xid.action, node_wide=xid.is_nvlink, ends_with_process=not xid.service)
    return _from_kernel({"fault": fault, "address": f"{domain << 16 | bus << 8 | device:x}"}, text)


def _format(
    kind: Kind, keywords: str, pattern: str = "", finish: Callable[[Fields, str], list[Fields]] | None = _from_backend
) -> Format:
    return Format(kind, tuple(keywords.split("|")), re.compile(pattern) if pattern else None, finish)


SIZE_KEYWORDS = ("world size", "world_size", "World size", "World Size", "WORLD_SIZE")
FORMATS = (
    # Legacy NCCL, nccl2 and gloo
    _format(Kind.TIMEOUT, "Watchdog caught collective|milliseconds before timing out"),
    _format(Kind.TIMEOUT, "Operation timed out after|NCCL operation timed out", r"\[TC\]|NCCL operation timed"),
    _format(Kind.TIMEOUT, "Aborting process on rank", r"on rank \d{1,9} due to timeout"),
    _format(Kind.TIMEOUT, "Timed out waiting", r"Timed out waiting \d{1,12}ms for "),
    _format(Kind.TIMEOUT, "Application timeout caused pair closure"),
    _format(
        Kind.DUMP_SIGNAL,
        "dump signal due to|dump signal from|Received a global timeout|Received a timeout sig",
        finish=_dump_signal,
    ),
    _format(Kind.COUNTS, "last enqueued ", r"last enqueued (?:NCCL )?work"),
    _format(Kind.WATCHDOG_STUCK, "watchdog got stuck for|Heartbeat monitor timed out"),
    _format(Kind.DUMPED, "debug info to /", r"debug info to (?P<message>/\S{1,300})"),
    _format(Kind.DUMPED, "preparing to dump debug info|dumping trace on collective failure"),
    _format(Kind.PEER_ERROR, "remote process exited or there was|NCCL communicator was aborted", r"NCCL"),
    _format(Kind.PEER_ERROR, "raised the following async exception|Aborting process on rank", r"\A(?!.*cuda error)"),
    _format(Kind.PEER_ERROR, "Connection closed by peer", r"by peer \[(?P<peer>[\w.:]{1,45})\]"),
    _format(Kind.PEER_ERROR, "Read error [", r"Read error \[(?P<peer>[\w.:]{1,45})\]"),
    _format(
        Kind.MISMATCH,
        "Detected mismatch between collectives",
        rf"Rank (?P<group_rank>{_N}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
        r"(?P<message>.{1,300}?)\)(?:, but|$)",
        _fingerprint,
    ),
    _format(Kind.MISMATCH, "Detected mismatch between collectives|op.preamble.length <=|DDP expects same model across"),
    _format(Kind.NAMED_LATE, "failed to pass monitoredB", r"Ranks? (?P<ranks>[\d, ]{1,999}) failed", _each_late_rank),
    _format(Kind.NAMED_LATE, "but didn't join collective", r"\[(?P<ranks>[\d, ]{1,999})\] finished", _each_late_rank),
    _format(Kind.NAMED_LATE, "are the lagging ranks", r"ranks \[(?P<ranks>[\d, ]{1,999})\] are", _each_late_rank),
    # NCCL. Status 12 and 13 mean that the peer did not answer. The others follow from an earlier error.
    _format(
        Kind.LINK_ERROR,
        "Got completion from peer",
        r"from peer (?P<peer>[\w.:-]{1,253})(?:%\w{1,20})?<\d{1,6}> with (?:status=|error )(?:\w{1,40}\()?1[23]\b",
        _from_nccl,
    ),
    _format(Kind.LINK_CLOSED, "closed by remote peer", r"remote peer (?P<peer>[\w.:-]{1,253})", _from_nccl),
    _format(
        Kind.NODE_FAULT, "async event|async error event|async fatal event", r"port error|catastrophic", _port_fault
    ),
    _format(
        Kind.START, "Bootstrap : Using|Bootstrap: Using", r"Using [\w.-]{1,30}:(?P<address>[\w.:]{1,45})", _from_nccl
    ),
    _format(
        Kind.IDENTITY,
        "- Init COMPLETE|- Init START",
        rf"rank (?P<group_rank>{_N}) nranks (?P<world_size>{_N}) .{{0,60}}?busId (?P<bus>[0-9a-f]{{1,12}})",
        _from_nccl,
    ),
    # torchrun, mp.spawn and DeepSpeed's launcher
    _format(
        Kind.EXIT,
        "failed (exitcode: ",
        rf"exitcode: (?P<status>-?{_N})\) local_rank: (?P<local_rank>{_N}) \(pid: (?P<pid>{_N})",
        _from_launcher,
    ),
    _format(
        Kind.EXIT,
        "ProcessExitedException",
        rf"process (?P<local_rank>{_N}) terminated with (?:signal (?P<signal>SIG[A-Z]+)|exit code (?P<status>{_N}))",
        _from_launcher,
    ),
    _format(Kind.EXIT, "exits with return code = ", rf"return code = (?P<status>-?{_N})", _from_launcher),
    _format(Kind.CLOSED, " closing signal ", rf"Sending process (?P<pid>{_N}) closing", _from_launcher),
    _format(Kind.TOLD_TO_END, "death signal, shutting down", finish=_from_launcher),
    _format(Kind.START, "will restart worker group|Setting OMP_NUM_THREADS environment|Starting elastic_operator"),
    # Slurm
    _format(Kind.NODE_LOST, "error: Node failure on ", r"Node failure on (?P<hosts>[\w.,\[\]-]{1,500})", _each_host),
    _format(
        Kind.TASK_EXIT,
        "srun: error: ",
        r"srun: error: (?P<host>\S{1,253}): tasks? (?P<tasks>[\d,-]{1,500}): "
        rf"(?P<how>Exited with exit code (?P<status>{_N})|[A-Za-z ]{{1,40}})",
        _each_task,
    ),
    _format(
        Kind.TOLD_TO_END, " CANCELLED AT ", r"CANCELLED AT \S{1,30}(?: DUE [Tt][Oo] (?P<why>[\w ]{1,40}))?", _cancelled
    ),
    _format(Kind.OUT_OF_MEMORY, "oom_kill event|oom-kill event", r"Detected \d", None),
    # The kernel
    _format(Kind.OUT_OF_MEMORY, "Killed process ", rf"Killed process (?P<pid>{_N}) \(.{{1,20}}total-vm", _from_kernel),
    _format(Kind.NODE_FAULT, "NVRM: ", finish=_xid),
    _format(Kind.INCIDENT_SAVED, "stallwatch: Evidence: ", r"Evidence: (?P<message>.{1,300})/(?: |$)", None),
    # Many training scripts and frameworks say how large the job is.
    _format(
        Kind.IDENTITY,
        "|".join(SIZE_KEYWORDS),
        r"(?i)\bworld[ _]size['\"]?[ :=]{1,3}(?P<world_size>\d{1,5})\b",
        None,
    ),
)
_BY_KEYWORD = [(keyword, each) for each in FORMATS for keyword in each.keywords]
KEYWORDS = tuple(dict.fromkeys(keyword for keyword, _ in _BY_KEYWORD))


def recognise(text: str) -> list[Fields]:
    """The fields of each event that a message reports."""
    for keyword, each in _BY_KEYWORD:
        if keyword in text:
            found = each.pattern.search(text) if each.pattern else None
            if found or not each.pattern:
                events = each.finish(_fields(found), text) if each.finish else [_fields(found)]
                return [{"kind": each.kind, **fields} for fields in events]
    return []


def waited_in(text: str) -> Fields:
    """The group, the operation and the time waited that any message of a backend gives."""
    return _from_backend({}, text)[0]
