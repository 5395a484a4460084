"""The one allocator of KV pages and recurrent states. Every stage indexes its own by these numbers.

Full layers keep a page for all of a sequence, windowed layers only for its last tokens, and
recurrent layers one state. A full page is known by a hash of its tokens and of all that came before
them. A state that is left behind at a page's end, a snapshot, is known by the same hash. A
sequence starts from the last page at which every kind of layer still has what it needs.
"""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile

from cake.scheduling.pool import Pool


@dataclass
class Table:
    """What one sequence holds. It holds nothing if it has no `pages`."""

    prompt: int  # the tokens that it began with
    pages: list[int] = field(default_factory=list)
    window: list[int] = field(default_factory=list)  # in step with `pages`
    passed: int = 0  # how many of `window` it has let go
    state: int | None = None
    source: int | None = None  # the snapshot that its next chunk starts from
    snapshot: bytes = b""  # the name of its latest, which the next one replaces
    hashes: list[bytes] = field(default_factory=list)
    published: int = 0  # pages
    marks: tuple[int, ...] = ()  # the pages at which later prompts are likely to part from it


class Pages:
    def __init__(
        self, total: int, size: int, window: int = 0, window_pages: int = 0, states: int = 0
    ) -> None:
        """`window` is in tokens. `window_pages` must hold it, a step and three pages more."""
        self.size, self._behind = size, self._count(window - 1, size)
        self.full, self.windowed, self.states = Pool(total), Pool(window_pages), Pool(states)
        self._lent: list[int] = []  # snapshots that the step being made will read

    @staticmethod
    def _count(tokens: int, size: int) -> int:
        return -(-tokens // size)

    def match(self, table: Table, tokens: list[int], most: int) -> tuple[int, int]:
        """How many pages of the first `most` tokens the full layers have, and all layers have."""
        self._hash(table, tokens, most // self.size)
        names = list(takewhile(self.full.known.__contains__, table.hashes[: most // self.size]))
        if not (self.windowed.total or self.states.total):
            return len(names), len(names)
        usable = run = 0
        for count, name in enumerate(names, 1):
            run = run + 1 if name in self.windowed.known else 0
            if (not self.windowed.total or run >= min(count, self._behind)) and (
                not self.states.total or name in self.states.known
            ):
                usable = count
        return len(names), usable

    def fits(self, table: Table, tokens: int, hits: int, step: int) -> bool:
        """Whether an empty table could start from `hits` pages, and take `step` tokens at once."""
        names, count = table.hashes[:hits], self._count(tokens, self.size)
        first = max(0, hits - self._behind)
        window = min(count - first, self._behind + self._count(step, self.size) + 1)
        return (
            self.full.can_give(count, names)
            and (not self.windowed.total or self.windowed.can_give(window, names[first:]))
            and (not self.states.total or self.states.can_give(1 + bool(hits), names[-1:]))
        )

    def open(self, table: Table, common: int, hits: int) -> None:
        """Start an empty table from what `match` found."""
        names, table.published = table.hashes[:hits], hits
        table.pages += map(self.full.share, names)
        # A template may write the end of a prompt differently once its answer has come.
        table.marks = common, (table.prompt - self.size // 2) // self.size
        if self.windowed.total:
            table.passed = max(0, hits - self._behind)
            table.window += [0] * table.passed + [*map(self.windowed.share, names[table.passed :])]
        if self.states.total:
            table.source = self.states.share(names[-1]) if hits else None
            table.state = self.states.take()

    def grow(self, table: Table, tokens: int, reach: int) -> bool:
        """Hold `tokens`, and in windowed layers up to `reach`. False means that nothing changed."""
        pages = self._count(tokens, self.size) - len(table.pages)
        window = self.windowed.total and self._count(reach, self.size) - len(table.window)
        if pages <= 0 and window <= 0:
            return True
        if pages > self.full.free or window > self.windowed.free:
            return False
        table.pages += [self.full.take() for _ in range(pages)]
        table.window += [self.windowed.take() for _ in range(window)]
        return True

    def slide(self, table: Table, position: int) -> None:
        """Let go of the windowed pages that no token from the page of `position` on can see."""
        for index in range(table.passed, position // self.size - self._behind):
            marked = any(mark - self._behind <= index < mark for mark in table.marks)
            self.windowed.drop(table.window[index], valuable=marked)
            table.window[index], table.passed = 0, index + 1

    def publish(self, table: Table, tokens: list[int], computed: int) -> None:
        """Offer the full pages among the first `computed` tokens to later sequences."""
        for index in range(table.published, computed // self.size):
            self._hash(table, tokens, index + 1)
            self.full.name(table.pages[index], table.hashes[index])
            if table.window:
                self.windowed.name(table.window[index], table.hashes[index])
            table.published = index + 1

    def cut(self, table: Table, start: int, end: int) -> int:
        """Where a chunk should end, for snapshots at each mark and at the prompt's last page."""
        if not self.states.total:
            return end
        stops = (pages * self.size for pages in (*table.marks, (table.prompt - 1) // self.size))
        return min([end, *(stop for stop in stops if stop > start)])

    def slots(self, table: Table, start: int) -> tuple[int, int]:
        """The states that a chunk from `start` reads and writes."""
        if table.state is None:
            return 0, 0
        if table.source is None and start and start % self.size == 0:
            self._snapshot(table, table.state, start // self.size)
        source, table.source = table.source, None
        if source is None:
            return table.state, table.state
        self._lent.append(source)
        return source, table.state

    def end_step(self) -> None:
        while self._lent:
            self.states.drop(self._lent.pop())

    def release(self, table: Table) -> None:
        """The last pages go first, so that eviction shortens a prefix and does not break it."""
        for page in reversed(table.pages):
            self.full.drop(page)
        for page in reversed(table.window[table.passed :]):
            self.windowed.drop(page)
        for slot in (table.source, table.state):
            if slot is not None:
                self.states.drop(slot)
        table.pages, table.window, table.passed = [], [], 0
        table.source, table.state, table.snapshot = None, None, b""

    def _snapshot(self, table: Table, state: int, pages: int) -> None:
        """Leave the state where it is, and carry on in another slot."""
        if (name := table.hashes[pages - 1]) in self.states.known:
            return
        self.states.forget(table.snapshot)
        if self.states.free:
            self.states.name(state, name)
            table.source, table.state = state, self.states.take()
            table.snapshot = b"" if pages in table.marks else name

    def _hash(self, table: Table, tokens: list[int], pages: int) -> None:
        for index in range(len(table.hashes), pages):
            content = array("i", tokens[index * self.size : (index + 1) * self.size]).tobytes()
            before = table.hashes[-1] if index else b""
            table.hashes.append(blake2b(before + content, digest_size=16).digest())
