import contextlib
import functools
import re
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies
from typer.testing import CliRunner

from stallwatch.cli.app import app
from stallwatch.settings.load import SettingsError, keys, load_settings, variable_name


def load(tmp_path, text, environment=None, **flags):
    path = tmp_path / "s.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(path, environment or {}, **flags)


def test_flags_win_over_variables_and_variables_over_the_file(tmp_path):
    variables = {"STALLWATCH_STALL_AFTER": "2", "STALLWATCH_NODE": "b", "STALLWATCH_GPU_INTERVAL": "3"}
    settings = load(tmp_path, "stall_after: 1\nnode: a\nstate_dir: /x\ngpu: {enabled: no}", variables, node="c")
    assert (settings.state_dir, settings.stall_after, settings.node) == (Path("/x"), 2, "c")
    assert (settings.gpu.enabled, settings.gpu.interval) == (False, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    settings = load(tmp_path, "Stall-After: '90'\r\nON_INCIDENT: Abort\r\ngpu:\r\n".encode(encoding))
    assert (settings.stall_after, settings.on_incident) == (90, "abort")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node: a\nstal_after: 3", "s.yaml:2: unknown setting 'stal_after'; did you mean stall_after?"),
        ("gpu:\n  intervall: 3", "s.yaml:2: unknown setting 'intervall'; did you mean interval?"),
        (
            "\non_incident: abrot",
            "s.yaml:2: on_incident: should be 'report', 'abort' or 'recover', not 'abrot'; did you mean abort?",
        ),
        ("stall_after: -1", "s.yaml:1: stall_after: should be greater than 0"),
        ("stall_after: .nan", "s.yaml:1: stall_after"),
        ("stall_after: yes", "s.yaml:1: stall_after: expected a duration, such as 90, 90s, 25m, 1.5h or 7d, not 'yes'"),
        ("max_state_mb: yes", "s.yaml:1: max_state_mb: should be a valid number"),
        ("gpu:\n  interval: 6m", "s.yaml:2: gpu.interval: should be less than or equal to 300"),
        ("gpu: {interval: true}", "gpu.interval: expected a duration"),
        (
            "insecure: Ture",
            "insecure: expected true or false (or yes, no, on, off, 1, 0), not 'Ture'; did you mean true?",
        ),
        ("webhook_format: slak", "not 'slak'; did you mean slack?"),
        ("on_incident: off", "not 'off'"),
        ("\nstate_dir: ~nosuchuser/x", "s.yaml:2: state_dir: expected ~ to name a user"),
        ("kubernetes: {credentials: ~nosuchuser}", "kubernetes.credentials: expected ~ to name a user"),
        ('state_dir: "a\\0"', "cannot hold a NUL"),
        ("\ninsecure: !!bool maybe", "s.yaml:2: not valid YAML: 'maybe' is not of the type"),
        ("stall_after: !!int ''", "s.yaml:1: not valid YAML"),
        ("node: !!timestamp soon", "s.yaml:1: not valid YAML"),
        ("checks: {endpoints: [{body: {a: !!bool maybe}}]}", "s.yaml:1: not valid YAML: a value in here"),
        ('node: "\\UFFFFFFFF"', "not valid YAML"),
        ('node: "a\\e[2J"', "node: expected UTF-8 text without control characters, not 'a\\x1b[2J'"),
        ("stall_after\u200b: 3", "unknown setting 'stall_after\\u200b'; did you mean stall_after?"),
        ("http: localhost", "s.yaml:1: http: expected HOST:PORT"),
        ("node: a\nnode: b", "s.yaml:2: node is already set at"),
        ("node: [a", "not valid YAML"),
        ("node: !!python/object/apply:os.getpid []", "not valid YAML"),
        (b"node: \xe9", "not valid YAML in UTF-8"),
        ("- a", "expected lines such as"),
        ("a: &x 1\nb: *x", "s.yaml:2: aliases are not supported"),
        pytest.param("node: " + "[" * 5000, "nested more than", id="deep"),
        pytest.param("#" * 300_000, "larger than 256 KB", id="large"),
    ],
)
def test_a_mistake_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load(tmp_path, text)


def test_a_mistake_in_a_variable_or_flag_names_it():
    with pytest.raises(
        SettingsError, match="STALLWATCH_STAL_AFTER: unknown setting; did you mean STALLWATCH_STALL_AFTER"
    ):
        load_settings(None, {"STALLWATCH_STAL_AFTER": "3"})
    with pytest.raises(SettingsError, match="--stall-after: stall_after: expected a duration"):
        load_settings(None, {}, stall_after="soon")


def test_the_variables_that_kubernetes_adds_are_no_mistake():
    added = {"STALLWATCH_SERVICE_HOST": "a", "STALLWATCH_PORT": "tcp://a:1", "STALLWATCH_COORDINATOR_PORT": "tcp://a:1"}
    assert load_settings(None, added) == load_settings(None, {})


def value_of(loaded, key):
    return functools.reduce(getattr, key, loaded)


def in_each_place(tmp_path, key, text):
    """The setting's value when `text` is in the file, and when it is in the variable."""
    in_file = "".join(f"{'  ' * depth}{name}:\n" for depth, name in enumerate(key))[:-1] + f" {text}"
    return [value_of(each, key) for each in (load(tmp_path, in_file), load_settings(None, {variable_name(key): text}))]


