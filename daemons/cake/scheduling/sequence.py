"""A request's tokens, and how far they have been computed."""

import sys
from dataclasses import dataclass, field
from typing import NamedTuple

from cake.scheduling.drafts import Guesser
from cake.scheduling.pages import Table


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    limit: int  # the most tokens that it may reach
    stop_ids: frozenset[int] = frozenset()
    guesser: Guesser | None = None
    background: bool = False
    reusable: int = sys.maxsize  # the most tokens that a prefix hit may supply
    # A draft model's sequence pauses at its horizon, and may lose the tokens past the settled ones.
    settled: int = sys.maxsize
    horizon: int = sys.maxsize
    draft: list[int] = field(default_factory=list)  # guesses past `tokens`, all of them in flight
    computed: int = 0  # which counts the draft
    epoch: int = 0  # results from an earlier one are void
    cached: int | None = None  # tokens that it found already computed when it first started
    finish: str | None = None  # "stop", "length" or "aborted"

    def __post_init__(self) -> None:
        self.table = Table(len(self.tokens))

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def certain(self) -> int:
        return min(len(self.tokens), self.settled)

    def rewind(self, computed: int) -> None:
        self.computed, self.draft, self.epoch = computed, [], self.epoch + 1

    def follow(self, tokens: list[int], horizon: int) -> None:
        """Settle on `tokens`, which extend the settled ones, and keep the guesses that agree."""
        same, shared = self.certain, min(len(tokens), len(self.tokens))
        while same < shared and tokens[same] == self.tokens[same]:
            same += 1
        if same < len(tokens):
            self.tokens[same:] = tokens[same:]
            self.rewind(min(self.computed, same))
        self.settled, self.horizon = len(tokens), horizon


class Chunk(NamedTuple):
    sequence: Sequence
    epoch: int
    start: int
    ids: list[int]
    samples: int  # how many of its last rows choose the token after them
    slots: tuple[int, int] = (0, 0)  # the recurrent states that it reads and writes


Step = list[Chunk]
