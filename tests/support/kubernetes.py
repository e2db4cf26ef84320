"""A scripted API, for what a real server cannot be made to do. tests/deploy has the real one."""

from stallwatch.incidents.record import IncidentRecord

UID = "0b9a7c1e-1111-4222-8333-444455556666"


class ScriptedApi:
    """Gives its replies in turn, and the last one for ever. An exception is raised."""

    def __init__(self, *replies):
        self.replies, self.calls = list(replies), []

    async def call(self, method, path, body=None, headers=None):
        self.calls.append((method, path, body))
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        if isinstance(reply, Exception):
            raise reply
        return reply


def incident(pod="train-1", pod_uid=UID, **changes):
    place = {"file": "/srv/train.py", "line": 25, "function": "step"}
    written = {
        "id": "20261225T051233Z-a1b2",
        "job": "sft",
        "job_id": "a1",
        "namespace": "research",
        "world_size": 8,
        "status": "open",
        "cause": "stalled",
        "reason": "unknown",
        "summary": "Rank 1 has stopped.",
        "culprits": [{"rank": 1, "host": "node-b", "pod": pod, "pod_uid": pod_uid, **place}],
        "proven": False,
        **changes,
    }
    return IncidentRecord.from_json(written)
