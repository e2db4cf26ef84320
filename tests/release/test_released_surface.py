"""The released surface, vocabulary and agreed values are all part of today's. freeze.py wrote them down."""

import pytest

from tests.release import live_surface, surface
from tests.release.released import ROOT, frozen
from tests.release.surface import broken

COLLECTORS = [pytest.param(name, x, id=x.__name__) for name, several in surface.COLLECTORS.items() for x in several]


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    return live_surface.collect(tmp_path_factory.mktemp("live"))


def assert_kept(released, today):
    assert not (lost := broken(released, today)), "\n".join(lost)
    # The same check fails without any one of the facts.
    facts = [fact for fact in released if surface.REQUIRES not in fact]
    assert facts
    for fact in facts:
        assert broken(released, today - {fact}) == [f"gone: {fact}"]


@pytest.mark.parametrize(("name", "collect"), COLLECTORS)
def test_the_code_keeps(name, collect):
    assert_kept(set(frozen(name)[collect.__name__]), set(collect(ROOT)))


@pytest.mark.parametrize("section", frozen("live_surface"))
def test_running_processes_keep(live, section):
    assert_kept(set(frozen("live_surface")[section]), set(live[section]))


def test_no_frozen_section_has_lost_its_collector():
    for name, collectors in surface.COLLECTORS.items():
        assert set(frozen(name)) == {collect.__name__ for collect in collectors}


def test_additions_and_fewer_demands_break_nothing():
    assert broken({"run", "run requires a"}, {"run", "run takes b", "walk", "walk requires c"}) == []


def test_a_new_demand_of_something_released_breaks_it():
    assert broken({"run"}, {"run", "run requires a"}) == ["new: run requires a"]
