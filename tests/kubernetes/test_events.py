import asyncio

import pytest

from stallwatch.model.cluster import Workload
from stallwatch.schedulers.kubernetes.api import ApiError
from stallwatch.schedulers.kubernetes.events import MAX_MESSAGE_BYTES, MAX_PODS, EventWriter
from tests.support.kubernetes import ScriptedApi, incident


def announce(document, *replies, first_pod=None):
    api = ScriptedApi(*replies or [{}])

    async def tell():
        writer = EventWriter(api, lambda _: first_pod, retry_after_s=(0, 0, 0))
        writer.on_incident(document)
        await asyncio.gather(*writer.pending)

    asyncio.run(tell())
    return [event for _, _, event in api.calls]


@pytest.mark.parametrize(
    ("replies", "tries", "complains"),
    [
        ([ApiError("down"), ApiError("busy", 429), {}], 3, False),
        ([ApiError("the reply was lost"), ApiError("exists", 409)], 2, False),
        ([ApiError("forbidden", 403)], 1, True),
        ([ApiError("down")], 4, True),
    ],
)
def test_only_passing_trouble_is_tried_again_and_under_one_name(replies, tries, complains, caplog):
    events = announce(incident(), *replies)
    assert len(events) == tries
    assert len({event["metadata"]["name"] for event in events}) == 1
    assert ("no Event for incident" in caplog.text) == complains


def test_a_pod_gets_one_event_for_all_its_culprits_and_few_pods_get_any():
    events = announce(incident(culprits=[{"rank": rank, "pod": f"p{rank // 4}"} for rank in range(400)]))
    assert len(events) == MAX_PODS
    assert "Culprit in this pod: ranks 4-7." in events[1]["message"]


def test_nobody_is_called_a_culprit_where_the_evidence_does_not_decide():
    both = [{"rank": rank, "pod": "p", "file": "a.py", "line": 7 + rank, "function": "f"} for rank in (0, 1)]
    (event,) = announce(incident(undecided=True, culprits=both))
    assert "Suspect in this pod: rank 0, at a.py:7 in f; rank 1, at a.py:8 in f." in event["message"]
    (event,) = announce(incident(culprits=[]), first_pod=Workload("research", "train-0"))
    assert "not known to be at fault" in event["message"]
    assert announce(incident(pod=None)) == []


def test_a_line_that_is_only_nearby_is_marked():
    culprit = {"rank": 0, "pod": "p", "file": "a.py", "line": 7, "function": "f", "approximate": True}
    (event,) = announce(incident(culprits=[culprit]))
    assert "Culprit in this pod: rank 0, near a.py:7 in f." in event["message"]


def test_the_jobs_text_stays_short_plain_text():
    (event,) = announce(incident(pod="p" * 199 + "-" + "q" * 53, summary="\x1b[2J\ud800" + "é" * 5000))
    assert event["message"].isprintable()
    assert len(event["message"].encode()) <= MAX_MESSAGE_BYTES
    assert event["metadata"]["name"].startswith("p" * 199 + ".")
