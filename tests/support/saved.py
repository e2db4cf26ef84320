"""Made-up incidents, saved as the coordinator saves them."""

import json
from dataclasses import replace

from stallwatch.incidents import files
from stallwatch.incidents.record import IncidentRecord
from stallwatch.wire import saved

FIRST, SECOND = "20261225T051233Z-a1b2", "20261225T061233Z-c3d4"
# The keys of a record that was first diagnosed as a stall, and whose abort did not reach every node.
HISTORY = {
    "began_at": "2026-12-25T05:11:33.000Z",
    "detected_at": "2026-12-25T05:12:33.000Z",
    "revisions": [
        {
            "replaced_at": "2026-12-25T05:13:03.000Z",
            "cause": "stalled",
            "reason": "dataloader",
            "proven": False,
            "summary": "Rank 1 is waiting for its data loader.",
            "culprits": [{"rank": 1}],
        }
    ],
    "actions": [
        {
            "action": "abort",
            "time": "2026-12-25T05:13:04.000Z",
            "outcome": "incomplete",
            "detail": "The agent on node-b did not answer.",
        }
    ],
}


def save(state, incident, evidence, name=FIRST, **keys):
    """Returns the incident's folder. `keys` are added to its JSON."""
    folder = state / files.INCIDENTS / name
    folder.mkdir(parents=True, exist_ok=True)
    written = IncidentRecord.of(replace(incident, id=name)).to_json() | keys
    (folder / files.DOCUMENT).write_text(json.dumps(written, indent=1) + "\n")
    (folder / files.EVIDENCE).write_bytes(saved.pack(evidence))
    return folder
