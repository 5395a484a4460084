"""A slow link on loopback: `python delay.py MILLISECONDS PORT TARGET_PORT`.

Bytes arrive that much later in each direction, at no cost in bandwidth. It uses threads, because
an event loop rounds its sleeps up to whole milliseconds.
"""

import socket
import sys
import time
from contextlib import suppress
from queue import Queue
from threading import Thread

_PIECE, _HELD = 1 << 18, 256


def _carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    pieces = Queue[tuple[float, bytes]](_HELD)

    def receive() -> None:
        with suppress(OSError):
            while data := source.recv(_PIECE):
                pieces.put((time.monotonic() + seconds, data))
        pieces.put((0, b""))

    Thread(target=receive, daemon=True).start()
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for due, data in iter(pieces.get, (0, b"")):
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def _join(near: socket.socket, port: int, seconds: float) -> None:
    with near, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
        (back := Thread(target=_carry, args=(far, near, seconds), daemon=True)).start()
        _carry(near, far, seconds)
        back.join()


def main(milliseconds: str, port: str, target: str) -> None:
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        while True:
            arguments = listener.accept()[0], int(target), float(milliseconds) / 1000
            Thread(target=_join, args=arguments, daemon=True).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
