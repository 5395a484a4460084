"""The threads that run the CPU kernels' parallel loops on behalf of the calling thread."""

from typing import Any

import numba
import numpy as np

from cake.kernels.cpu.jit import driver

_gettid = numba.types.ExternalFunction("gettid", numba.int32())


def resize(threads: int) -> None:
    numba.set_num_threads(threads)


def members() -> list[int]:
    """Their ids, in the order in which a loop's iterations are dealt to them."""
    ids = np.zeros(numba.get_num_threads(), np.int32)
    _note_ids(ids)
    return [int(thread) for thread in ids]


@driver
def _note_ids(ids: Any) -> None:
    for index in numba.prange(len(ids)):
        ids[index] = _gettid()
