"""Lets grpclib carry bytes that wire.codec has already encoded."""

from typing import Any

from grpclib.encoding.base import CodecBase


class RawCodec(CodecBase):
    """A grpclib codec that passes bytes through unchanged."""

    __content_subtype__ = "proto"

    def encode(self, message: Any, message_type: Any) -> bytes:
        return message if isinstance(message, bytes) else bytes(message.SerializeToString())

    def decode(self, data: bytes, message_type: Any) -> Any:
        return data if message_type is bytes else message_type.FromString(data)
