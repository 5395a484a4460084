"""An ordered, two-way stream of messages, and opening one over TCP with mutual TLS.

Whatever goes wrong with the peer or the network is a LinkError. A cancelled send leaves the link
unusable, so a task that may be cancelled owns its link.
"""

import math
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Self, TypeVar

import trio

from cake.net.address import Address
from cake.net.identity import Identity
from cake.net.tls import TlsStream
from cake.wire import frames
from cake.wire.messages import Failure, Message

HANDSHAKE_SECONDS = 10

Expected = TypeVar("Expected", bound=Message)


class LinkError(Exception):
    pass


class LinkClosedError(LinkError):
    """The peer hung up between two messages."""


class MismatchError(LinkError):
    """The peer has another key or protocol, so trying again will not help."""


class PeerError(LinkError):
    """The peer sent a Failure."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.reason)
        self.lasting = failure.lasting


@contextmanager
def _as_link_error() -> Iterator[None]:
    try:
        yield
    except frames.ProtocolError as error:
        raise MismatchError(str(error)) from None
    except ssl.SSLError as error:
        raise LinkError(f"the connection broke: {error}") from None
    except OSError as error:
        cause = error.__cause__ or error
        first = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause
        raise LinkError(f"cannot connect: {first}") from None
    except UnicodeError as error:
        raise LinkError(f"that is not a host name: {error}") from None
    except trio.TooSlowError:
        raise LinkError("the peer did not answer in time") from None
    except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
        raise LinkError(f"the connection broke: {error.__cause__ or error}") from None


class Link:
    def __init__(self, stream: TlsStream | trio.SocketStream, transport: trio.SocketStream) -> None:
        self._stream, self.socket = stream, transport.socket
        self._decoder, self._sending = frames.Decoder(), trio.StrictFIFOLock()

    @classmethod
    def plain(cls, connection: socket.socket) -> "Link":
        """A link over a Unix socket, which the operating system guards."""
        stream = trio.SocketStream(trio.socket.from_stdlib_socket(connection))
        return cls(stream, stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.socket.close()

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self)
            yield
            stack.pop_all()

    async def send(self, message: Message) -> None:
        with _as_link_error():
            async with self._sending:
                await self._stream.send_all(frames.encode(message))

    async def receive(self, *expected: type[Expected], within: float = math.inf) -> Expected:
        with _as_link_error(), trio.fail_after(within) if within < math.inf else nullcontext():
            while (message := self._decoder.next()) is None:
                if data := await self._stream.receive_some():
                    self._decoder.feed(data)
                elif self._decoder.mid_frame:
                    raise LinkError("the connection ended in the middle of a frame")
                else:
                    raise LinkClosedError("the connection was closed")
        if isinstance(message, Failure):
            raise PeerError(message)
        if not isinstance(message, expected):
            raise LinkError(f"unexpected {type(message).__name__} message")
        return message


async def dial(address: Address, identity: Identity, stage: bytes = frames.WORKER) -> Link:
    with _as_link_error(), trio.fail_after(HANDSHAKE_SECONDS):
        transport = await trio.open_tcp_stream(*address)
        try:
            await transport.send_all(frames.preamble(stage))
            frames.read_preamble(await _receive_preamble(transport))
            return await _secure(transport, identity.client, server_side=False)
        except BaseException:
            transport.socket.close()
            raise


async def first_to_open(
    addresses: Sequence[Address], attempt: Callable[[Address], Awaitable[Link]]
) -> tuple[Address, Link]:
    """Try the addresses in order, each as soon as the one before fails or is slow."""
    opened: list[tuple[Address, Link]] = []
    errors: dict[Address, LinkError] = {}

    async def run(address: Address, failed: trio.Event) -> None:
        try:
            opened.append((address, await attempt(address)))
            nursery.cancel_scope.cancel()
        except LinkError as error:
            errors[address] = error
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(run, address, failed := trio.Event())
                with trio.move_on_after(0.3):
                    await failed.wait()
        if opened:
            return opened.pop(0)
    finally:
        for _, spare in opened:
            spare.socket.close()
    mismatch = any(isinstance(error, MismatchError) for error in errors.values())
    causes = "; ".join(f"{address}: {errors[address]}" for address in addresses)
    raise (MismatchError if mismatch else LinkError)(causes)


async def greet(transport: trio.SocketStream) -> bytes:
    """Exchange preambles with a peer that dialled us, and return the stage that it wants."""
    with _as_link_error(), trio.fail_after(HANDSHAKE_SECONDS):
        theirs = await _receive_preamble(transport)
        await transport.send_all(frames.preamble(frames.WORKER))  # so it learns our version too
        return frames.read_preamble(theirs)


async def accept(transport: trio.SocketStream, identity: Identity) -> Link:
    """Authenticate a peer that has been greeted."""
    with _as_link_error(), trio.fail_after(HANDSHAKE_SECONDS):
        return await _secure(transport, identity.server, server_side=True)


async def _receive_preamble(transport: trio.SocketStream) -> bytes:
    """Reads nothing beyond it, because the socket may go on to another process."""
    data = b""
    while len(data) < frames.PREAMBLE.size:
        if not (more := await transport.receive_some(frames.PREAMBLE.size - len(data))):
            raise LinkError("the peer hung up without speaking cake's protocol")
        data += more
    return data


async def _secure(transport: trio.SocketStream, context: ssl.SSLContext, server_side: bool) -> Link:
    stream = TlsStream(transport, context, server_side)
    try:
        await stream.handshake()
    except ssl.SSLCertVerificationError:
        raise MismatchError("authentication failed: the peer has a different cluster key") from None
    except (ssl.SSLError, trio.BrokenResourceError):
        # A client that rejects our certificate just hangs up.
        hint = "; it may have a different cluster key" if server_side else ""
        raise LinkError(f"the peer did not complete authentication{hint}") from None
    return Link(stream, transport)
