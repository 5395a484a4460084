"""Messages as bytes.

A TCP connection opens with a preamble each way, in the clear: "CAKE", a 2-byte version, and the
16 bytes that name the stage wanted, all zero for the worker itself. Then comes TLS, and inside it
frames: a 4-byte big-endian length, and msgpack of [class name, fields].
"""

import struct
from functools import cache
from typing import Any

import msgpack
from pydantic import TypeAdapter, ValidationError

from cake.wire import stages  # noqa: F401, which adds to Message's subclasses
from cake.wire.messages import VERSION, Message

MAX_FRAME = 256 << 20  # enough to list every tensor of the largest checkpoint for one stage
WORKER = bytes(16)
PREAMBLE = struct.Struct(">4sH16s")
_MAGIC = b"CAKE"


class ProtocolError(Exception):
    """The peer sent something that it should not have."""


def preamble(stage: bytes) -> bytes:
    return PREAMBLE.pack(_MAGIC, VERSION, stage)


def read_preamble(data: bytes) -> bytes:
    magic, version, stage = PREAMBLE.unpack(data)
    if magic != _MAGIC:
        raise ProtocolError("the peer does not speak cake's protocol")
    if version != VERSION:
        raise ProtocolError(
            f"the peer speaks protocol version {version} and this node speaks {VERSION}; "
            "run the same version of cake on both"
        )
    return bytes(stage)


@cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter({kind.__name__: kind for kind in Message.__subclasses__()}[name])


def encode(message: Message) -> bytes:
    name = type(message).__name__
    body: bytes = msgpack.packb((name, _adapter(name).dump_python(message)))
    return len(body).to_bytes(4, "big") + body


class Decoder:
    """Bytes in, messages out. A frame's size is checked before any of it is kept."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes | bytearray) -> None:
        self._buffer += data

    def next(self) -> Message | None:
        if len(self._buffer) < 4:
            return None
        size = int.from_bytes(self._buffer[:4], "big")
        if size > MAX_FRAME:
            raise ProtocolError(f"a frame of {size} bytes is over the limit of {MAX_FRAME}")
        if len(self._buffer) < 4 + size:
            return None
        body, self._buffer = memoryview(self._buffer)[4 : 4 + size], self._buffer[4 + size :]
        return _decode(body)


def _decode(body: memoryview) -> Message:
    """Errors never quote the frame, which may hold a prompt."""
    try:
        name, fields = msgpack.unpackb(body, use_list=False)
        message: Message = _adapter(name).validate_python(fields)
    except ValidationError as error:
        raise ProtocolError(
            f"a {name} message has a bad field {error.errors()[0]['loc']}"
        ) from None
    except (ValueError, TypeError, KeyError, msgpack.UnpackException):
        raise ProtocolError("a frame does not hold a known message") from None
    return message
