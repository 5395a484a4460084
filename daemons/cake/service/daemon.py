"""Starting and stopping a daemon. It exits with 2 for wrong usage, and 1 if it cannot run."""

import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeVar

import trio

from cake.host.folders import runtime_folders, state_folder
from cake.host.heap import return_freed_memory, reuse_large_buffers
from cake.host.systemd import notify
from cake.net.address import ListenError
from cake.service.logs import Journal, log, start_logging
from cake.service.settings import Settings, UsageError
from cake.service.tasks import background, next_tick

DRAIN_SECONDS, _LAST_SECOND = 7, 9.5  # Docker kills after 10
_TRIM_SECONDS = 10

HAND_OVER = signal.SIGUSR1  # another build is about to take this daemon's place

S = TypeVar("S", bound=Settings)


class FatalError(Exception):
    """The daemon cannot go on. The message says why, for the user."""


@dataclass(frozen=True)
class Service:
    journal: Journal
    stopping: trio.Event  # set by SIGTERM or SIGINT, after which the daemon drains and returns
    leaving: trio.Event  # set by those or by HAND_OVER, after which it may take longer to drain


def home(settings: Settings, port: int | None = None) -> tuple[Path, Path]:
    """The state folder and control socket. Daemons that share a host differ by their `port`."""
    port, usual = port or settings.port, type(settings)().port
    instance = settings.role + ("" if port == usual else f"-{port}")
    state = settings.state_dir or state_folder(instance)
    try:
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise FatalError(
            f"cannot create {state}: {error.strerror}; choose another --state-dir"
        ) from None
    return state, settings.socket or runtime_folders()[0] / f"{instance}.sock"


def run_daemon(
    kind: type[S], serve: Callable[[S, Service], Awaitable[None]], arguments: list[str]
) -> NoReturn:
    async def run(settings: S) -> None:
        service = Service(journal, trio.Event(), trio.Event())
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, HAND_OVER) as signals:

            async def watch() -> None:
                while await anext(signals) == HAND_OVER:
                    service.leaving.set()
                log.info("stopping")
                notify("STOPPING=1")
                service.leaving.set()
                service.stopping.set()
                threading.Timer(_LAST_SECOND, _exit, [1]).start()

            async with background() as nursery:
                nursery.start_soon(watch)
                nursery.start_soon(_keep_small)
                await serve(settings, service)

    try:
        try:
            settings = kind.load(arguments, os.environ)  # --help prints before logs take over
        except UsageError:
            start_logging(kind.role)
            raise
        journal = start_logging(kind.role)
        reuse_large_buffers()
        trio.run(run, settings)
    except (UsageError, FatalError, ListenError) as error:
        log.error("cannot run", error=str(error))
        _exit(2 if isinstance(error, UsageError) else 1)
    log.info("stopped")
    _exit(0)


async def _keep_small() -> None:
    while True:
        await trio.sleep_until(next_tick(_TRIM_SECONDS))
        return_freed_memory()


def _exit(status: int) -> NoReturn:
    """Does not wait for threads, which may be deep in a download."""
    sys.stderr.flush()
    os._exit(status)
