import json
import random

import pytest
from typer.testing import CliRunner

from stallwatch.cli.incidents import incidents
from tests.support.incidents import everything, mismatch
from tests.support.saved import FIRST, HISTORY, SECOND, save


@pytest.fixture
def cli(tmp_path):
    """Fails the test on any exception, where a user would see a traceback."""
    return lambda *words: CliRunner().invoke(incidents, ["--state-dir", str(tmp_path), *words], catch_exceptions=False)


@pytest.fixture
def file(tmp_path):
    save(tmp_path, *mismatch())
    return save(tmp_path, *mismatch(culprit=3), SECOND) / "incident.json"


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


def test_an_empty_folder(cli):
    assert cli().stdout == "No incidents.\n"
    result = cli("show", "last")
    assert (result.exit_code, "no incidents match" in result.stderr) == (1, True)


def test_listing_and_showing(cli, file):
    assert [line.split()[0] for line in cli().stdout.splitlines()] == ["ID", FIRST, SECOND]
    assert "Culprit: rank 3" in cli("show", "last").stdout
    assert "Culprit: rank 0" in cli("show", "A1B2").stdout
    assert "2 incidents match" in cli("show", "2026").stderr


def test_json_is_the_document_as_written(cli, file):
    file.write_text(edited(ticket="T-1")(file.read_text()))
    written = json.loads(file.read_text())
    assert json.loads(cli("show", SECOND, "--json").stdout) == written
    assert json.loads(cli("--json", "show", SECOND).stdout) == written
    assert json.loads(cli("--json").stdout)["incidents"][-1] == written


@pytest.mark.parametrize("flags", [(), ("--markdown",)])
def test_show_has_earlier_verdicts_and_actions(cli, tmp_path, flags):
    save(tmp_path, *mismatch(), **HISTORY)
    shown = cli("show", "last", *flags).stdout
    assert '05:13:03 UTC  diagnosed again, replacing the verdict "Rank 1 is waiting for its data loader."' in shown
    assert "05:13:04 UTC  could not yet end every rank of job" in shown
    assert "The agent on node-b did not answer." in shown


def test_markdown_has_the_evidence_or_says_why_not(cli, file):
    assert ">    8 |     if rank == 0" in cli("show", "last", "--markdown").stdout
    (file.parent / "evidence.binpb").write_bytes(b"\xff" * 9)
    brief = cli("show", "last", "--markdown").stdout
    assert "Culprit: rank 3" in brief
    assert "Only the verdict is shown" in brief
    assert "evidence.binpb" in brief
    assert cli("show", "last", "--markdown", "--json").exit_code == 2


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: "", "it is not JSON"),
        (lambda text: text[:200], "it is not JSON"),
        (lambda text: "[]", "not a JSON object"),
        (lambda text: "[" * 200_000, "nested too deeply"),
        (lambda text: text.replace('"summary"', '"sumary"'), "summary: Field required"),
        (edited(culprits=[3]), "culprits.0: should be an object"),
        (edited(culprits=[{"rank": "3"}]), "culprits.0.rank"),
        (edited(began_at="yesterday"), "began_at"),
        (edited(began_at="2026-12-25T05:12:32"), "needs its zone"),
        (edited(timeout_left_s=float("nan")), "timeout_left_s"),
        (edited(format=2), "from a newer stallwatch"),
    ],
)
def test_a_damaged_document_is_named_and_the_rest_go_on(cli, file, damage, said):
    file.write_text(damage(file.read_text()))
    for flags in ((), ("--json",), ("--markdown",)):
        result = cli("show", "last", *flags)
        assert (result.exit_code, result.stdout) == (2, "")
        assert str(file) in result.stderr
        assert said in result.stderr
    listing = cli()
    assert (listing.exit_code, FIRST in listing.stdout, said in listing.stderr) == (0, True, True)


def test_a_bom_and_crlf_change_nothing(cli, file):
    before = cli("show", "last", "--markdown").stdout
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("show", "last", "--markdown").stdout == before


def test_a_verdict_shows_while_its_dumps_are_coming_in(cli, file):
    file.rename(file.with_name("pending.json"))
    assert "Culprit: rank 3" in cli("show", "last").stdout


def test_odd_characters_are_spelt_out(cli, file):
    file.write_text(edited(job="a\x1b[2J\ud800")(file.read_text()))
    for words in ((), ("show", "last"), ("show", "last", "--markdown")):
        assert r"a\x1b[2J\ud800" in cli(*words).stdout


def slots(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from slots(value[key])


def test_no_edit_gives_a_traceback(cli, tmp_path):
    file = save(tmp_path, *everything(world_size=2)) / "incident.json"
    original, chance, statuses = file.read_text(), random.Random(8), set()
    for _ in range(100):
        document = json.loads(original)
        holder, key = chance.choice(list(slots(document)))
        holder[key] = chance.choice([None, "", "x", -1, 0, 10**400, 1e308, True, [], {}, [None]])
        if chance.random() < 0.3:
            del holder[key]
        file.write_text(json.dumps(document))
        assert cli().exit_code == 0
        statuses |= {cli("show", "last").exit_code, cli("show", "last", "--markdown").exit_code}
    assert statuses == {0, 2}
