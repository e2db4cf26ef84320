import contextlib
import dataclasses
import types
import typing
from enum import Enum

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as some

from stallwatch.model.cluster import Answer, Digest, Dump, FromAgent, ToAgent
from stallwatch.model.collectives import Group
from stallwatch.model.evidence import SavedEvidence
from stallwatch.model.heartbeat import FromHook, InspectRank, ToHook
from stallwatch.model.ranks import Members
from stallwatch.model.vocabulary import Phase
from stallwatch.wire import codec
from stallwatch.wire.v1 import stallwatch_pb2

OUTERMOST = (FromHook, ToHook, FromAgent, ToAgent, SavedEvidence)
quick = settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
_PLAIN = {
    int: some.integers(-(1 << 63), (1 << 63) - 1),
    float: some.floats(allow_nan=False, allow_infinity=False),
    bool: some.booleans(),
    bytes: some.binary(max_size=8),
    str: some.text("aé\n", max_size=4),
    Members: some.lists(some.integers(0, 99), unique=True, max_size=8).map(Members.of),
}


def values(hint):
    if hint in _PLAIN:
        return _PLAIN[hint]
    if isinstance(hint, types.UnionType):
        return some.none() | values(typing.get_args(hint)[0])
    if typing.get_origin(hint) is tuple:
        return some.lists(values(typing.get_args(hint)[0]), max_size=2).map(tuple)
    if issubclass(hint, Enum):
        return some.sampled_from(hint)
    return some.builds(hint, **{name: values(each) for name, each in typing.get_type_hints(hint).items()})


@pytest.mark.parametrize("kind", OUTERMOST)
@quick
@given(data=some.data())
def test_a_value_comes_back_and_a_damaged_one_is_read_or_refused(kind, data):
    value = data.draw(values(kind))
    encoded = codec.encode(value)
    assert codec.decode(kind, encoded) == value
    at, junk = data.draw(some.integers(0, len(encoded))), data.draw(some.binary(max_size=4))
    for max_parts in (None, 1 + len(encoded) // 3):
        with contextlib.suppress(codec.BadMessage):
            assert isinstance(codec.decode(kind, encoded[:at] + junk + encoded[at + 1 :], max_parts), kind)


def test_the_proto_and_the_model_have_the_same_fields():
    seen, queue = set(), list(OUTERMOST)
    while queue:
        hint = queue.pop()
        queue += typing.get_args(hint)
        if isinstance(hint, type) and hint not in seen and hasattr(stallwatch_pb2, codec.message_name(hint)):
            seen.add(hint)
            hints = typing.get_type_hints(hint)
            on_wire = {field.name for field in getattr(stallwatch_pb2, codec.message_name(hint)).DESCRIPTOR.fields} - {
                "table"
            }
            assert on_wire == {codec.wire_name(*item) for item in hints.items()}, hint
            queue += hints.values()
    assert set(map(codec.message_name, seen)) | {"Stack"} == {*stallwatch_pb2.DESCRIPTOR.message_types_by_name.keys()}


def test_a_decoded_value_is_frozen():
    decoded = codec.decode(ToHook, codec.encode(ToHook(InspectRank(id=1))))
    with pytest.raises(dataclasses.FrozenInstanceError):
        decoded.inspect.id = 2


def test_parts_are_limited_at_any_depth_and_bytes_are_one_part():
    large = FromAgent(answer=Answer(dumps=(Dump(1, bytes(1 << 20)),)))
    assert codec.decode(FromAgent, codec.encode(large), max_parts=10) == large
    group = Group("0", "gloo", Members.of([0]))
    scattered = Group("0", "gloo", Members.of(n * n for n in range(1000)))
    for answer in (
        Answer(dumps=(Dump(0),) * 500),
        Answer(digests=(Digest(group, (1,) * 500, ()),)),
        Answer(digests=(Digest(scattered, (), ()),)),
    ):
        with pytest.raises(codec.BadMessage, match="more than 100 parts"):
            codec.decode(FromAgent, codec.encode(FromAgent(answer=answer)), max_parts=100)


def test_a_number_that_is_not_finite_is_refused():
    with pytest.raises(codec.BadMessage, match="not finite"):
        codec.decode(ToAgent, codec.encode(ToAgent(report_gap_s=float("nan"))))


def test_a_word_of_a_later_version_decodes_as_unknown():
    data = stallwatch_pb2.FromHook(heartbeat={"phase": "dancing", "generation": 3}).SerializeToString()
    beat = codec.decode(FromHook, data).heartbeat
    assert (beat.phase, beat.generation) == (Phase.UNKNOWN, 3)
