"""Discovery's datagrams and addresses, with no socket."""

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.net.address import Address
from cake.net.discovery import Seal
from cake.net.identity import Identity
from cake.wire import frames
from cake.wire.messages import Advert, Ping

ADVERT = Advert("w", "attic", 10128, (("cpu", 1 << 33, 0.5, "numba"),), "host", "Linux")


@pytest.fixture(scope="module")
def seal():
    return Seal(Identity(bytes(32)))


@given(name=st.text(), port=st.integers(1, 65535))
def test_an_advert_reads_back(seal, name, port):
    advert = Advert("w", name, port, (), name, "")
    assert seal.open(seal.close(advert)) == advert


def test_any_flipped_bit_cut_or_addition_is_noise(seal):
    datagram = seal.close(ADVERT)
    number = int.from_bytes(datagram)
    flipped = [(number ^ 1 << bit).to_bytes(len(datagram)) for bit in range(8 * len(datagram))]
    cut = [datagram[:size] for size in range(len(datagram))]
    assert {seal.open(bad) for bad in [*flipped, *cut, datagram + b"\0", bytes(1 << 16)]} == {None}


def test_another_key_another_message_and_a_bad_port_are_noise(seal):
    assert Seal(Identity(bytes([1] * 32))).open(seal.close(ADVERT)) is None
    assert seal.open(seal.close(Ping())) is None
    assert seal.open(seal.close(Advert("w", "attic", 0, (), "", ""))) is None


@given(st.text("a1.:[] \t-\u0664²", max_size=10) | st.text())
def test_any_text_is_an_address_that_reads_back_or_an_error(text):
    try:
        address = Address.parse(text + ":80")
    except ValueError as error:
        assert "is not" in str(error)
    else:
        assert Address.parse(str(address)) == address


@given(st.integers(0, 200), st.integers(0, 8), st.binary(max_size=8))
def test_anything_under_the_right_key_is_an_advert_or_noise(seal, start, cut, inserted):
    """As another version might send."""
    body = frames.encode(ADVERT)[4:]
    body = body[:start] + inserted + body[start + cut :]
    sealed = seal._cipher.encrypt(nonce := bytes(12), len(body).to_bytes(4) + body, None)
    advert = seal.open(nonce + sealed)
    assert advert is None or seal.open(seal.close(advert)).port == advert.port


def test_an_advert_with_a_field_from_a_later_version_is_read(seal):
    body = msgpack.packb(("Advert", vars(ADVERT) | {"later": 1}))
    sealed = seal._cipher.encrypt(nonce := bytes(12), len(body).to_bytes(4) + body, None)
    assert seal.open(nonce + sealed) == ADVERT
