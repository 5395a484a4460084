"""Continuous batching without phases.

A sequence has known tokens and computed tokens, and each step spends a budget closing the gap.
A sequence with no gap is waiting for its next token to come back. A prefix hit raises its count.
Preemption, a wrong draft and a new pipeline all lower it.

Every stage runs steps in the order given. So the chunks of a prompt, or of a draft, may follow
each other down the pipeline, and a page may be shared or reused while steps are still in flight.
Within one step nothing is reused: sequences are preempted only before it is begun.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from cake.scheduling.pages import Pages, Table
from cake.scheduling.sequence import Chunk, Sequence, Step

LONGEST_DRAFT = 8  # rows of one sequence in one step, unless the plan allows more
_OVERTAKING = 4  # how many times shorter a prompt must be to start beside another


@dataclass
class Lane:
    """The sequences of one priority."""

    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)  # oldest first, and each holds pages


class Scheduler:
    def __init__(
        self,
        pages: Pages,
        stages: int,
        budget: int,
        longest: int = 0,
        totals: Counter[str] | None = None,
        draft_rows: int = 0,
    ) -> None:
        """A step has up to `budget` tokens, or `longest` if it holds up no stream."""
        self.pages, self._stages, self._budget = pages, stages, budget
        self._longest = max(longest, budget)
        self.totals = Counter[str]() if totals is None else totals
        # A CPU multiplies four rows in the time that it takes to read the weights, and eight in
        # half as long again. A card, whose steps are longer, multiplies 32.
        self._free_rows = min(max(4, budget // 16), 32, budget)
        self._longest_draft = min(max(LONGEST_DRAFT, draft_rows), budget)
        self._front, self._back = self._lanes = Lane(), Lane()
        self._in_flight: deque[Step] = deque()
        self.admitting = True  # whether waiting sequences may start
        self.holding = False  # whether the last step was put off for a draft model's guesses

    @property
    def running(self) -> list[Sequence]:
        return self._front.running + self._back.running

    def add(self, sequence: Sequence) -> None:
        assert 0 < len(sequence.tokens) < sequence.limit <= self.pages.full.total * self.pages.size
        assert not (sequence.guesser and self.pages.states.total)  # a state cannot be taken back
        sequence.rewind(0)
        sequence.table = Table(sequence.table.prompt)
        self._lanes[sequence.background].waiting.append(sequence)

    def finish(self, sequence: Sequence, reason: str) -> None:
        if sequence.finish is None:
            sequence.finish, lane = reason, self._lanes[sequence.background]
            (lane.running if sequence.table.pages else lane.waiting).remove(sequence)
            self._release(sequence)

    def schedule(self) -> Step:
        """The next step to send, which is empty if there is none for now."""
        lane = self._front if self._front.running or self._front.waiting else self._back
        # Prompts keep a spare step queued, so that a stage never waits for a slower neighbour's.
        prompting, self.holding = any(sequence.gap > 1 for sequence in lane.running), False
        if len(self._in_flight) >= self._stages + prompting:
            return []
        self._make_room()
        decoding = self._decoding(lane)
        if decoding and not prompting and self._awaits_guesses(decoding):
            self.holding = True
            return []
        streaming = any(sequence.gap <= 1 for sequence in lane.running)
        step = self._fill(lane, decoding, self._budget if streaming else self._longest)
        step = self._with_drafts(step) if step else self._drafts_alone(lane)
        if lane is self._front and (self._back.running or self._back.waiting):
            room = max(0, self._free_rows - sum(len(chunk.ids) for chunk in step))
            step += self._fill(self._back, self._decoding(self._back)[:room], room)
        self.pages.end_step()
        if step:
            self._in_flight.append(step)
            self.totals["steps"] += 1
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
        self.totals["generated_tokens"] += 1
        if sequence.draft and sequence.guesser:
            sequence.guesser.learn(right := sequence.draft.pop(0) == token)
            self.totals["accepted_tokens"] += right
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
        computed = min(sequence.computed, sequence.certain)
        self.pages.publish(sequence.table, sequence.tokens, computed)

    def _make_room(self) -> None:
        """Give running sequences pages for their next chunks, and the front lane its turn."""
        for sequence in self.running:
            while sequence.table.pages and not self._grow(sequence):
                self._preempt()
        waiting = self._front.waiting if self.admitting else ()
        while waiting and self._back.running and not self._room_for(waiting[0]):
            self._preempt()

    def _grow(self, sequence: Sequence) -> bool:
        table, known = sequence.table, len(sequence.tokens)
        if table.window:
            self._publish(sequence)
            self.pages.slide(table, min(sequence.computed, sequence.certain - 1))
        return self.pages.grow(table, known, min(known, sequence.computed + self._longest))

    def _preempt(self) -> None:
        """Pause the youngest of the lowest priority."""
        lane = self._back if self._back.running else self._front
        lane.waiting.appendleft(lane.running.pop())
        self._release(lane.waiting[0])
        self.totals["preemptions"] += 1

    def _decoding(self, lane: Lane) -> list[Sequence]:
        """An even share of the decoding sequences, so that every stage has some to work on."""
        active = [s for s in lane.running if s.gap <= 1 and len(s.tokens) < s.horizon]
        share = -(-len(active) // self._stages)
        return [sequence for sequence in active if sequence.gap == 1][:share]

    def _fill(self, lane: Lane, decoding: list[Sequence], rows: int) -> Step:
        step, prompts = [self._advance(sequence, 1) for sequence in decoding], self._prompts(lane)
        rows -= len(step)
        while rows > 0 and (sequence := next(prompts, None)):
            step.append(self._advance(sequence, min(rows, sequence.gap)))
            rows -= len(step[-1].ids)
        return step

    def _prompts(self, lane: Lane) -> Iterator[Sequence]:
        """Oldest first, so that later ones find its pages. Every other step, the shortest first."""
        begun = [sequence for sequence in lane.running if sequence.gap > 1]
        if begun and self.totals["steps"] % 2:
            begun += self._start(lane, min(sequence.gap for sequence in begun) // _OVERTAKING)
            begun.sort(key=lambda sequence: sequence.gap)
        yield from begun
        while not any(sequence.gap for sequence in begun) and (begun := self._start(lane)):
            yield from begun

    def _room_for(self, sequence: Sequence) -> tuple[int, int] | None:
        """What a waiting sequence would find computed, if it can start."""
        if len(self._front.running) + len(self._back.running) >= self._stages * self._budget:
            return None
        table, tokens = sequence.table, sequence.tokens
        # The last token is always computed, because its logits are wanted.
        found = self.pages.match(table, tokens, min(sequence.certain - 1, sequence.reusable))
        return found if self.pages.fits(table, len(tokens), found[1], self._longest) else None

    def _start(self, lane: Lane, longest: float = float("inf")) -> list[Sequence]:
        """Start the next in line, if there is room and it has few enough tokens to compute."""
        blocked = not self.admitting or (lane is self._back and self._front.waiting)
        if blocked or not lane.waiting or not (found := self._room_for(lane.waiting[0])):
            return []
        if len(lane.waiting[0].tokens) - (hits := found[1] * self.pages.size) > longest:
            return []
        lane.running.append(sequence := lane.waiting.popleft())
        self.pages.open(sequence.table, *found)
        sequence.computed = hits
        self._grow(sequence)
        if sequence.cached is None:
            sequence.cached = hits
            self.totals.update(prompt_tokens=sequence.table.prompt, cached_tokens=hits)
        return [sequence]

    def _advance(self, sequence: Sequence, count: int) -> Chunk:
        start, table = sequence.computed, sequence.table
        slots = self.pages.slots(table, start)
        sequence.computed = self.pages.cut(table, start, start + count)
        self._publish(sequence)
        ids = sequence.tokens[start : sequence.computed]
        return Chunk(sequence, sequence.epoch, start, ids, int(sequence.gap == 0), slots)

    def _draft_rows(self, sequences: int) -> int:
        """Drafts fill a step to the free rows, or for a sequence alone in it, a little further."""
        return self._longest_draft if sequences == 1 else self._free_rows

    def _awaits_guesses(self, decoding: list[Sequence]) -> bool:
        each = min(self._draft_rows(len(decoding)) // len(decoding), self._longest_draft) - 1
        if each <= 0:
            return False
        ready = [
            s.guesser.prepare(s.tokens, min(each, s.limit - 1 - len(s.tokens)))
            for s in decoding
            if s.guesser
        ]
        return not all(ready)

    def _with_drafts(self, step: Step) -> Step:
        room = self._draft_rows(len(step)) - sum(len(chunk.ids) for chunk in step)
        for index, chunk in enumerate(step):
            most = min(room, self._longest_draft - 1)
            if room > 0 and chunk.samples and (guess := self._draft(chunk.sequence, most)):
                step[index] = chunk._replace(ids=chunk.ids + guess, samples=1 + len(guess))
                room -= len(guess)
        return step

    def _drafts_alone(self, lane: Lane) -> Step:
        """Give an idle stage the guesses that follow those still being checked."""
        for sequence in lane.running if len(self._in_flight) < self._stages else ():
            start, most = sequence.computed, self._draft_rows(1)
            if sequence.gap <= 0 and (guess := self._draft(sequence, most, sure=True)):
                return [Chunk(sequence, sequence.epoch, start, guess, len(guess))]
        return []

    def _draft(self, sequence: Sequence, most: int, sure: bool = False) -> list[int]:
        most = min(most, sequence.limit - 1 - sequence.computed)
        if not sequence.guesser or most <= 0:
            return []
        guess = sequence.guesser.propose(sequence.tokens, sequence.draft, most, sure)
        end = sequence.computed + len(guess)
        if not guess or not self.pages.grow(sequence.table, end, end):
            return []
        sequence.draft += guess
        sequence.computed = end
        self.totals["drafted_tokens"] += len(guess)
        return guess
