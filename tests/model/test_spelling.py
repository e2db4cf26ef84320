import math

import pytest
from hypothesis import given, settings, strategies

from stallwatch.model.spelling import is_on, parse_duration, parse_switch

SEEDED = settings(derandomize=True, max_examples=200, deadline=None)
UNITS = {"ms": 0.001, "s": 1, "sec": 1, "seconds": 1, "m": 60, "min": 60, "h": 3600, "hours": 3600, "d": 86400}
SPACES = strategies.sampled_from(["", " ", "\t", "\u00a0", "\r\n"])


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), ("25m", 1500), ("1.5h", 5400), ("7d", 604800), ("1h 30m", 5400), (".5S", 0.5), ("0", 0)],
)
def test_a_duration(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "soon", "m", "1h30", "1,5h", "5 months", "-5m", "5m-", "nan", "inf", "1e999", "1..5s", "9" * 70 + "s"]
)
def test_what_is_no_duration_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="such as 90, 90s, 25m"):
        parse_duration(text)


@SEEDED
@given(
    strategies.lists(
        strategies.tuples(strategies.integers(0, 9999), SPACES, strategies.sampled_from(sorted(UNITS))),
        min_size=1,
        max_size=3,
    ),
    SPACES,
    strategies.sampled_from([str.lower, str.upper, str.title]),
)
def test_a_duration_is_the_sum_of_its_parts_however_it_is_typed(parts, gap, case):
    text = gap + gap.join(f"{quarters / 4}{space}{case(unit)}" for quarters, space, unit in parts) + gap
    assert parse_duration(text) == pytest.approx(sum(quarters / 4 * UNITS[unit] for quarters, _, unit in parts))


@SEEDED
@given(strategies.text("0123456789.+-_e smhdnaif\u0663\u00b2", max_size=8) | strategies.text())
def test_any_text_is_a_finite_duration_or_is_refused(text):
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        assert str(error).startswith("expected a duration")
    else:
        assert math.isfinite(seconds)


@SEEDED
@given(strategies.sampled_from(["1", "true", "yes", "on", "0", "false", "no", "off"]), SPACES, strategies.randoms())
def test_a_switch_in_any_letter_case(word, space, random):
    text = space + "".join(random.choice([letter, letter.upper()]) for letter in word) + space
    assert parse_switch(text) is is_on(text) is (word in ("1", "true", "yes", "on"))


@pytest.mark.parametrize("text", ["", "2", "ture", "enabled", "on off"])
def test_what_is_no_switch_is_refused_and_turns_nothing_on(text):
    with pytest.raises(ValueError, match="expected 1, true, yes, on"):
        parse_switch(text)
    assert not is_on(text)
    assert not is_on(None)
