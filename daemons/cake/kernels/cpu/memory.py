"""Aligned, zeroed memory that costs nothing until it is written."""

import mmap
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cake.kernels.cpu.jit import LINE
from cake.kernels.formats import Array

_SLAB = 1 << 30
_NO_RESERVE = 0x4000  # MAP_NORESERVE, which Python names only from 3.13


def reserve(size: int, huge_pages: bool = False) -> Array:
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    if huge_pages:
        with suppress(AttributeError, OSError):  # only some Linux kernels have them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


class Pool(NamedTuple):
    """One layer's view of memory that is [page, layer], so that unused pages stay untouched."""

    pages: Array  # or the slots of a recurrent layer
    address: int
    stride: int


def pools(layers: int, pages: int, size: int) -> list[Pool]:
    memory = reserve(pages * layers * size, huge_pages=True).reshape(pages, layers, size)
    return [Pool(view, view.ctypes.data, layers * size) for view in memory.swapaxes(0, 1)]


class Arena:
    """Lays weights end to end in huge pages, so that streaming them seldom misses the TLB."""

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)

    def allocate(self, size: int) -> Array:
        if size > len(self._free):
            self._free = reserve(max(size, _SLAB), huge_pages=True)
        taken, self._free = self._free[:size], self._free[-(-size // LINE) * LINE :]
        return taken
