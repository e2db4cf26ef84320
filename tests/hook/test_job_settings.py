"""The settings that a job gives itself."""

import re
from pathlib import Path

import pytest

from stallwatch.hook.job_settings import JobSettings, read


def test_they_are_read_as_people_type_them():
    typed = {"STALLWATCH_STALL_AFTER": " 25M\r", "stallwatch_on_incident": "Abort", "STALLWATCH_WORKER_SERVER": "No"}
    assert read(typed) == JobSettings(1500, "abort", False)
    assert read({"STALLWATCH_STALL_AFTER": "", "STALLWATCH_WORKER_SERVER": "Auto"}) == JobSettings()


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("STALLWATCH_STALL_AFTER", "ten minutes", "expected a duration"),
        ("STALLWATCH_STALL_AFTER", "-5", "more than zero"),
        ("STALLWATCH_STALL_AFTER", "nan", "expected a duration"),
        ("STALLWATCH_STAL_AFTER", "600", "did you mean STALLWATCH_STALL_AFTER?"),
        ("STALLWATCH_ONINCIDENT", "report", "did you mean STALLWATCH_ON_INCIDENT?"),
        ("STALLWATCH_ON_INCIDENT", "off", "expected one of report"),
    ],
)
def test_one_that_cannot_be_read_is_named_and_forbids_an_abort(variable, value, words):
    settings = read({"STALLWATCH_ON_INCIDENT": "abort", variable: value})
    [complaint] = settings.complaints
    assert complaint.startswith(f"{variable}={value} is ignored") and words in complaint
    assert settings.on_incident == "report"


def test_one_that_has_no_bearing_on_an_abort_does_not_forbid_it():
    settings = read({"STALLWATCH_ON_INCIDENT": "abort", "STALLWATCH_WORKER_SERVER": "\x1b[2J"})
    assert (settings.on_incident, len(settings.complaints)) == ("abort", 1)
    assert "\x1b" not in settings.complaints[0]


def test_no_documented_variable_is_taken_for_a_misspelt_one():
    page = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    variables = set(re.findall(r"STALLWATCH_\w+", page))
    assert len(variables) > 30
    assert not [each for each in read(dict.fromkeys(variables, "1")).complaints if "did you mean" in each]
