"""The one allocator of KV pages. Every stage indexes its own cache by these numbers.

A full page is known by a hash of its tokens and of all that came before them, so sequences with
the same beginning share it. It stays known after its last user has gone, until its space is needed.
"""

import heapq
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from hashlib import blake2b


@dataclass
class Table:
    """One sequence's pages, and the hashes of those that are full."""

    pages: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)


class Pages:
    def __init__(self, total: int, size: int) -> None:
        self.total, self.size = total, size
        self.touched = 0  # how many have ever been used, and so take memory on a CPU
        self._blank = list(range(total))  # a heap, so that the lowest go first
        self._idle: OrderedDict[int, None] = OrderedDict()  # known but unused, oldest first
        self._users = Counter[int]()
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def open(self, table: Table, tokens: list[int]) -> int | None:
        """Fill an empty table, and return how many tokens are already computed in it.

        The last token never is, because its logits are wanted. None means that there is no room.
        """
        known: dict[bytes, int] = {}
        last = b""
        for index in range((len(tokens) - 1) // self.size):
            if (last := self._hash(last, tokens, index)) not in self._by_hash:
                break
            known[last] = self._by_hash[last]
        shared = sum(page not in self._idle for page in known.values())
        if -(-len(tokens) // self.size) - shared > self.free:
            return None
        table.hashes += known
        for page in known.values():
            self._idle.pop(page, None)
            self._use(table, page)
        self.grow(table, len(tokens))
        return len(known) * self.size

    def grow(self, table: Table, tokens: int) -> bool:
        """Extend `table` to hold `tokens`, or return False and change nothing."""
        needed = -(-tokens // self.size) - len(table.pages)
        if needed > self.free:
            return False
        for _ in range(needed):
            self._use(table, heapq.heappop(self._blank) if self._blank else self._evict())
        return True

    def publish(self, table: Table, tokens: list[int], computed: int) -> None:
        """Offer the full pages among the first `computed` tokens to later sequences."""
        for index in range(len(table.hashes), computed // self.size):
            table.hashes.append(self._hash(table.hashes[-1] if index else b"", tokens, index))
            if self._by_hash.setdefault(table.hashes[-1], page := table.pages[index]) == page:
                self._hash_of[page] = table.hashes[-1]

    def release(self, table: Table) -> None:
        """The last pages go first, so that eviction shortens a prefix and does not break it."""
        table.hashes.clear()
        while table.pages:
            self._users[page := table.pages.pop()] -= 1
            if self._users[page]:
                continue
            if page in self._hash_of:
                self._idle[page] = None
            else:
                heapq.heappush(self._blank, page)

    def _use(self, table: Table, page: int) -> None:
        table.pages.append(page)
        self._users[page] += 1
        self.touched = max(self.touched, page + 1)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hash_of.pop(page)]
        return page

    def _hash(self, before: bytes, tokens: list[int], index: int) -> bytes:
        content = array("i", tokens[index * self.size : (index + 1) * self.size])
        return blake2b(before + content.tobytes(), digest_size=16).digest()
