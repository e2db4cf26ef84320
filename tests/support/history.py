"""Made-up past incidents in a state folder."""

import itertools
import json
import os
import shutil
import time

from stallwatch.incidents.files import ID_TIME
from stallwatch.incidents.record import IncidentRecord
from stallwatch.model.incident import timestamp
from tests.release.released import FROZEN

HOUR, DAY = 3600, 86400
MARKUP = "<img src=x onerror=alert(1)>\"'&/..?a=%s#"
_NUMBERS = itertools.count()


def document(age_s=HOUR, node="gpu-01", **changes):
    """A stall on 8 ranks. It is found after 60 s and aborted 10 s later. Each `_at` is in seconds since the fault."""
    began = int(time.time() - age_s)
    fields = {
        "id": f"{time.strftime(ID_TIME, time.gmtime(began))}-{next(_NUMBERS) % 65536:04x}",
        "job": "sft",
        "job_id": "a1",
        "world_size": 8,
        "status": "open",
        "cause": "stalled",
        "reason": "unknown",
        "proven": False,
        "summary": "Ranks 0, 2-7 are waiting for rank 1 in all_reduce #51. Rank 1 has not called it.",
        "culprits": [{"rank": 1, "host": node, "file": "/srv/train.py", "line": 25, "function": "step"}],
        "fingerprint": "aaaaaaaaaaaa",
        "timeout_left_s": 540.0,
        "began_at": 0,
        "detected_at": 60,
        "ended_at": 70,
        **changes,
    }
    return {k: timestamp(began + v) if k.endswith("_at") and v is not None else v for k, v in fields.items()}


def record(*arguments, **changes):
    return IncidentRecord.from_json(document(*arguments, **changes))


def store(state, *arguments, **changes):
    """Returns its id."""
    written = document(*arguments, **changes)
    (folder := state / "incidents" / written["id"]).mkdir(parents=True)
    (folder / "incident.json").write_text(json.dumps(written))
    return written["id"]


def copy_released(state):
    """What the released version wrote, made new enough not to be pruned. Returns the incidents' JSON."""
    shutil.copytree(FROZEN / "state", state, dirs_exist_ok=True)
    for path in state.rglob("*"):
        os.utime(path)
    return [json.loads(file.read_text()) for file in sorted(FROZEN.glob("state/incidents/*/incident.json"))]
