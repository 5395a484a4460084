"""What it takes to choose a token from a row of logits. `model.sampling` is the rule."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cake.kernels.formats import Array

GREEDY = 1e-5  # any lower temperature takes the best logit
NOISE_RANGE = 27  # the noise lies within (-3.2, 22.9), so a token further behind cannot win


class Draw(NamedTuple):
    row: int  # of the logits
    key: int  # 64 bits, from which each token's noise follows
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    # At the distinct `ids`, a logit l first becomes (l / scale if l > 0 else l * scale) + shift.
    ids: Array = np.empty(0, np.int64)
    scales: Array = np.empty(0, np.float32)
    shifts: Array = np.empty(0, np.float32)
    mask: bytes = b""  # bit t % 8 of byte t // 8 allows token t, and no mask allows all


# From a buffer of logits, which it may overwrite, to a token for each draw. None means that the
# best logit is not a number.
Choose = Callable[[Any, Sequence[Draw]], list[int | None]]
