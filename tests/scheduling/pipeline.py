"""A make-believe pipeline, whose tokens depend on exactly the pages and states that it reads."""

from collections import Counter, deque

SIZE = 4


def next_token(tokens):
    """Mostly a cycle, which drafts can guess, but thrown off now and then by any earlier token."""
    whole = hash(tuple(tokens))
    return whole % 5 if whole % 11 == 0 else tokens[-1] % 3 + 1


def alone(prompt, limit):
    tokens = list(prompt)
    while len(tokens) < limit and (len(tokens) == len(prompt) or tokens[-1] != 0):
        tokens.append(next_token(tokens))
    return tokens


class Pipeline:
    """Each KV slot and each state holds the whole text that it was computed from.

    So a read of anything stale or foreign shows, in whichever kind of layer.
    """

    def __init__(self, scheduler, window=0, audited=True):
        self._audited = audited  # after every step
        self.scheduler, self.window, self.results = scheduler, window, deque()
        self.full, self.windowed, self.states = {}, {}, {}

    def send(self):
        if step := self.scheduler.schedule():
            assert len({chunk.sequence for chunk in step}) == len(step)
            texts = [self._store(chunk) for chunk in step]  # all before any is read, as on a card
            for chunk, text in zip(step, texts, strict=True):
                self._read(chunk, text)
            if self.scheduler.pages.states.total:
                self._recur(step, texts)
            self.results.append(
                [
                    next_token(text[: len(text) - back])
                    for chunk, text in zip(step, texts, strict=True)
                    for back in reversed(range(chunk.samples))
                ]
            )
        if self._audited:
            self.audit()
        return step

    def _stores(self, chunk):
        table = chunk.sequence.table
        yield self.full, table.pages, 0
        if self.window:
            yield self.windowed, table.window, max(0, chunk.start - self.window + 1)

    def _store(self, chunk):
        text = (*(chunk.sequence.tokens + chunk.sequence.draft)[: chunk.start], *chunk.ids)
        for store, pages, _ in self._stores(chunk):
            for position in range(chunk.start, len(text)):
                store[pages[position // SIZE], position % SIZE] = text[: position + 1]
        return text

    def _read(self, chunk, text):
        for store, pages, first in self._stores(chunk):
            for position in range(first, len(text)):
                assert store[pages[position // SIZE], position % SIZE] == text[: position + 1]

    def _recur(self, step, texts):
        for chunk, text in zip(step, texts, strict=True):
            source, state = chunk.slots
            assert not any(state in other.slots for other in step if other is not chunk)
            assert not chunk.start or self.states[source] == text[: chunk.start]
            self.states[state] = text

    def audit(self):
        """Every unit is held by exactly the running sequences that list it, or else is free."""
        pages, tables = self.scheduler.pages, [s.table for s in self.scheduler.running]
        for pool, held in (
            (pages.full, [page for table in tables for page in table.pages]),
            (pages.windowed, [page for table in tables for page in table.window[table.passed :]]),
            (pages.states, [s for t in tables for s in (t.state, t.source) if s is not None]),
        ):
            assert +pool.users == Counter(held)
            assert pool.free == pool.total - len(set(held))

    def receive(self):
        if self.results:
            self.scheduler.apply(self.results.popleft())

    def fill(self):
        return list(iter(self.send, []))

    def drain(self):
        for _ in range(5000):
            if not (self.send() or self.results):
                return
            self.receive()
        raise AssertionError("it makes no progress")
