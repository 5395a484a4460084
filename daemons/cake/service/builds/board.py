"""The folder through which a node's builds agree, whether in one process or in two containers.

A build's entry counts only while its lock is held, so a killed process leaves nothing stale.
Whoever holds the lock named "serving" runs the daemon. Nothing here needs to outlast a restart
but the choice, which the master also keeps.
"""

import fcntl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import trio
from pydantic import TypeAdapter

from cake.service.builds.choice import Entry
from cake.service.files import write_atomically
from cake.service.tasks import Changes, next_tick
from cake.wire.messages import Choice

FORMAT = 1
POLL_SECONDS = 0.5
_QUIET_SECONDS, _QUIET_POLL_SECONDS = 30, 5  # a board left alone for so long is polled this slowly


class Board:
    def __init__(self, state: Path) -> None:
        self.folder = state / "builds" / f"board-v{FORMAT}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self._entry, self._choice = TypeAdapter(Entry), TypeAdapter(Choice)
        self._own: dict[str, Entry] = {}
        self._changes = Changes()

    def entries(self) -> list[Entry]:
        found = dict(self._own)
        for lock in self.folder.glob("*.alive"):
            with suppress(OSError, ValueError):
                if lock.stem not in found and _is_held(lock):
                    data = lock.with_suffix(".json").read_bytes()
                    found[lock.stem] = self._entry.validate_json(data)
        return list(found.values())

    def own(self, build: str) -> Entry:
        return self._own[build]

    def choice(self) -> Choice:
        with suppress(FileNotFoundError, ValueError):
            return self._choice.validate_json((self.folder / "choice").read_bytes())
        return Choice()

    def choose(self, choice: Choice) -> None:
        if choice != self.choice():
            write_atomically(self.folder / "choice", self._choice.dump_json(choice))
            self._changes.announce()

    def update(self, build: str, **changes: Any) -> None:
        if (entry := replace(self._own[build], **changes)) != self._own[build]:
            self._post(entry)

    def _post(self, entry: Entry) -> None:
        self._own[entry.build] = entry
        self._changes.announce()
        with suppress(OSError):  # on a full disk the builds stay as they are
            write_atomically(self.folder / f"{entry.build}.json", self._entry.dump_json(entry))

    @asynccontextmanager
    async def joined(self, entry: Entry) -> AsyncIterator[None]:
        """Waits for as long as another process speaks for this build."""
        async with self.locked(f"{entry.build}.claim"):
            self._post(entry)  # before it counts, so that nobody reads the last holder's
            try:
                async with self.locked(f"{entry.build}.alive"):
                    yield
            finally:
                del self._own[entry.build]

    @asynccontextmanager
    async def locked(self, name: str) -> AsyncIterator[IO[str]]:
        with (self.folder / name).open("a") as file:
            await self.until(lambda: _take(file, fcntl.LOCK_EX))
            yield file

    async def pause(self) -> None:
        """Until something may have changed."""
        seconds = POLL_SECONDS
        with suppress(OSError):
            if time.time() > self.folder.stat().st_mtime + _QUIET_SECONDS:
                seconds = _QUIET_POLL_SECONDS
        with trio.move_on_at(next_tick(seconds)):
            await self._changes.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.pause()


def _take(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_held(path: Path) -> bool:
    with path.open() as file:
        return not _take(file, fcntl.LOCK_SH)
