"""A model's grammars, which live in a child process that starts when the first is wanted.

llguidance holds the GIL for seconds while it reads a large vocabulary, and it parses what clients
send. In a process of its own, neither that, compiling nor a crash holds up other requests. A slow
mask does, since the steps behind its own wait for it, up to _MASK_SECONDS.
"""

import math
import socket
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from itertools import count

import trio

from cake.api.errors import ApiError
from cake.api.serving import Grammar
from cake.net.link import Link, LinkError
from cake.service.children import child
from cake.service.logs import log
from cake.service.tasks import race
from cake.wire.guides import Ask, Told, Turn, Vocabulary

_MASK_SECONDS = 10  # far more than llguidance's own limits allow a step

Result = tuple[bytes, ...] | ApiError


class Guides:
    def __init__(self) -> None:
        self._numbers, self._dropped = count(), deque[int]()
        self._compiled: set[int] = set()  # in the process that is running now
        self._asks, self._queue = trio.open_memory_channel[Ask](math.inf)
        self._open, self._process = False, trio.CancelScope()
        self._waiting: dict[int, trio.MemorySendChannel[Told]] = {}

    def number(self, owner: object) -> int:
        """Names something that the process keeps for as long as `owner` exists."""
        weakref.finalize(owner, self._dropped.append, number := next(self._numbers))
        return number

    async def compile(self, lark: str) -> Grammar:
        if not self._open:
            raise ApiError(503, "the model is no longer loaded")
        grammar = Grammar()
        grammar.number = self.number(grammar)
        if not (told := await anext(self._ask(grammar.number, lark, ()), None)):
            raise ApiError(503, "the process that compiles grammars ended")
        if isinstance(error := told.results[0], str):
            raise ApiError(400, f"the output's format cannot be enforced: {error}")
        self._compiled.add(grammar.number)
        return grammar

    def masks(self, turns: Sequence[Turn]) -> Callable[[], Awaitable[list[Result]]]:
        """Asks at once, so that no turn is lost to a cancellation. The result waits for them."""
        known = tuple(turn for turn in turns if turn.grammar in self._compiled)
        answers = self._ask(next(self._numbers), None, known) if known else None

        async def wait() -> list[Result]:
            results: dict[int, Result] = {}
            with trio.move_on_after(_MASK_SECONDS) as waiting:
                told = await anext(answers, None) if answers else None
                for turn, result in zip(known, told.results if told else (), strict=False):
                    results[turn.answer] = _too_hard(result) if isinstance(result, str) else result
            if waiting.cancelled_caught:
                self._process.cancel()
            lost = "the process that follows grammars ended or hung"
            return [results.get(turn.answer) or ApiError(503, lost) for turn in turns]

        return wait

    def _ask(
        self, number: int, lark: str | None, turns: tuple[Turn, ...]
    ) -> trio.MemoryReceiveChannel[Told]:
        dropped = tuple(self._dropped.popleft() for _ in range(len(self._dropped)))
        self._compiled.difference_update(dropped)
        self._waiting[number], answers = trio.open_memory_channel[Told](1)
        self._asks.send_nowait(Ask(number, lark, turns, dropped))
        return answers

    async def run(self, vocabulary: Vocabulary) -> None:
        self._open = True
        try:
            async for first in self._queue:
                try:
                    with trio.CancelScope() as self._process:
                        await self._keep_process(vocabulary, first)
                except (LinkError, OSError) as error:
                    log.error("the grammar process ended", error=str(error))
                self._give_up()
        finally:
            self._open = False
            self._give_up()

    async def _keep_process(self, vocabulary: Vocabulary, first: Ask) -> None:
        ours, theirs = socket.socketpair()
        with Link.plain(ours) as link, theirs:
            descriptor = theirs.fileno()
            async with child("cake.master.guiding", [str(descriptor)], {}, [descriptor], None):
                theirs.close()
                await self._relay(link, vocabulary, first)

    async def _relay(self, link: Link, vocabulary: Vocabulary, first: Ask) -> None:
        async def send() -> None:
            await link.send(vocabulary)
            await link.send(first)
            async for ask in self._queue:
                await link.send(ask)

        async def receive() -> None:
            while True:
                told = await link.receive(Told)
                self._waiting.pop(told.number).send_nowait(told)

        await race(send, receive)

    def _give_up(self) -> None:
        self._compiled.clear()
        while self._queue.statistics().current_buffer_used:
            self._queue.receive_nowait()
        while self._waiting:
            self._waiting.popitem()[1].close()


def _too_hard(reason: str) -> ApiError:
    return ApiError(400, f"the output's format could not be followed: {reason}")
