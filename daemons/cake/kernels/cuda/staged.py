"""The reference operations on a card, with 16-bit operands and copies that do not wait.

It needs no Triton, and is all that a stage uses where Triton does not work.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cake.kernels.cuda.card import Card
from cake.kernels.formats import Array
from cake.kernels.reference import Reference


class Staged(Reference):
    def __init__(self, card: Card, dtype: str) -> None:
        self.card, self._wanted, self.precision = card, dtype, card.precision(dtype)
        super().__init__(str(card.device), self.precision)

    @property
    def notes(self) -> list[str]:
        if self.precision == self._wanted:
            return []
        return [
            f"using {self.precision}, since this card has no {self._wanted}; "
            "a request that overflows it fails, and --dtype float32 avoids that"
        ]

    def buffer(self, rows: int, width: int, operand: bool = False) -> Tensor:
        dtype = self.dtype if operand else torch.float32
        return torch.zeros(rows, width, dtype=dtype, device=self.device)

    def write(self, values: Array, out: Tensor) -> None:
        self.card.upload(values, out)

    def read(self, x: Tensor) -> Array:
        return self.card.download(x.float())

    def gather(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None:
        out.copy_(x.index_select(0, self.card.upload(np.array(rows, np.int64))))
