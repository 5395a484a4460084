"""Serving the API with Hypercorn."""

import logging
import socket
from pathlib import Path
from typing import Any, cast

from hypercorn.config import Config
from hypercorn.trio import serve

from cake.api.app import make_app
from cake.api.serving import Models
from cake.net.address import Address, bound
from cake.net.identity import new_key
from cake.service.files import write_atomically
from cake.service.logs import log
from cake.service.secrets import read_secret
from cake.service.settings import read_text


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
    app = make_app(models, key, bound(listener).host)
    config = Config()
    config.bind, config.backlog = [f"fd://{listener.detach()}"], 1024
    config.errorlog = logging.getLogger("hypercorn")
    config.keep_alive_timeout = 75  # longer than clients keep idle connections, so they close first
    config.graceful_timeout = 0
    config.include_server_header = False
    await serve(cast(Any, app), config)
