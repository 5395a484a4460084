"""The one allocator of KV pages. Every stage indexes its own cache by these numbers."""

import heapq


class Pages:
    """Hands out the lowest free numbers, so stages touch no more memory than the busiest moment."""

    def __init__(self, total: int, size: int) -> None:
        self.total, self.size = total, size
        self._free = list(range(total))
        self.touched = 0  # how many have ever been used, and so take memory on a CPU

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, table: list[int], tokens: int) -> bool:
        """Extend `table` to hold `tokens`, or return False and change nothing."""
        needed = -(-tokens // self.size) - len(table)
        if needed > self.free:
            return False
        for _ in range(needed):
            table.append(heapq.heappop(self._free))
            self.touched = max(self.touched, table[-1] + 1)
        return True

    def release(self, table: list[int]) -> None:
        while table:
            heapq.heappush(self._free, table.pop())
