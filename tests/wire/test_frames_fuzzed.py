"""Whatever arrives is a message or a ProtocolError, within bounded memory."""

import tracemalloc
from contextlib import suppress
from dataclasses import fields

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.wire import frames
from cake.wire.messages import Advert, Command, Message, Ping

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats()
VALUES = st.recursive(
    SCALARS | st.text(max_size=4) | st.binary(max_size=4) | st.just(msgpack.ExtType(1, b"x")),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=4,
)
SAMPLES = [
    Ping(7, b"ballast"),
    Advert("w", "attic", 10128, (("cpu", 1 << 33, 0.5, "numba"),), "host", "Linux"),
    Command("load", {"id": "m", "context": 4096}),
]


def decode(body):
    decoder = frames.Decoder()
    decoder.feed(len(body).to_bytes(4, "big") + body)
    return decoder.next()


@settings(max_examples=300)
@given(st.sampled_from(Message.__subclasses__()), st.data())
def test_any_values_in_any_message(kind, data):
    values = {field.name: data.draw(VALUES) for field in fields(kind)}
    with suppress(frames.ProtocolError):
        message = decode(msgpack.packb((kind.__name__, values)))
        assert type(message) is kind


@pytest.mark.parametrize("message", SAMPLES)
def test_every_change_of_one_byte_and_every_cut(message):
    body = frames.encode(message)[4:]
    assert decode(body) == message
    for index in range(len(body)):
        with pytest.raises(frames.ProtocolError):
            decode(body[:index])
        for value in range(256):
            with suppress(frames.ProtocolError):
                changed = decode(body[:index] + bytes([value]) + body[index + 1 :])
                assert isinstance(changed, Message)


@pytest.mark.parametrize(
    "body",
    [
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\x92\xd7\xff" + b"\xff" * 9,
    ],
    ids=["deep", "long array", "long map", "long bytes", "bad timestamp"],
)
def test_a_small_frame_cannot_take_much_memory(body):
    tracemalloc.start()
    try:
        with pytest.raises(frames.ProtocolError):
            decode(body)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


@given(st.binary(min_size=22, max_size=22), st.integers(0, 6))
def test_any_preamble(junk, kept):
    data = frames.preamble(frames.WORKER)[:kept] + junk[kept:]
    if data[:6] == frames.preamble(frames.WORKER)[:6]:
        assert frames.read_preamble(data) == data[6:]
    else:
        with pytest.raises(frames.ProtocolError):
            frames.read_preamble(data)
