"""Finding a daemon's control socket and giving it a command.

It speaks the four control messages of `wire.messages` over a blocking socket, because importing
trio and pydantic would take several times as long as `cakectl status` does without them.
"""

import socket
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack

from cake.host.folders import runtime_folders
from cake.service.errors import CommandError

_PATIENCE = 10  # seconds, for a command that a healthy daemon answers at once


def find_daemon(roles: tuple[str, ...] = ("master", "worker")) -> Path | None:
    for role in roles:
        for folder in runtime_folders():
            for path in sorted(folder.glob(f"{role}*.sock"), key=lambda path: path.stem):
                with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                    _connect(connection, path)
                    return path
    return None


def _connect(connection: socket.socket, path: Path) -> None:
    try:
        connection.connect(str(path))
    except PermissionError:
        raise CommandError(f"only the daemon's user and group may open {path}") from None


def _messages(connection: socket.socket) -> Iterator[tuple[str, dict[str, Any]]]:
    with connection.makefile("rb") as stream:
        while size := int.from_bytes(stream.read(4), "big"):
            yield msgpack.unpackb(stream.read(size), strict_map_key=False)
    raise ConnectionError("the connection was closed")


class Client:
    def __init__(self, path: Path | None) -> None:
        if not (found := path or find_daemon()):
            raise CommandError("no cake daemon is running here; start one, or give --socket")
        self._path = found

    def replies(
        self, name: str, within: float | None = None, /, **arguments: Any
    ) -> Generator[Any, None, None]:
        """Closing the iterator hangs up, which stops the command."""
        try:
            body = msgpack.packb(("Command", {"name": name, "arguments": arguments}))
        except (UnicodeEncodeError, OverflowError):
            raise CommandError("an argument is too large a number, or is not UTF-8") from None
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(within)
                _connect(connection, self._path)
                connection.sendall(len(body).to_bytes(4, "big") + body)
                for kind, fields in _messages(connection):
                    if kind == "Failure":
                        raise CommandError(fields["reason"])
                    if kind == "Ready":
                        return
                    yield fields["data"]
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CommandError(f"cannot reach the daemon at {self._path}: {cause}") from None

    def stream(self, name: str, each: Callable[[Any], object], /, **arguments: Any) -> None:
        for reply in self.replies(name, **arguments):
            each(reply)

    def ask(self, name: str, /, **arguments: Any) -> Any:
        """The command's result, if it has one."""
        results = [r["result"] for r in self.replies(name, **arguments) if "result" in r]
        return results[-1] if results else None

    def status(self) -> dict[str, Any]:
        replies: list[dict[str, Any]] = list(self.replies("status", _PATIENCE))
        return replies[0]
