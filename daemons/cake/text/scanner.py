"""Reads text that arrives in pieces as if it were all there.

Each method is a generator that yields when it needs more text, so a parser built from them with
`yield from` gives the same result however the text was cut.
"""

import json
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]


class Scanner:
    def __init__(self) -> None:
        self.rest, self.ended = "", False
        self._taken: list[str] = []

    def take(self, count: int) -> str:
        text, self.rest = self.rest[:count], self.rest[count:]
        self._taken.append(text)
        return text

    def mark(self) -> None:
        self._taken.clear()

    def rewind(self) -> None:
        """Put back all that was taken since the mark."""
        self.rest = "".join(self._taken) + self.rest
        self.mark()

    def peek(self) -> Steps[str]:
        """Skips white space, and returns the next character, or nothing at the end."""
        while True:
            self.take(len(self.rest) - len(self.rest.lstrip()))
            if self.rest or self.ended:
                return self.rest[:1]
            yield

    def accept(self, *words: str, spaced: bool = True) -> Steps[str]:
        """Takes the word that comes next, if it is one of these."""
        if spaced:
            yield from self.peek()
        while True:
            if found := next((word for word in words if self.rest.startswith(word)), ""):
                return self.take(len(found))
            if self.ended or not any(word.startswith(self.rest) for word in words):
                return ""
            yield

    def until(self, words: Sequence[str], sink: Sink, trim: bool = False) -> Steps[str]:
        """Passes on the text before the first of `words`, and returns that word without taking it.

        With `trim`, the white space before the word is left too.
        """
        while True:
            found = [(at, word) for word in words if (at := self.rest.find(word)) >= 0]
            at, word = min(found, default=(len(self.rest), ""))
            if words and not word and not self.ended:
                at = self._undecided(words)
            if trim and words and (word or not self.ended):
                at = len(self.rest[:at].rstrip())
            if at:
                sink(self.take(at))
            if word or self.ended:
                return word
            yield

    def _undecided(self, words: Sequence[str]) -> int:
        """Where the text starts that could still become one of `words`."""
        first = max(0, len(self.rest) - max(map(len, words)))
        starts = range(first, len(self.rest))
        return next(
            (at for at in starts if any(word.startswith(self.rest[at:]) for word in words)),
            len(self.rest),
        )

    def before(self, *words: str) -> Steps[str | None]:
        """Takes the first of `words`, and returns the text before it. None if none comes."""
        pieces: list[str] = []
        word = yield from self.until(words, pieces.append)
        self.take(len(word))
        return "".join(pieces) if word else None

    def json(self, sink: Callable[[str], bool]) -> Steps[bool]:
        """Passes on one object, array or string while `sink` agrees, and says if it was closed.

        It checks only the nesting. Models often leave a string's line breaks bare, so those are
        escaped.
        """
        depth, quoted, escaped = 0, False, False
        while True:
            piece: list[str] = []
            for character in self.rest:
                bare = quoted and not escaped and character < " "
                piece.append(json.dumps(character)[1:-1] if bare else character)
                if quoted:
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                else:
                    quoted = character == '"'
                    depth += (character in "{[") - (character in "}]")
                if depth <= 0 and not quoted:
                    self.take(len(piece))
                    return sink("".join(piece))
            self.take(len(piece))
            if not sink("".join(piece)) or self.ended:
                return False
            yield
