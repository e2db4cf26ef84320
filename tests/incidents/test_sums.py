"""Lost time, filters and sums."""

import random
import time

import pytest

from stallwatch.incidents.filters import BadFilter, Filter
from stallwatch.incidents.lost_time import lost_time
from stallwatch.incidents.rows import row_of
from stallwatch.incidents.sums import By, summarise, total
from tests.support.history import DAY, HOUR, MARKUP, record


def rows_of(*records):
    return Filter().apply(map(row_of, records), time.time())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (60, 10, 0, 600, True)),
        ({"restarted_at": 100, "resumed_at": 145}, (60, 40, 45, 675, True)),
        ({"restarted_at": 100}, (60, 40, 0, 630, False)),
        ({"restarted_at": 5000, "resumed_at": 5040}, (60, 10, 0, 600, True)),  # it had given up its GPUs
        ({"status": "resolved", "resolved_at": 92, "resumed_at": 90}, (60, 30, 0, 90, True)),
        ({"moved_on_at": 62, "ended_at": 3000, "restarted_at": 3010, "resumed_at": 3020}, (60, 2, 0, 62, True)),
        ({"ended_at": 900}, (60, 840, 0, 900, True)),  # no estimate is below what was lost
        ({"cause": "exited"}, (60, 10, 0, 70, True)),
        ({"cause": "exited", "ended_at": 60, "restarted_at": 59, "resumed_at": 80}, (60, 0, 20, 80, True)),
        ({"ended_at": 600, "ended_at_estimated": True, "last_seen_at": 180}, (60, 120, 0, 600, False)),
        ({"ended_at": None, "timeout_left_s": None}, (60, 0, 0, None, False)),
        ({"began_at": None, "detected_at": None}, (0, 0, 0, None, False)),
    ],
)
def test_lost_time_and_its_estimate(changes, expected):
    assert lost_time(record(**changes)) == expected


def test_a_hang_counts_up_only_while_somebody_still_sees_it():
    seen, unseen = rows_of(record(HOUR, ended_at=None, last_seen_at=HOUR - 30), record(HOUR, ended_at=None))
    assert (seen.state, seen.lost.total_s) == ("open", pytest.approx(HOUR, abs=60))
    assert (unseen.state, unseen.lost.total_s) == ("unknown", 60)


@pytest.mark.parametrize("by", By)
def test_every_grouping_adds_up_to_the_same_total(by):
    chance = random.Random(19)

    def some():
        culprits = [{"rank": x, "host": chance.choice(["a", "b", "c", None])} for x in range(chance.randrange(4))]
        names = {key: chance.choice(["x", "y", None]) for key in ("team", "fingerprint", "namespace")}
        times = {
            key: chance.choice([None, chance.randrange(500)]) for key in ("ended_at", "restarted_at", "resumed_at")
        }
        return record(culprits=culprits, world_size=chance.randint(1, 64), **names, **times)

    rows = rows_of(*(some() for _ in range(200)))
    sums = summarise(rows, by)
    assert sum(each["lost_gpu_s"] for each in sums) == pytest.approx(total(rows)["lost_gpu_s"], abs=1)
    assert all(min(row.lost[:3]) >= 0 and row.timeout_estimate_s >= row.lost.total_s for row in rows)


def test_incidents_with_one_fingerprint_are_one_bug():
    records = record(9 * DAY), record(DAY, fingerprint=None), record(HOUR, job="other")
    bug, unknown = summarise(rows_of(*records), By.BUG)
    assert (bug["incidents"], bug["jobs"], bug["place"]) == (2, ["other", "sft"], "train.py:25 in step")
    assert [bug["first_seen"], bug["last_seen"]] == [each.to_json()["detected_at"] for each in records[::2]]
    assert (unknown["bug"], unknown["summary"]) == (None, None)


def test_the_runs_of_one_slurm_job_are_one_job():
    rows = rows_of(record(job="sft-17", slurm_job="17"), record(job="sft-18", slurm_job="18"), record(job="gpt-2"))
    assert [(each["job"], each["incidents"]) for each in summarise(rows, By.JOB)] == [("sft", 2), ("gpt-2", 1)]
    assert [len(Filter(job=name).apply(rows, 0)) for name in ("sft", "sft-17")] == [2, 1]


def test_the_node_with_the_most_faults_of_its_own_comes_first():
    of_code = [{"reason": "exception"}, {"reason": "gil_held"}, {"cause": "mismatch"}, {"cause": "exited"}]
    records = [record(node="bystander", job=f"j{n}", world_size=512, **x) for n, x in enumerate(of_code)]
    records += [record(node="often") for _ in range(3)] + [record(node="candidate", undecided=True)]
    records += [record(node="twice", job="a", cause="lost"), record(node="twice", job="b", reason="signal")]
    records += [record(culprits=[{"rank": rank, "host": f"all{rank}"} for rank in range(5)])]
    sums = summarise(rows_of(*records), By.NODE)
    found = [(each["node"], each["against_node"], each["against_node_jobs"]) for each in sums]
    assert found[:3] == [("often", 3, 1), ("twice", 2, 2), ("bystander", 0, 0)]
    assert not any(against for _, against, _ in found[3:])
    assert "candidate" not in [node for node, *_ in found]


@pytest.mark.parametrize(
    ("given", "matches"),
    [
        ({"job": " sft "}, [0]),
        ({"job": "s.*"}, []),
        ({"job": "' OR 1=1 --"}, []),
        ({"job": MARKUP}, [1]),
        ({"node": "GPU-02"}, [1]),
        ({"cause": "Stalled"}, [0, 1]),
        ({"cause": "gpu_fault"}, [1]),
        ({"since": "1.5d"}, [1]),
        ({"team": "unknown"}, [0]),
        ({"search": "VISION train.py"}, [1]),
        ({"search": "%"}, [1]),
        ({"bug": "AAAAAAAAAAAA", "since": "7d"}, [0, 1]),
    ],
)
def test_filters_take_text_as_text(given, matches):
    rows = rows_of(record(2 * DAY), record(HOUR, "gpu-02", job=MARKUP, reason="gpu_fault", team="vision"))
    assert Filter.parse(given).apply(rows, time.time()) == [rows[index] for index in matches]


@pytest.mark.parametrize("given", [{"since": "last week"}, {"since": "-1"}, {"cause": "hang"}, {"job": "x" * 401}])
def test_a_bad_filter_is_named(given):
    with pytest.raises(BadFilter, match=f"^{next(iter(given))}"):
        Filter.parse(given)
