"""Splits a model's reply, as it is written, into reasoning, text and tool calls.

The result does not depend on how the reply was cut into pieces. White space beside a marker is
dropped; all other text is kept, and what only looks like a call is given as text.
"""

import re
from functools import partial
from itertools import groupby
from typing import NamedTuple

from cake.text.calls import Calls, Kind
from cake.text.chat import Chat
from cake.text.markup import SIGNS, Markup
from cake.text.prompts import Start
from cake.text.scanner import Scanner, Steps

_NO_SIGNS = dict.fromkeys(map(ord, SIGNS.values()))
# What follows a false start is read again, so a model that loops on them is soon read as text.
_LONG_FALSE_START, _MOST_FALSE_STARTS = 1000, 8
_FUNCTION = "<function="
_OPENERS = {
    "hermes": ("<tool_call>",),
    "xml": ("<tool_call>", _FUNCTION),  # Qwen3-Coder often leaves the outer tag out
    "llama": ("<|python_tag|>",),
    "mistral": ("[TOOL_CALLS]",),
    "mistral-list": ("[TOOL_CALLS]",),
    "harmony": (),
}


class Piece(NamedTuple):
    kind: Kind
    text: str


class Reader:
    def __init__(self, markup: Markup, chat: Chat, start: Start) -> None:
        self._markup, self._chat, self._scanner = markup, chat, Scanner()
        tools = {tool.name: tool for tool in chat.tools}
        self._calls = Calls(self._scanner, markup, tools, self._emit)
        self._openers = [*map(markup.seen, _OPENERS[markup.style])] if tools else []
        self._text, self._thought = partial(self._emit, "text"), partial(self._emit, "reasoning")
        self._pieces: list[Piece] = []
        self._calls_begun = self._false_starts = 0
        self._steps = (self._harmony if markup.style == "harmony" else self._reply)(start)
        self.is_reasoning = start == "reasoning"

    @property
    def held(self) -> int:
        """How many characters are not yet known to be text."""
        return len(self._scanner.rest)

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        self._scanner.feed(self._steps, text, last)
        pieces, self._pieces = self._pieces, []
        if len(pieces) < 2:
            return pieces
        runs = groupby(pieces, lambda piece: piece.kind)
        return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]

    def _emit(self, kind: Kind, text: str) -> None:
        self._calls_begun += kind == "call"
        if (text := text.translate(_NO_SIGNS)) or kind == "called":
            self._pieces.append(Piece(kind, text))

    def _reply(self, start: Start) -> Steps[None]:
        scanner = self._scanner
        if start != "answering":
            yield from self._reasoning(start == "reasoning")
            if self._markup.style == "llama" and self._openers:  # its calls need no marker
                yield from self._attempt(self._llama())
        if self._chat.schema is not None:  # JSON may quote a marker
            scanner.mark()
            opener = yield from scanner.accept(*self._openers)
            scanner.rewind()
            self._openers = self._openers if opener else []
        while opener := (yield from scanner.until(self._openers, self._text, trim=True)):
            space = yield from scanner.before(opener)
            yield from self._attempt(self._call(opener), f"{space}{opener}")

    def _reasoning(self, inside: bool) -> Steps[None]:
        scanner, (opening, closing) = self._scanner, map(self._markup.seen, self._markup.think)
        scanner.mark()
        marker = yield from scanner.accept(opening, closing)
        if not marker and not inside:
            scanner.rewind()
            return
        if marker != closing:
            yield from self._reason_until(closing)
        self.is_reasoning = False
        yield from scanner.peek()

    def _reason_until(self, *ends: str) -> Steps[None]:
        self.is_reasoning = True
        yield from self._scanner.peek()
        yield from self._scanner.until(ends, self._thought, trim=True)
        self.is_reasoning = False
        yield from self._scanner.accept(*ends)

    def _attempt(self, call: Steps[bool], opening: str = "") -> Steps[None]:
        """If it is no call, its `opening` is text, and the rest is read again."""
        scanner, begun = self._scanner, self._calls_begun
        scanner.mark()
        if (yield from call):
            yield from scanner.peek()
            return
        if self._calls_begun == begun:
            self._text(opening)
        self._false_starts += scanner.rewind() > _LONG_FALSE_START
        if self._false_starts >= _MOST_FALSE_STARTS:
            self._openers = []

    def _call(self, opener: str) -> Steps[bool]:
        style, calls, scanner = self._markup.style, self._calls, self._scanner
        if style not in ("hermes", "xml"):
            return (yield from self._llama() if style == "llama" else calls.read_mistral())
        if style == "xml" and opener != _FUNCTION and not (yield from scanner.accept(_FUNCTION)):
            return False
        if called := (yield from calls.read_xml() if style == "xml" else calls.read_object()):
            yield from scanner.accept(self._markup.seen("</tool_call>"))
        return called

    def _llama(self) -> Steps[bool]:
        while (yield from self._calls.read_object()):
            yield from self._scanner.accept(";")
            if (yield from self._scanner.peek()) != "{":
                return True
            self._scanner.mark()
        return False

    def _harmony(self, start: Start) -> Steps[None]:
        """Messages, each a header that names its channel and perhaps a function, and a body."""
        scanner, seen = self._scanner, self._markup.seen
        ends = seen("<|end|>"), seen("<|call|>")
        header: str | None = "" if start == "answering" else (yield from self._header())
        while header is not None:
            if function := re.search(r"to=functions\.([\w.:/-]+)", header):
                yield from self._attempt(self._calls.read_arguments(function[1]))
            if not function and f"{seen('<|channel|>')}analysis" in header:
                yield from self._reason_until(*ends)
            else:
                scanner.take(len((yield from scanner.until(ends, self._text))))
            header = yield from self._header()

    def _header(self) -> Steps[str | None]:
        scanner, seen = self._scanner, self._markup.seen
        scanner.mark()
        begins = yield from scanner.accept(seen("<|start|>"), seen("<|channel|>"), "to=")
        ahead = len(scanner.rest)
        left = ahead + scanner.rewind()
        if begins:
            return (yield from scanner.before(seen("<|message|>")))
        return "" if left else None  # the model wrote no header, or nothing more
