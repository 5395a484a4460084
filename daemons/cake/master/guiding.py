"""The program of the process that compiles and follows one model's grammars."""

import socket
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import trio

from cake.net.link import Link, LinkError
from cake.service.children import exit_with_parent
from cake.service.tasks import background
from cake.text.grammars import Compiler, GrammarError, Guide
from cake.wire.guides import Ask, Told, Turn, Vocabulary

_REMEMBERED = 16  # grammars, since an agent sends the same tools with every turn
_AT_ONCE = 4


class Server:
    def __init__(self, link: Link, vocabulary: Vocabulary) -> None:
        compiler = Compiler(Path(vocabulary.tokenizer), vocabulary.size, vocabulary.stop_ids)
        self._link, self._compile = link, lru_cache(_REMEMBERED)(compiler.compile)
        self._guides: dict[int, Guide] = {}  # a grammar is a guide that never moves
        self._compiling: dict[int, trio.CancelScope] = {}
        self._threads = trio.CapacityLimiter(_AT_ONCE)

    async def serve(self) -> None:
        async with background() as nursery:
            while True:
                ask = await self._link.receive(Ask)
                if ask.lark is None:
                    await self._link.send(Told(ask.number, tuple(map(self._take, ask.turns))))
                else:
                    scope = self._compiling[ask.number] = trio.CancelScope()
                    nursery.start_soon(self._add, ask.number, ask.lark, scope)
                for number in ask.dropped:
                    self._guides.pop(number, None)
                    self._compiling.pop(number, trio.CancelScope()).cancel()

    async def _add(self, number: int, lark: str, scope: trio.CancelScope) -> None:
        result: tuple[bytes, ...] | str = ()
        try:
            with scope:
                guide = await trio.to_thread.run_sync(self._compile, lark, limiter=self._threads)
            if not scope.cancel_called:
                self._guides[number] = guide
        except GrammarError as error:
            result = str(error)
        await self._link.send(Told(number, (result,)))

    def _take(self, turn: Turn) -> tuple[bytes, ...] | str:
        if turn.answer not in self._guides:
            self._guides[turn.answer] = self._guides[turn.grammar].copy()
        try:
            return tuple(self._guides[turn.answer].masks(turn.tokens, turn.guesses, turn.count))
        except GrammarError as error:
            return str(error)


async def _main(descriptor: int) -> None:
    with Link.plain(socket.socket(fileno=descriptor)) as link, suppress(LinkError):
        await Server(link, await link.receive(Vocabulary)).serve()


if __name__ == "__main__":
    exit_with_parent()
    trio.run(_main, int(sys.argv[1]))
