"""The control socket, which only its owner and group can open."""

import os
import socket
import struct
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import trio

from cake.net.address import ListenError, accepting
from cake.net.link import Link, LinkError
from cake.service.errors import CommandError
from cake.service.logs import Journal, log
from cake.service.tasks import race
from cake.wire.messages import Command, Failure, Ready, Reply

Send = Callable[[Any], Awaitable[None]]
Handler = Callable[[dict[str, Any], Send], Awaitable[None]]

CALLER = ContextVar[str]("caller")  # who gave the command that is running


@contextmanager
def control_socket(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _clear(path)
            os.fchmod(listener.fileno(), 0o660)  # the file is never more open than this
            listener.bind(str(path))
            path.chmod(0o660)
        except OSError as error:
            cause = error.strerror or error
            raise ListenError(
                f"cannot listen on {path}: {cause}; choose another --socket"
            ) from None
        listener.listen()
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def _clear(path: Path) -> None:
    """Remove the socket of a daemon that died, and nothing else."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_socket():
        with suppress(ConnectionRefusedError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            raise OSError("another daemon is using it")
        path.unlink()


def common_commands(status: Callable[[], dict[str, Any]], journal: Journal) -> dict[str, Handler]:
    async def send_status(arguments: dict[str, Any], send: Send) -> None:
        await send(status())

    async def send_logs(arguments: dict[str, Any], send: Send) -> None:
        lines, cursor = journal.since(0)
        await send(lines[max(0, len(lines) - arguments["lines"]) :])
        while arguments["follow"]:
            await trio.sleep(0.1)
            lines, cursor = journal.since(cursor)
            if lines:
                await send(lines)

    return {"status": send_status, "logs": send_logs}


async def serve_control(listener: socket.socket, commands: Mapping[str, Handler]) -> None:
    async def serve(stream: trio.SocketStream) -> None:
        with Link(stream, stream) as link, suppress(LinkError):
            peer = stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            CALLER.set("process {} of user {}, by cakectl".format(*struct.unpack("iII", peer)))
            command = await link.receive(Command)
            await race(partial(_answer, link, command, commands), link.receive)  # or it hangs up

    await trio.serve_listeners(serve, [accepting(listener)])


async def _answer(link: Link, command: Command, commands: Mapping[str, Handler]) -> None:
    try:
        if command.name not in commands:
            raise CommandError(f"this daemon has no {command.name!r} command; ask the master")
        await commands[command.name](command.arguments, lambda data: link.send(Reply(data)))
    except CommandError as error:
        await link.send(Failure(str(error)))
    except LinkError:
        raise
    except Exception:
        log.error("command failed", command=command.name, exc_info=True)
        await link.send(Failure("the daemon could not carry that out; see its log"))
    else:
        await link.send(Ready())
