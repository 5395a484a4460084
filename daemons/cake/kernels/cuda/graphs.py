"""A stage's layers as one graph for each bucket of rows, so that a step costs a single launch.

Prompts and decoding share them: all that differs between steps is in the agendas.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from cake.kernels.cuda.card import Card, Work
from cake.kernels.cuda.probes import difference


def bucket(rows: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16 and so on to 256, and then every multiple of 128."""
    step = min(128, 1 << max(0, (rows - 1).bit_length() - 2))
    return -(-rows // step) * step


class Graphs:
    def __init__(self, card: Card, blocks: Callable[[int], None], hidden: Tensor) -> None:
        self._card, self._blocks, self._hidden = card, blocks, hidden
        self._sizes: list[int] = []
        self._replays: dict[int, Work] = {}

    def capture(self, rows: int) -> float:
        """Record every bucket that holds `rows`, and return how far a replay is from a plain run.

        The prepared step runs many times, on noise. That harms nothing if it is the stage's first,
        since it then has no state to use up, and if the caller runs it once more with its inputs.
        """
        height, width = self._hidden.shape
        self._sizes = sorted({min(bucket(count), height) for count in range(rows, height + 1)})
        noise = np.random.default_rng(0).standard_normal((rows, width), np.float32)

        def result(work: Work) -> Tensor:
            self._hidden.zero_()
            self._card.upload(noise, self._hidden[:rows])
            work()
            return self._hidden[:rows].clone()

        differences, record = [], self._card.recorder()
        for size in reversed(self._sizes):  # the others then fit into the largest one's memory
            work = partial(self._blocks, size)
            expected = result(work)
            self._replays[size] = record(work)
            differences.append(difference(result(self._replays[size]), expected))
        return float(np.max(differences))

    def replay(self, rows: int) -> None:
        self._replays[self._sizes[bisect_left(self._sizes, rows)]]()
