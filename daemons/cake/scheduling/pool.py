"""Numbered units of memory, which are shared by counting and found again by a hash.

A unit with a name stays known after its last user has gone, until its space is needed.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable


class Pool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.touched = 0  # how many have ever been used, and so take memory on a CPU
        self.known: dict[bytes, int] = {}
        self.users = Counter[int]()
        self._blank = list(range(total))  # a heap, so that the lowest go first
        self._idle: OrderedDict[int, None] = OrderedDict()  # known but unused, next to go first
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def can_give(self, count: int, names: Iterable[bytes]) -> bool:
        """Whether there are `count` units, counting those that `names` share with other users."""
        return count - sum(self.known[name] not in self._idle for name in names) <= self.free

    def take(self) -> int:
        if not self._blank:
            self.forget(self._names[next(iter(self._idle))])
        self.users[unit := heapq.heappop(self._blank)] = 1
        self.touched = max(self.touched, unit + 1)
        return unit

    def share(self, name: bytes) -> int:
        self._idle.pop(unit := self.known[name], None)
        self.users[unit] += 1
        return unit

    def name(self, unit: int, name: bytes) -> None:
        """The unit must not be written again. The first to bear a name keeps it."""
        if self.known.setdefault(name, unit) == unit:
            self._names[unit] = name

    def drop(self, unit: int, valuable: bool = True) -> None:
        self.users[unit] -= 1
        if self.users[unit]:
            return
        if unit in self._names:
            self._idle[unit] = None
            self._idle.move_to_end(unit, last=valuable)
        else:
            heapq.heappush(self._blank, unit)

    def forget(self, name: bytes) -> None:
        """Make a unit blank, unless it is in use."""
        if (unit := self.known.get(name, -1)) in self._idle:
            del self._idle[unit], self._names[unit], self.known[name]
            heapq.heappush(self._blank, unit)
