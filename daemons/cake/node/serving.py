"""Running the daemon for as long as its build is the one to serve."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory

import trio

from cake.host.systemd import notify
from cake.service.builds.contender import Contender
from cake.service.children import child, describe_exit
from cake.service.daemon import DRAIN_SECONDS, HAND_OVER, FatalError
from cake.service.logs import log
from cake.service.settings import UsageError
from cake.service.tasks import background, race


@dataclass(frozen=True)
class Daemon:
    role: str
    arguments: Sequence[str]
    environment: Mapping[str, str]


async def serve_when_chosen(contender: Contender, daemon: Daemon) -> None:
    board, build = contender.board, contender.build

    def is_chosen() -> bool:
        return contender.decision().build == build

    while True:
        await board.until(is_chosen)
        async with board.locked("serving") as lock:
            if is_chosen():
                log.info("serving", build=build)
                board.update(build, serving=True)
                await _run(contender, daemon, lock.fileno())
                board.update(build, serving=False)
                log.info("standing by", build=build)


async def _run(contender: Contender, daemon: Daemon, lock: int) -> None:
    """The daemon holds the lock too, so no other starts before it has gone, however we end."""
    handing_over = trio.Event()
    with _notifications() as relay:
        told = {"NOTIFY_SOCKET": relay.getsockname()} if "NOTIFY_SOCKET" in os.environ else {}
        async with (
            child(
                f"cake.{daemon.role}.main",
                daemon.arguments,
                {**daemon.environment, **told, "CAKE_BUILD": contender.build},
                [lock],
                journal=None,
                grace=DRAIN_SECONDS + 2.2,
                python=contender.python,
            ) as process,
            background() as nursery,
        ):
            nursery.start_soon(_pass_on, relay)
            await race(process.wait, partial(_hand_over, contender, process, handing_over))
    if not handing_over.is_set():
        status = process.returncode or 0
        kind = UsageError if status == 2 else FatalError
        raise kind(f"the {daemon.role} {describe_exit(status)}; see the lines before this one")


async def _hand_over(contender: Contender, process: trio.Process, begun: trio.Event) -> None:
    await contender.board.until(lambda: contender.decision().build != contender.build)
    log.info("handing over", build=contender.build, to=contender.decision().build)
    begun.set()
    process.send_signal(HAND_OVER)
    await trio.sleep_forever()


@contextmanager
def _notifications() -> Iterator[socket.socket]:
    with TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as relay:
        relay.bind(f"{folder}/notify")
        yield relay


async def _pass_on(relay: socket.socket) -> None:
    """So systemd's watchdog is fed only while both the daemon's loop and ours are turning."""
    while True:
        await trio.lowlevel.wait_readable(relay)
        notify(*relay.recv(1 << 16).decode().split("\n"))
