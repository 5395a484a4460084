"""Aligned, zeroed memory that costs nothing until it is written."""

import mmap
from contextlib import suppress

import numpy as np

from cake.kernels.cpu.jit import LINE
from cake.kernels.formats import Array

_SLAB = 1 << 30
_NO_RESERVE = 0x4000  # MAP_NORESERVE, which Python names only from 3.13


def reserve(size: int, huge_pages: bool = False) -> Array:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if huge_pages:
        with suppress(AttributeError, OSError):  # only some Linux kernels have them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Arena:
    """Lays weights end to end in huge pages, so that streaming them seldom misses the TLB."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)

    def allocate(self, size: int) -> Array:
        if size > len(self._free):
            self._free = reserve(max(size, _SLAB), huge_pages=True)
        taken, self._free = self._free[:size], self._free[-(-size // LINE) * LINE :]
        return taken
