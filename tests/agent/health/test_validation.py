import json
import select
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.agent.health.syntax import syntax_fault
from stallwatch.agent.health.worker import validate
from tests.agent.health.rig import SCHEMA

quick = settings(derandomize=True, deadline=None, database=None, max_examples=150)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
documents = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6)


@pytest.mark.parametrize(
    ("output", "result", "path"),
    [
        (' {"confidence": 1, "note": "NaN"}\r\n', "passed", ""),
        ('{"confidence": NaN}', "non_finite", "$.confidence"),
        ('{"confidence": NaN, "confidence": 1}', "non_finite", "$.confidence"),
        ('{"a": [1, {"b c": -Infinity}]}', "non_finite", '$.a[1]["b c"]'),
        ('{"confidence": nan }', "non_finite", "$.confidence"),
        ('{"confidence": 1e999}', "non_finite", "$.confidence"),
        ("", "truncated", "$"),
        ('{"a": [1, 2], "b": "cut her', "truncated", "$.b"),
        ('{"confidence": 0.', "truncated", "$.confidence"),
        ('{"confidence": \0\0\0', "not_json", "$.confidence"),
        ('{"confidence": 1,}', "not_json", "$"),
        ('{"confidence": 1} Hope that helps!', "not_json", "$"),
        ("Nan bread is no number", "not_json", "$"),
        ('{"confidence": 2}', "schema", "$.confidence"),
        ("{}", "schema", "$.confidence"),
        ("[]", "schema", "$"),
        pytest.param("[" * 100_000, "too_large", "$" + "[0]" * 64, id="deep"),
        pytest.param("9" * 100_000, "too_large", "$", id="long number"),
    ],
)
def test_each_kind_of_failure_has_its_path(output, result, path):
    outcome = validate(json.dumps(SCHEMA), output)
    assert (outcome.result, outcome.path) == (result, path)


@pytest.mark.parametrize("schema", [{"enum": ["a"]}, {"type": "number"}, {"anyOf": [{"maxLength": 1}]}, {"not": {}}])
def test_only_the_excerpt_quotes_the_output(schema):
    outcome = validate(json.dumps(schema), '"secret"')
    assert "secret" in outcome.excerpt
    assert "secret" not in outcome.detail


@pytest.mark.parametrize("schema", ['{"type": "nmber"}', '{"$ref": "#"}', '{"pattern": "("}', "{", "7"])
def test_a_bad_schema_is_the_probes_fault(schema):
    outcome = validate(schema, '"text"')
    assert outcome.result == "probe_error"
    assert "its schema" in outcome.detail


def test_only_local_references_are_followed(tmp_path):
    assert validate('{"$defs": {"n": {"type": "number"}}, "$ref": "#/$defs/n"}', '"x"').result == "schema"
    (tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for uri in (f"http://127.0.0.1:{server.getsockname()[1]}/any.json", (tmp_path / "any.json").as_uri()):
            assert "never fetched" in validate(json.dumps({"$ref": uri, "$schema": uri}), "1").detail
        assert not select.select([server], [], [], 0)[0]


def test_one_schema_cannot_define_anothers_reference():
    assert validate('{"$id": "urn:shared", "type": "number"}', "1").result == "passed"
    assert validate('{"$ref": "urn:shared"}', "1").result == "probe_error"


@quick
@given(documents, st.booleans(), st.sampled_from([None, 1]))
def test_json_passes_and_every_cut_of_it_is_truncated(document, ascii_only, indent):
    text = json.dumps([document], ensure_ascii=ascii_only, indent=indent)
    assert syntax_fault(text) is None
    assert {syntax_fault(text[:end]).result for end in range(len(text))} == {"truncated"}


@quick
@given(documents, st.integers(0, 200), st.text('{}[]",:\\ -0.1utn\n', max_size=2), st.integers(0, 2))
def test_it_agrees_with_pythons_parser_on_damaged_json(document, position, inserted, removed):
    text = json.dumps(document)
    position %= len(text)
    text = text[:position] + inserted + text[position + removed :]
    try:
        json.dumps(json.loads(text), allow_nan=False)
    except ValueError:
        assert syntax_fault(text) is not None
    else:
        assert syntax_fault(text) is None
