"""Splits a model's reply, as it is written, into reasoning, text and tool calls.

The result does not depend on how the reply was cut into pieces. White space beside a marker is
dropped; all other text is kept, and what only looks like a call is given as text.
"""

import re
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cake.text.calls import Calls, Kind
from cake.text.chat import Chat
from cake.text.markup import SIGNS, Markup
from cake.text.prompts import Start
from cake.text.scanner import Scanner, Steps

_NO_SIGNS = dict.fromkeys(map(ord, SIGNS.values()))
_OPENERS = {
    "hermes": ("<tool_call>",),
    "xml": ("<tool_call>", "<function="),  # Qwen3-Coder often leaves the outer tag out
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
        self._steps = (self._harmony if markup.style == "harmony" else self._reply)(start)
        self.is_reasoning = start == "reasoning"

    @property
    def held(self) -> int:
        """How many characters are not yet known to be text."""
        return len(self._scanner.rest)

    def feed(self, text: str, last: bool = False) -> list[Piece]:
        self._scanner.rest += text
        self._scanner.ended = last
        with suppress(StopIteration):
            next(self._steps)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _emit(self, kind: Kind, text: str) -> None:
        if (text := text.translate(_NO_SIGNS)) or kind == "called":
            self._pieces.append(Piece(kind, text))

    def _reply(self, start: Start) -> Steps[None]:
        scanner = self._scanner
        if start != "answering":
            yield from self._reasoning(start == "reasoning")
            if self._markup.style == "llama" and self._openers:  # its calls need no marker
                yield from self._attempt(self._llama(), "")
        if self._chat.schema is not None:  # JSON may quote a marker
            scanner.mark()
            opener = yield from scanner.accept(*self._openers)
            scanner.rewind()
            self._openers = self._openers if opener else []
        while opener := (yield from scanner.until(self._openers, self._text, trim=True)):
            yield from self._attempt(self._call(opener), opener)

    def _reasoning(self, inside: bool) -> Steps[None]:
        scanner, (opening, closing) = self._scanner, map(self._markup.seen, self._markup.think)
        scanner.mark()
        marker = yield from scanner.accept(opening, closing)
        if not marker and not inside:
            return scanner.rewind()
        if marker != closing:
            yield from self._reason_until(closing)
        self.is_reasoning = False
        yield from scanner.peek()
        return None

    def _reason_until(self, *ends: str) -> Steps[None]:
        self.is_reasoning = True
        yield from self._scanner.peek()
        yield from self._scanner.until(ends, self._thought, trim=True)
        self.is_reasoning = False
        yield from self._scanner.accept(*ends)

    def _attempt(self, call: Steps[bool], opener: str) -> Steps[None]:
        scanner = self._scanner
        scanner.mark()
        if (yield from call):
            yield from scanner.peek()
            return
        scanner.rewind()
        if opener and scanner.rest.lstrip().startswith(opener):
            self._text(scanner.take(scanner.rest.index(opener) + len(opener)))

    def _call(self, opener: str) -> Steps[bool]:
        style, calls = self._markup.style, self._calls
        if opener != "<function=":
            yield from self._scanner.accept(opener)
        if style not in ("hermes", "xml"):
            return (yield from self._llama() if style == "llama" else calls.read_mistral())
        if called := (yield from calls.read_xml() if style == "xml" else calls.read_object()):
            yield from self._scanner.accept(self._markup.seen("</tool_call>"))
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
                yield from self._attempt(self._calls.read_arguments(function[1]), "")
            if not function and f"{seen('<|channel|>')}analysis" in header:
                yield from self._reason_until(*ends)
            else:
                scanner.take(len((yield from scanner.until(ends, self._text))))
            header = yield from self._header()

    def _header(self) -> Steps[str | None]:
        scanner, seen = self._scanner, self._markup.seen
        scanner.mark()
        begins = yield from scanner.accept(seen("<|start|>"), seen("<|channel|>"), "to=")
        cut_off = scanner.ended and not begins
        scanner.rewind()
        if begins:
            return (yield from scanner.before(seen("<|message|>")))
        return None if cut_off and not scanner.rest else ""  # the model wrote no header
