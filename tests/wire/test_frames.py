import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.wire import frames
from cake.wire.messages import Failure, Ping
from cake.wire.stages import Sampled, Sampling, Span, Step

MESSAGES = [
    Ping(),
    Failure("é\n"),
    Step(
        (Span(3, 1, (7,), 1, Sampling(seed=2**64 - 1), history=b"1234"), Span(0, 2, (1, 2))),
        b"\0\xff",
    ),
    Sampled((5, None)),
]


def decode(*pieces):
    decoder, messages = frames.Decoder(), []
    for piece in pieces:
        decoder.feed(piece)
        messages += iter(decoder.next, None)
    return messages


@given(st.integers(1, 300))
def test_messages_survive_any_cutting(size):
    data = b"".join(map(frames.encode, MESSAGES))
    assert decode(*(data[i : i + size] for i in range(0, len(data), size))) == MESSAGES


def test_an_oversized_frame_is_refused_from_its_header():
    with pytest.raises(frames.ProtocolError, match="over the limit"):
        decode((frames.MAX_FRAME + 1).to_bytes(4, "big"))


@given(
    st.binary(max_size=40)
    | st.sampled_from(
        [["Nope", {}], ["Step", {"spans": "secret"}], [[], {}], ["Want", {"offsets": {"../x": 0}}]]
    ).map(msgpack.packb)
)
def test_junk_is_a_protocol_error_that_quotes_no_value(body):
    with pytest.raises(frames.ProtocolError) as caught:
        decode(len(body).to_bytes(4, "big") + body)
    assert "secret" not in str(caught.value)


def test_another_version_is_named():
    with pytest.raises(frames.ProtocolError, match=f"version 999 .* speaks {frames.VERSION}"):
        frames.read_preamble(frames.PREAMBLE.pack(b"CAKE", 999, frames.WORKER))
