"""Continuous batching without phases.

A sequence has known tokens and computed tokens, and each step spends a budget closing the gap.
A sequence with no gap is waiting for its next token to come back. A prefix hit raises its count.
Preemption, a wrong draft and a new pipeline all lower it.

Every stage runs steps in the order given. So the chunks of a prompt, or of a draft, may follow
each other down the pipeline, and a page may be shared or reused while steps are still in flight.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from cake.scheduling.drafts import Lookup
from cake.scheduling.pages import Pages, Table

# A CPU multiplies four rows in the time that it takes to read the weights, and eight in half as
# long again. Drafts fill a step to the first, or for a sequence alone in its step, to the second.
_FREE_ROWS, _CHEAP_ROWS = 4, 8


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    limit: int  # the most tokens that it may reach
    stop_ids: frozenset[int] = frozenset()
    lookup: Lookup | None = None
    draft: list[int] = field(default_factory=list)  # guesses past `tokens`, all of them in flight
    computed: int = 0  # which counts the draft
    epoch: int = 0  # results from an earlier one are void
    table: Table = field(default_factory=Table)
    cached: int | None = None  # tokens that it found already computed when it first started
    finish: str | None = None  # "stop", "length" or "aborted"

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    def rewind(self, computed: int) -> None:
        self.computed, self.draft, self.epoch = computed, [], self.epoch + 1


class Chunk(NamedTuple):
    sequence: Sequence
    epoch: int
    start: int
    ids: list[int]
    samples: int  # how many of its last rows choose the token after them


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
        sequence.rewind(0)
        sequence.table = Table()
        self.waiting.append(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        if sequence.finish is None:
            sequence.finish = reason
            (self.running if sequence.table.pages else self.waiting).remove(sequence)
            self._release(sequence)

    def schedule(self) -> Step:
        """The next step to send, which is empty if there is none for now."""
        # Prompts keep a spare step queued, so that a stage never waits for a slower neighbour's.
        prompting = any(sequence.gap > 1 for sequence in self.running)
        if len(self._in_flight) >= self._stages + prompting:
            return []
        self._make_room()
        step = [self._advance(sequence, 1) for sequence in self._decoding()]
        rows = len(step)
        while rows < self._budget and (sequence := self._next_prompt()):
            step.append(self._advance(sequence, min(self._budget - rows, sequence.gap)))
            rows += len(step[-1].ids)
        if step := self._with_drafts(step, rows) if step else self._drafts_alone():
            self._in_flight.append(step)
        return step

    def apply(self, tokens: list[int | None]) -> list[Sequence]:
        """Take the oldest step's sampled tokens, and return the sequences that changed.

        None stands for a token that could not be computed, and aborts its sequence.
        """
        step, results, changed = self._in_flight.popleft(), iter(tokens), {}
        assert len(tokens) == sum(chunk.samples for chunk in step)
        for chunk in step:
            for token in islice(results, chunk.samples):
                if chunk.epoch == chunk.sequence.epoch:
                    self._accept(chunk.sequence, token)
                    changed[chunk.sequence] = True
        return list(changed)

    def _accept(self, sequence: Sequence, token: int | None) -> None:
        if token is None:
            return self.finish(sequence, "aborted")
        sequence.tokens.append(token)
        if sequence.draft and sequence.lookup:
            sequence.lookup.learn(right := sequence.draft.pop(0) == token)
            if not right:
                sequence.rewind(len(sequence.tokens) - 1)
        self._publish(sequence)
        if token in sequence.stop_ids or len(sequence.tokens) >= sequence.limit:
            self.finish(sequence, "stop" if token in sequence.stop_ids else "length")
        return None

    def _release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.table)
        sequence.rewind(0)

    def _publish(self, sequence: Sequence) -> None:
        computed = min(sequence.computed, len(sequence.tokens))
        self.pages.publish(sequence.table, sequence.tokens, computed)

    def _make_room(self) -> None:
        """Give running sequences pages for their tokens, preempting the youngest if need be."""
        for sequence in self.running:  # preemption only ever shortens the part still to come
            while sequence.table.pages and not self.pages.grow(
                sequence.table, len(sequence.tokens)
            ):
                self.waiting.appendleft(self.running.pop())
                self._release(self.waiting[0])

    def _decoding(self) -> list[Sequence]:
        """An even share of the decoding sequences, so that every stage has some to work on."""
        share = -(-sum(sequence.gap <= 1 for sequence in self.running) // self._stages)
        return [sequence for sequence in self.running if sequence.gap == 1][:share]

    def _next_prompt(self) -> Sequence | None:
        for sequence in self.running:
            if sequence.gap > 1:
                return sequence
        full = len(self.running) >= self._stages * self._budget
        if full or not (self.waiting and self.admitting):
            return None
        sequence = self.waiting[0]
        if (hits := self.pages.open(sequence.table, sequence.tokens)) is None:
            return None
        sequence.computed, sequence.cached = (
            hits,
            hits if sequence.cached is None else sequence.cached,
        )
        self.running.append(self.waiting.popleft())
        return sequence

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        start, sequence.computed = sequence.computed, sequence.computed + count
        self._publish(sequence)
        ids = sequence.tokens[start : start + count]
        return Chunk(sequence, sequence.epoch, start, ids, int(sequence.gap == 0))

    def _with_drafts(self, step: Step, rows: int) -> Step:
        """Spend the rows that cost little on guesses."""
        room = min(_CHEAP_ROWS if len(step) == 1 else _FREE_ROWS, self._budget) - rows
        for index, chunk in enumerate(step):
            if room > 0 and chunk.samples and (guess := self._draft(chunk.sequence, room)):
                step[index] = chunk._replace(ids=chunk.ids + guess, samples=1 + len(guess))
                room -= len(guess)
        return step

    def _drafts_alone(self) -> Step:
        """Give an idle stage the guesses that follow those still being checked."""
        for sequence in self.running if len(self._in_flight) < self._stages else ():
            start = sequence.computed
            if sequence.gap <= 0 and (
                guess := self._draft(sequence, min(_CHEAP_ROWS, self._budget), sure=True)
            ):
                return [Chunk(sequence, sequence.epoch, start, guess, len(guess))]
        return []

    def _draft(self, sequence: Sequence, most: int, sure: bool = False) -> list[int]:
        most = min(most, sequence.limit - 1 - sequence.computed)
        if not sequence.lookup or most <= 0:
            return []
        guess = sequence.lookup.propose(sequence.tokens, sequence.draft, most, sure)
        if not self.pages.grow(sequence.table, sequence.computed + len(guess)):
            return []
        sequence.draft += guess
        sequence.computed += len(guess)
        return guess