DEFAULTS = {key: value_of(load_settings(None, {}), key) for key in keys()}
NOT_SECONDS = [("max_state_mb",), ("max_state_days",), ("checks", "tolerated_failure_rate")]
IN_SECONDS = [("stall_after",), *(key for key, x in DEFAULTS.items() if type(x) is float and key not in NOT_SECONDS)]


@pytest.mark.parametrize("key", IN_SECONDS, ids=".".join)
@pytest.mark.parametrize("text", ["6", "6s", "0.1M", "6000 ms", "06", "6e0"])
def test_every_setting_in_seconds_takes_a_duration(tmp_path, key, text):
    assert in_each_place(tmp_path, key, text) == [6, 6]


@pytest.mark.parametrize(("text", "days"), [("7", 7), ("010", 10), ("7d", 7), ("12h", 0.5)])
def test_a_plain_number_in_max_state_days_is_days(tmp_path, text, days):
    assert in_each_place(tmp_path, ("max_state_days",), text) == [days, days]


@pytest.mark.parametrize("key", [("insecure",), ("gpu", "enabled"), ("checks", "excerpts")], ids=".".join)
def test_a_switch_takes_the_usual_words_in_any_case(tmp_path, key):
    for meaning, words in ((True, "1 true TRUE yEs On"), (False, "0 false False NO oFF")):
        for word in words.split():
            assert in_each_place(tmp_path, key, word) == [meaning, meaning]


@pytest.mark.parametrize("name", ["no", "010", "1.10", "2026-01-01", "größe 1", "a\u200db"])
def test_a_name_stays_as_it_was_typed(tmp_path, name):
    assert in_each_place(tmp_path, ("node",), name) == [name, name]


def test_words_and_an_endpoints_times_as_people_type_them(tmp_path):
    endpoint = "{name: 1, url: 'http://a', schema: {type: object}, every_seconds: 5m, timeout_seconds: 1:30}"
    loaded = load(tmp_path, f"log_level: DEBUG\nwebhook_format: Slack\nchecks: {{endpoints: [{endpoint}]}}")
    (probe,) = loaded.checks.endpoints
    assert (loaded.log_level, loaded.webhook_format) == ("debug", "slack")
    assert (probe.name, probe.every_seconds, probe.timeout_seconds) == ("1", 300, 90)


def test_a_path_may_start_with_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "s.yaml").write_text("state_dir: ~/state")
    assert load_settings(None, {"STALLWATCH_CONFIG": "~/s.yaml"}).state_dir == tmp_path / "state"
    with pytest.raises(SettingsError, match="cannot read ~nosuchuser/s: expected ~ to name a user"):
        load_settings(Path("~nosuchuser/s"), {})


CLEAN = """\
stall_after: 25 min  # a comment
gpu: {interval: 3, enabled: no}
checks:
  endpoints:
    - name: chat
      url: http://a
      schema: {type: object}
      openai:
        model: "MODEL"
        prompt: |
          PROMPT
""".replace("MODEL", "a\u00a0b").replace("PROMPT", "Quoi\u00a0?")


@pytest.mark.parametrize("space", ["\u00a0", "\u202f", "\u3000"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_no_break_space_reads_as_a_space_but_is_kept_inside_a_value(tmp_path, space, encoding):
    loaded = load(tmp_path, CLEAN.replace(" ", space).replace("\n", "\r\n").encode(encoding))
    assert loaded == load(tmp_path, CLEAN)
    chat = loaded.checks.endpoints[0].openai
    assert (loaded.stall_after, chat.model, chat.prompt) == (1500, "a\u00a0b", "Quoi\u00a0?\n")


PIECES = [*"\n\u00a0 :-[]{},'\"~|?#\\", "\n  ", ": ", "1", "0x", "5m", "maybe", "<<", "=", "gpu", "checks", "endpoints"]
PIECES += [f"!!{tag} " for tag in ("bool", "int", "float", "timestamp", "binary", "set", "omap", "map", "seq", "null")]


@settings(derandomize=True, max_examples=250, deadline=None)
@given(strategies.sampled_from(sorted(DEFAULTS)), strategies.lists(strategies.sampled_from(PIECES), max_size=6))
def test_any_value_is_read_or_refused_but_never_crashes(tmp_path_factory, key, pieces):
    with contextlib.suppress(SettingsError):
        in_each_place(tmp_path_factory.getbasetemp(), key, "".join(pieces))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["agent", "--node", "a\x1b[2J"], "--node: node: expected UTF-8 text without control"),
        (["agent", "--node", "a\udcff"], "--node: node: "),
        (["agent", "--coordinator", "a\n:1"], "--coordinator: coordinator: expected UTF-8 text without control"),
        (["probe", "p", "--wait", "soon"], "expected a duration"),
        (["probe", "p", "--wait", "2m"], "should be at most 80s"),
    ],
)
def test_a_bad_flag_stops_the_command(arguments, message):
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, message in result.output, "\x1b[2J" in result.output) == (2, True, False)


def test_flags_as_people_type_them(tmp_path, monkeypatch):
    loaded = load_settings(None, {}, stall_after="25M", on_incident="ABORT")
    assert (loaded.stall_after, loaded.on_incident) == (1500, "abort")
    asked = []
    monkeypatch.setattr("stallwatch.cli.api.call_all", lambda method, path, **options: asked.append(path) or [])
    assert CliRunner().invoke(app, ["probe", "p", "--wait", "1m"]).exit_code == 0
    assert asked == ["/checks/probe?name=p&job=&wait=60.0"]
    (tmp_path / "a.py").touch()
    assert '"runs"' in CliRunner().invoke(app, ["lint", str(tmp_path), "--format", "SARIF"]).output
