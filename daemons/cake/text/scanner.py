"""Reads text that arrives in pieces as if it were all there.

Each method is a generator that yields when it needs more text, so a parser built from them with
`yield from` gives the same result however the text was cut. The parser sees one short piece at a
time, even after a rewind, so no step takes longer as the text grows.
"""

import re
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

_PIECE = 256  # characters
_MOST_TRIMMED = 100


def _cut(text: str) -> list[str]:
    return [text[at : at + _PIECE] for at in range(0, len(text) or 1, _PIECE)]


class Scanner:
    def __init__(self) -> None:
        self.rest, self.ended = "", False
        self._taken: list[str] = []
        self._coming = deque[str]()

    def feed(self, parser: Steps[None], text: str, last: bool) -> None:
        """Runs the parser until it needs text that has not come."""
        self._coming += (text,) if len(text) <= _PIECE else _cut(text)
        while self._coming:
            self.rest += self._coming.popleft()
            self.ended = last and not self._coming
            next(parser, None)

    def take(self, count: int) -> str:
        text, self.rest = self.rest[:count], self.rest[count:]
        self._taken.append(text)
        return text

    def mark(self) -> None:
        self._taken.clear()

    def rewind(self) -> int:
        """Put back all that was taken since the mark, and say how many characters that is."""
        taken = "".join(self._taken)
        self._coming.extendleft(reversed(_cut(taken + self.rest)))
        self.rest, self.ended = "", False
        self.mark()
        return len(taken)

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

        With `trim`, the white space before the word is left too, up to _MOST_TRIMMED characters.
        """
        while True:
            found = [(at, word) for word in words if (at := self.rest.find(word)) >= 0]
            at, word = min(found, default=(len(self.rest), ""))
            if words and not word and not self.ended:
                at = self._undecided(words)
            if trim and words and (word or not self.ended):
                at = max(len(self.rest[:at].rstrip()), at - _MOST_TRIMMED)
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

    def run(self, characters: re.Pattern[str], sink: Sink) -> Steps[None]:
        """Passes on all that `[...]*` matches. After it, `rest` is empty only at the end."""
        while True:
            if (found := characters.match(self.rest)) and found.end():
                sink(self.take(found.end()))
            if self.rest or self.ended:
                return
            yield

    def match(self, pattern: re.Pattern[str], longest: int) -> Steps[str]:
        """Takes what matches next, if anything. No match may be the start of another."""
        while not (found := pattern.match(self.rest)):
            if self.ended or len(self.rest) >= longest:
                return ""
            yield
        return self.take(found.end())
