"""Every released message, field, service and method is still there, unchanged. Additions are fine."""

import re

import pytest
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from stallwatch.wire.v1 import stallwatch_pb2
from tests.release.released import FROZEN


def released():
    """Its declarations, one string each. The file has nothing nested, so no compiler is needed."""
    text = re.sub(r"//.*", "", (FROZEN / "stallwatch.proto").read_text())
    found = set(re.findall(r"^(syntax .*|package .*);", text, re.MULTILINE))
    for kind, name, body in re.findall(r"(message|service) (\w+) \{(.*?)\}", text, re.DOTALL):
        found |= {f"{kind} {name}", *(f"{name}: {each.strip()}" for each in body.split(";")[:-1])}
    assert len(found) == text.count(";") + text.count("{")
    return found


def declarations(file):
    """The same, from a descriptor."""

    def short(name, is_stream=False):
        return "stream " * is_stream + name.removeprefix(f".{file.package}.")

    found = {f'syntax = "{file.syntax}"', f"package {file.package}"}
    for message in file.message_type:
        found.add(f"message {message.name}")
        for field in message.field:
            label = "repeated " * (field.label == field.LABEL_REPEATED) + "oneof " * field.HasField("oneof_index")
            kind = short(field.type_name) or field.Type.Name(field.type).removeprefix("TYPE_").lower()
            found.add(f"{message.name}: {label}{kind} {field.name} = {field.number}")
    for service in file.service:
        found.add(f"service {service.name}")
        for rpc in service.method:
            takes, gives = short(rpc.input_type, rpc.client_streaming), short(rpc.output_type, rpc.server_streaming)
            found.add(f"{service.name}: rpc {rpc.name}({takes}) returns ({gives})")
    return found


@pytest.fixture
def today():
    return FileDescriptorProto.FromString(stallwatch_pb2.DESCRIPTOR.serialized_pb)


def named(items, name):
    return next(each for each in items if each.name == name)


def test_all_that_was_released_is_unchanged(today):
    assert sorted(released() - declarations(today)) == []


def test_an_addition_is_no_change(today):
    named(today.message_type, "Hello").field.add(name="more", number=999, type=FieldDescriptorProto.TYPE_BOOL)
    today.message_type.add(name="More")
    assert released() < declarations(today)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("name", "place"),
        ("number", 999),
        ("type", FieldDescriptorProto.TYPE_INT64),
        ("label", FieldDescriptorProto.LABEL_REPEATED),
        ("oneof_index", 0),
    ],
)
def test_a_changed_field_is_noticed(today, part, value):
    setattr(named(named(today.message_type, "Hello").field, "rank"), part, value)
    assert "Hello: sint64 rank = 2" in released() - declarations(today)


def test_a_changed_method_and_a_removed_message_are_noticed(today):
    named(named(today.service, "Agent").method, "Attach").server_streaming = False
    today.message_type.remove(named(today.message_type, "Abort"))
    lost = released() - declarations(today)
    assert {"Agent: rpc Attach(stream FromHook) returns (stream ToHook)", "message Abort"} <= lost
