"""Continuous batching without phases.

A sequence has known tokens and computed tokens, and each step spends a budget closing the gap.
A sequence with no gap is waiting for its next token to come back. To preempt it, or to move it to
a new pipeline, is to set its count to zero.

Every stage runs steps in the order given. So the chunks of a prompt may follow each other down
the pipeline, and a page may be reused while steps that mention it are still in flight.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from cake.scheduling.pages import Pages


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    limit: int  # the most tokens that it may reach
    stop_ids: frozenset[int] = frozenset()
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    finish: str | None = None  # "stop", "length" or "aborted"

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    samples: bool  # whether the token at `end` is to be chosen


Step = list[Chunk]


class Scheduler:
    def __init__(self, pages: Pages, stages: int, budget: int) -> None:
        """`budget` is the most tokens in a step."""
        self.pages, self._stages, self._budget = pages, stages, budget
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first, and each holds pages
        self._in_flight: deque[Step] = deque()
        self.admitting = True  # whether waiting sequences may start

    def add(self, sequence: Sequence) -> None:
        assert 0 < len(sequence.tokens) < sequence.limit <= self.pages.total * self.pages.size
        sequence.computed, sequence.pages = 0, []
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        if sequence.finish is None:
            sequence.finish = reason
            (self.running if sequence.pages else self.waiting).remove(sequence)
            self.pages.release(sequence.pages)

    def schedule(self) -> Step:
        """The next step to send, which is empty if there is none for now."""
        # Prompts keep a spare step queued, so that a stage never waits for a slower neighbour's.
        spare = any(sequence.gap > 1 for sequence in self.running)
        if len(self._in_flight) >= self._stages + spare:
            return []
        self._make_room()
        step = self._decoding()
        budget = self._budget - len(step)
        while budget and (sequence := self._next_prompt()):
            step.append(self._advance(sequence, min(budget, sequence.gap)))
            budget -= step[-1].end - step[-1].start
        if step:
            self._in_flight.append(step)
        return step

    def apply(self, tokens: list[int | None]) -> list[Sequence]:
        """Take the oldest step's sampled tokens, and return the sequences that changed.

        None stands for a token that could not be computed, and aborts its sequence.
        """
        changed = []
        sampling = [chunk for chunk in self._in_flight.popleft() if chunk.samples]
        for (sequence, _, position, _), token in zip(sampling, tokens, strict=True):
            if sequence.finish or position != len(sequence.tokens):  # sampled twice, if preempted
                continue
            changed.append(sequence)
            if token is None:
                self.finish(sequence, "aborted")
                continue
            sequence.tokens.append(token)
            if token in sequence.stop_ids:
                self.finish(sequence, "stop")
            elif len(sequence.tokens) >= sequence.limit:
                self.finish(sequence, "length")
        return changed

    def _make_room(self) -> None:
        """Give running sequences pages for their tokens, preempting the youngest if need be."""
        for sequence in self.running:  # preemption only ever shortens the part still to come
            while sequence.pages and not self.pages.grow(sequence.pages, len(sequence.tokens)):
                youngest = self.running.pop()
                self.pages.release(youngest.pages)
                youngest.computed = 0
                self.waiting.appendleft(youngest)

    def _decoding(self) -> Step:
        """An even share of the decoding sequences, so that every stage has some to work on."""
        share = -(-sum(sequence.gap <= 1 for sequence in self.running) // self._stages)
        ready = [sequence for sequence in self.running if sequence.gap == 1]
        return [self._advance(sequence, 1) for sequence in ready[:share]]

    def _next_prompt(self) -> Sequence | None:
        for sequence in self.running:
            if sequence.gap > 1:
                return sequence
        if (
            not (self.waiting and self.admitting)
            or len(self.running) >= self._stages * self._budget
        ):
            return None
        if not self.pages.grow(self.waiting[0].pages, len(self.waiting[0].tokens)):
            return None
        self.running.append(self.waiting.popleft())
        return self.running[-1]

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        sequence.computed += count
        return Chunk(sequence, sequence.computed - count, sequence.computed, sequence.gap == 0)
