"""What a back end needs to choose tokens where the logits lie. `model.sampling` is the rule."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Draw(NamedTuple):
    row: int  # of the logits
    key: int  # 64 bits, from which each token's noise follows
    temperature: float
    top_k: int
    top_p: float
    min_p: float


# From a buffer of logits to a token for each draw, or None where the logits are not numbers.
Choose = Callable[[Any, Sequence[Draw]], list[int | None]]
