"""TLS 1.3 over a socket.

trio.SSLStream returns to the scheduler for every 16 KiB record, which halves the rate at which
weights arrive. This decrypts all that has come in one go. TLS 1.3 never renegotiates, so after the
handshake one task may send while another receives.
"""

import ssl
from contextlib import suppress

import trio

_SLICE = 256 << 10  # bytes handled at a time, so that they stay in the CPU's cache


class TlsStream:
    def __init__(
        self, transport: trio.SocketStream, context: ssl.SSLContext, server_side: bool
    ) -> None:
        self._transport, self._incoming, self._outgoing = (
            transport,
            ssl.MemoryBIO(),
            ssl.MemoryBIO(),
        )
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side)

    async def handshake(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return await self._flush()
            except ssl.SSLWantReadError:
                await self._flush()
            if not await self._fill():
                raise ssl.SSLEOFError

    async def send_all(self, data: bytes) -> None:
        view = memoryview(data)
        for first in range(0, len(view), _SLICE):
            self._tls.write(view[first : first + _SLICE])
            await self._flush()

    async def receive_some(self) -> bytes:
        """Empty at the end. Frames carry their own length, so no closing alert is needed."""
        records: list[bytes] = []
        while not records:
            if not self._incoming.pending and not await self._fill():
                break
            with suppress(ssl.SSLWantReadError):
                while self._incoming.pending:
                    if not (record := self._tls.read(1 << 14)):
                        return b""
                    records.append(record)
        return b"".join(records)

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await self._transport.send_all(self._outgoing.read())

    async def _fill(self) -> int:
        return self._incoming.write(await self._transport.receive_some(_SLICE))
