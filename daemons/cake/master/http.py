"""Serving the API with Hypercorn."""

import logging
import socket
from functools import partial
from pathlib import Path
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from cake.api.app import make_app
from cake.api.serving import Models
from cake.net.address import Address, accepting, bound
from cake.net.identity import new_key
from cake.service.files import write_atomically
from cake.service.logs import log
from cake.service.secrets import read_secret
from cake.service.settings import read_text
from cake.service.tasks import race


def api_key(address: Address, state: Path) -> str | None:
    """Beyond loopback there is always a key. If none is given, one is made and kept."""
    if (key := read_secret("CAKE_API_KEY")) or address.is_loopback:
        return key
    path = state / "api-key"
    if not path.exists():
        write_atomically(path, f"{new_key()}\n".encode())
    log.info("the API needs the key in this file", path=str(path))
    return read_text(path).strip() or new_key()


async def serve_api(listener: socket.socket, models: Models, key: str | None) -> None:
    """Hypercorn's own accept loop would let one connection's fault, or stall, reach the daemon."""
    app = ASGIWrapper(cast(Any, make_app(models, key, bound(listener).host)))
    config, context = Config(), WorkerContext(None)
    config.errorlog = logging.getLogger("hypercorn")
    config.keep_alive_timeout = 75  # longer than clients keep idle connections, so they close first
    config.include_server_header = False

    async def serve(stream: Any) -> None:
        try:
            await race(
                TCPServer(app, config, context, {}, stream).run, partial(_close_at_end, stream)
            )
        except Exception as error:  # its text may quote the request
            log.warning("HTTP connection failed", error=type(error).__name__)

    await trio.serve_listeners(serve, [accepting(listener)])


async def _close_at_end(stream: trio.SocketStream) -> None:
    """Hypercorn shields its sends, so only this stops one to a client that has stopped reading."""
    with stream.socket:
        await trio.sleep_forever()
