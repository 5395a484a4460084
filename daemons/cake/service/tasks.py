"""Small pieces for tasks that wait on each other."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio


class Changes:
    """Lets tasks wait until some shared state satisfies them."""

    def __init__(self) -> None:
        self.upcoming = trio.Event()  # take it before looking, to miss no change

    def announce(self) -> None:
        self.upcoming.set()
        self.upcoming = trio.Event()

    async def wait(self) -> None:
        await self.upcoming.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


def next_tick(seconds: float) -> float:
    """A deadline within `seconds`. Tasks that repeat by it share their wake-ups."""
    return (trio.current_time() // seconds + 1) * seconds


@asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks end with the block, and whose first error is raised by itself."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        error: BaseException = group.split(trio.Cancelled)[1] or group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def race(*functions: Callable[[], Awaitable[Any]]) -> None:
    """Run until the first of them ends."""

    async def run(function: Callable[[], Awaitable[Any]]) -> None:
        await function()
        nursery.cancel_scope.cancel()

    async with background() as nursery:
        for function in functions:
            nursery.start_soon(run, function)
        await trio.sleep_forever()
