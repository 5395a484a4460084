"""Workers broadcast what they are, and masters listen.

A datagram is a random nonce and then a frame sealed with ChaCha20-Poly1305, under a key derived
from the stretched cluster key. Without that key it is noise. A replayed one can only make a
master dial an address, where TLS still decides who is there.
"""

import secrets
import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address

import trio
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.interfaces import Interface, interfaces, reaching
from cake.wire import frames
from cake.wire.messages import Advert

PORT = 10127
INTERVAL = 1.0  # seconds between a worker's adverts, or twice that while it has a master
_NONCE = 12


class Seal:
    def __init__(self, identity: Identity) -> None:
        self._cipher = ChaCha20Poly1305(identity.derive(b"discovery"))

    def close(self, advert: Advert) -> bytes:
        nonce = secrets.token_bytes(_NONCE)
        return nonce + self._cipher.encrypt(nonce, frames.encode(advert), None)

    def open(self, datagram: bytes) -> Advert | None:
        decoder = frames.Decoder()
        try:
            decoder.feed(self._cipher.decrypt(datagram[:_NONCE], datagram[_NONCE:], None))
            message = decoder.next()
        except (InvalidTag, ValueError, frames.ProtocolError):
            return None
        return message if isinstance(message, Advert) else None


def broadcast(datagram: bytes, listener: Address, patterns: Sequence[str]) -> dict[str, str | None]:
    """Send on every interface that leads to `listener`, and return each one's error, if any."""
    return {str(i): _send(datagram, i) for i in reaching(listener, patterns) if i.can_broadcast}


def _send(datagram: bytes, interface: Interface) -> str | None:
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            sender.bind((str(interface.address.ip), 0))
            sender.sendto(datagram, (str(interface.address.network.broadcast_address), PORT))
    except OSError as error:
        return str(error.strerror)
    return None


async def listen_for_adverts(
    identity: Identity, patterns: Sequence[str], heard: Callable[[Advert | None, str], None]
) -> None:
    """`heard` gets the sender's address, and None for a datagram that this key does not open."""
    seal = Seal(identity)
    with trio.socket.socket(type=socket.SOCK_DGRAM) as receiver:
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # masters may share a host
        await receiver.bind(("0.0.0.0", PORT))
        while True:
            datagram, (host, _) = await receiver.recvfrom(1 << 16)
            if not patterns or any(
                IPv4Address(host) in i.address.network for i in interfaces(patterns)
            ):
                heard(seal.open(datagram), host)
