import re
from pathlib import Path

import pytest

from stallwatch.settings.load import SettingsError, load_settings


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
            "s.yaml:2: on_incident: should be 'report' or 'abort', not 'abrot'; did you mean abort?",
        ),
        ("stall_after: -1", "s.yaml:1: stall_after: should be greater than 0"),
        ("stall_after: .nan", "s.yaml:1: stall_after"),
        ("stall_after: yes", "expected a number"),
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
    with pytest.raises(SettingsError, match="--stall-after: stall_after: should be a valid number"):
        load_settings(None, {}, stall_after="soon")


def test_the_variables_that_kubernetes_adds_are_no_mistake():
    added = {"STALLWATCH_SERVICE_HOST": "a", "STALLWATCH_PORT": "tcp://a:1", "STALLWATCH_COORDINATOR_PORT": "tcp://a:1"}
    assert load_settings(None, added) == load_settings(None, {})
