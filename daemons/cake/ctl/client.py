"""Finding a daemon's control socket and giving it a command."""

import math
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from cake.host.folders import runtime_folders
from cake.net.link import Link, LinkError, PeerError
from cake.service.control import CommandError, connect
from cake.wire.messages import Command, Ready, Reply

_PATIENCE = 10  # seconds, for a command that a healthy daemon answers at once


def find_daemon(roles: tuple[str, ...] = ("master", "worker")) -> Path | None:
    for role in roles:
        for folder in runtime_folders():
            for path in sorted(folder.glob(f"{role}*.sock"), key=lambda path: path.stem):
                with suppress(ConnectionError, FileNotFoundError), _opened(path):
                    return path
    return None


def _opened(path: Path) -> socket.socket:
    try:
        return connect(path)
    except PermissionError:
        raise CommandError(f"only the daemon's user and group may open {path}") from None


class Client:
    def __init__(self, path: Path | None) -> None:
        if not (found := path or find_daemon()):
            raise CommandError("no cake daemon is running here; start one, or give --socket")
        self._path = found

    def stream(
        self, name: str, each: Callable[[Any], object], within: float = math.inf, **arguments: Any
    ) -> None:
        async def run() -> None:
            with Link.plain(_opened(self._path)) as link:
                await link.send(Command(name, arguments))
                while isinstance(reply := await link.receive(Reply, Ready, within=within), Reply):
                    each(reply.data)

        try:
            trio.run(run)
        except PeerError as error:
            raise CommandError(str(error)) from None
        except BrokenPipeError:
            raise  # our own output was closed, which typer treats as a quiet end
        except (LinkError, OSError) as error:
            raise CommandError(f"cannot reach the daemon at {self._path}: {error}") from None

    def status(self) -> dict[str, Any]:
        replies: list[dict[str, Any]] = []
        self.stream("status", replies.append, within=_PATIENCE)
        return replies[0]
