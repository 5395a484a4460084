"""Serving the API with Hypercorn."""

import logging
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.routing import BaseRoute
from starlette.types import Receive, Scope, Send

from cake.api.access import Access
from cake.api.app import make_app
from cake.api.calls import PATHS
from cake.api.records import Observer
from cake.api.serving import Models
from cake.net.address import Address, accepting, bound
from cake.net.identity import new_key
from cake.service.files import write_atomically
from cake.service.logs import log
from cake.service.secrets import read_secret
from cake.service.settings import UsageError, read_text
from cake.service.tasks import race


def kept_secret(path: Path) -> str:
    """Made the first time that it is asked for."""
    if not (path.exists() and read_text(path).strip()):
        write_atomically(path, f"{new_key()}\n".encode())
    return read_text(path).strip()


def api_key(address: Address, state: Path) -> str | None:
    """Beyond loopback there is always a key. If none is given, one is made and kept."""
    if (key := read_secret("CAKE_API_KEY")) or address.is_loopback:
        return key
    path = state / "api-key"
    log.info("the API needs the key in this file", path=str(path))
    return kept_secret(path)


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if not certificate:
        if key:
            raise UsageError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # or it would ask the terminal
    except OSError as error:
        cause = "not PEM, encrypted or not a pair" if isinstance(error, ssl.SSLError) else error
        raise UsageError(
            f"cannot use the certificate {certificate} and the key {key or 'in it'}: {cause}"
        ) from None
    return context


async def serve_api(
    listener: socket.socket,
    models: Models,
    key: str | None,
    *,
    routes: Sequence[BaseRoute] = (),
    observe: Observer | None = None,
    origins: Sequence[str] = (),
    tls: ssl.SSLContext | None = None,
    answering: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """Hypercorn's own accept loop would let one connection's fault, or stall, reach the daemon.

    `answering` is entered from a model request's arrival until its last byte is written.
    """
    address, allowed = bound(listener), tuple(origin.rstrip("/").lower() for origin in origins)
    access = Access(key, address.host if address.is_loopback else None, allowed)
    routed = make_app(models, access, routes, observe)

    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        with answering() if scope["path"] in PATHS else nullcontext():
            await routed(scope, receive, send)

    app = ASGIWrapper(cast(Any, counted))
    config, context = Config(), WorkerContext(None)
    config.errorlog = logging.getLogger("hypercorn")
    config.keep_alive_timeout = 75  # longer than clients keep idle connections, so they close first
    config.include_server_header = False

    async def serve(stream: Any) -> None:
        outer = (
            trio.SSLStream(stream, tls, server_side=True, https_compatible=True) if tls else stream
        )
        try:
            await race(
                TCPServer(app, config, context, {}, outer).run, partial(_close_at_end, stream)
            )
        except Exception as error:  # its text may quote the request
            log.warning("HTTP connection failed", error=type(error).__name__)

    # Connections inherit these. Routers forget one that is silent, as an unstreamed request's is.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    await trio.serve_listeners(serve, [accepting(listener)])


async def _close_at_end(stream: trio.SocketStream) -> None:
    """Hypercorn shields its sends, so only this stops one to a client that has stopped reading."""
    with stream.socket:
        await trio.sleep_forever()
