"""Sorts files into dumps, logs and the files of an incident, by their contents, and reads each."""

import json
import re
from collections import defaultdict
from pathlib import PurePosixPath

from stallwatch.incidents import files
from stallwatch.incidents.record import IncidentRecord
from stallwatch.incidents.saved import MAX_RECORD_BYTES, CannotRead, parse_record
from stallwatch.postmortem.inputs import Input
from stallwatch.postmortem.logs.reader import LogReader
from stallwatch.postmortem.logs.store import EventStore
from stallwatch.recorder.decode import MAX_DUMP_BYTES
from stallwatch.recorder.folder import DumpLoader

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON_DUMP = re.compile(
    rb'[\xef\xbb\xbf\xfe\xff\s]{0,99}\{\s*"(version|entries|pg_config|pg_status|\w{1,20}_version|nccl_comm_state)"'
)
# Source code and pages hold the words of errors without being logs.
_NO_LOGS = {".py", ".ipynb", ".sh", ".cpp", ".cu", ".h", ".hpp", ".html", ".yaml", ".yml"}
_LOGS = {".log", ".out", ".err", ".txt"}  # an empty one is a rank that printed nothing


class Sources:
    """Everything that was read."""

    def __init__(self, dumps: DumpLoader) -> None:
        self.dumps, self.logs = dumps, EventStore()
        self.has_text = False
        self.skipped: dict[str, str] = {}
        self.incident_files: dict[str, dict[str, bytes]] = defaultdict(dict)  # by folder, for incidents in archives

    def skip(self, name: str, why: str) -> None:
        if self.logs.files[-1:] == [name]:
            self.logs.is_cut_short = True
            self.skipped[name] = f"{why}. Its start was used."
        else:
            self.dumps.skip(name, why)

    def use(self, file: Input) -> None:
        path = PurePosixPath(file.name)
        if path.name in (files.DOCUMENT, files.EVIDENCE):
            limit = MAX_RECORD_BYTES if path.name == files.DOCUMENT else MAX_DUMP_BYTES
            kept = self.incident_files[str(path.parent)]
            if len(self.incident_files) == 1:  # more are refused
                kept[path.name] = file.stream.read(limit + 1)
        elif not file.head and path.suffix not in _LOGS:
            self.skip(file.name, "the file is empty")
        elif _PICKLE.match(file.head) or _JSON_DUMP.match(file.head.replace(b"\0", b"")):
            self.dumps.add(file.name, file.stream, file.size, file.modified_s)
        elif b"\0" in file.head.lstrip(b"\0")[:256]:
            self.skip(file.name, "it is no dump, and no UTF-8 text. If it is a log in UTF-16, save it as UTF-8.")
        elif path.suffix in _NO_LOGS:
            self.skipped[file.name] = f"a {path.suffix} file is not read as a log"
        else:
            self.has_text |= bool(file.head)
            LogReader(file.name, file.stream, self.logs).read()


def record_in(name: str, data: bytes) -> IncidentRecord:
    """Raises CannotRead."""
    if len(data) > MAX_RECORD_BYTES:
        raise CannotRead(f"{name} is larger than {MAX_RECORD_BYTES >> 20} MB")
    try:
        return parse_record(json.loads(data), name)
    except (ValueError, RecursionError) as error:
        raise CannotRead(f"{name} is damaged: it is not JSON ({str(error)[:200]})") from None
