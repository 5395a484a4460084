"""A stage process's threads: as many as its share allows, and on its share's CPUs.

Shares are applied on the event loop, which also runs the steps, so never in the middle of one.
Linux puts a page on the socket of the thread that first writes it. The process is therefore
confined before it loads, and its weights and KV pages are local.
"""

import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from cake.net.link import Link
from cake.service.tasks import Changes, background
from cake.wire.shares import Activity, Share

_IDLE_SECONDS = 0.5  # with no step, after which other models may have the CPUs


class Threads:
    def __init__(self, link: Link, share: Share, on_card: bool) -> None:
        self._link, self._share, self._on_card = link, share, on_card
        self._busy, self._stepped, self._changes = False, False, Changes()
        self._apply()

    async def before_step(self) -> None:
        self._stepped = True
        if not self._busy:
            self._busy = True
            self._apply()
            self._changes.announce()
            await self._link.send(Activity(busy=True))

    async def notice_idleness(self) -> None:
        while True:
            await self._changes.until(lambda: self._busy)
            while self._stepped:
                self._stepped = False
                await trio.sleep(_IDLE_SECONDS)
            self._busy = False
            await self._link.send(Activity(busy=False))

    async def follow(self) -> None:
        while True:
            self._share = await self._link.receive(Share)
            self._apply()

    def _apply(self) -> None:
        share = self._share
        for task in Path("/proc/self/task").iterdir():
            _bind(int(task.name), share.cpus)
        if self._on_card:
            import torch

            return torch.set_num_threads(share.threads)
        from cake.worker import team

        team.resize(share.threads)
        if share.pinned and share.threads > 1:
            for thread, cpu in zip(team.members(), share.cpus, strict=True):
                # Until the first step, the threads that load inherit this one's CPUs.
                if self._busy or thread != os.getpid():
                    _bind(thread, [cpu])
        return None


def _bind(thread: int, cpus: Sequence[int]) -> None:
    with suppress(ProcessLookupError):
        if os.sched_getaffinity(thread) != set(cpus):
            os.sched_setaffinity(thread, cpus)


@asynccontextmanager
async def sharing_cpus(target: str) -> AsyncIterator[Threads]:
    """Encloses a stage's loading and its steps. `target` is "cpu" or a card."""
    with Link.plain(socket.socket(fileno=int(os.environ["CAKE_SHARE_SOCKET"]))) as link:
        threads = Threads(link, await link.receive(Share), on_card=target != "cpu")
        async with background() as nursery:
            nursery.start_soon(threads.follow)
            nursery.start_soon(threads.notice_idleness)
            yield threads
