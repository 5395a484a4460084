"""Reads a stage's tensors into a back end, a piece at a time."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cake.checkpoint.spec import Tensor
from cake.kernels.backend import Backend, Buffer, Weight
from cake.kernels.formats import Array, dense_values


def _weight(tensor: Tensor) -> Weight:
    outputs, inputs = (1, *tensor.shape)[-2:]
    row_bytes = tensor.size // outputs

    def read(first: int, end: int) -> Array:
        # Not a mapping, whose pages would count as resident beside their repacked copy.
        with Path(tensor.path).open("rb") as file:
            size, offset = (end - first) * row_bytes, tensor.offset + first * row_bytes
            data = os.pread(file.fileno(), size, offset)
        return np.frombuffer(data, np.uint8).reshape(end - first, row_bytes)

    return Weight(tensor.kind, outputs, inputs, read)


class Weights:
    def __init__(
        self, ops: Backend, tensors: Mapping[str, Tensor], progress: Callable[[int], None]
    ) -> None:
        self._ops, self._tensors, self._progress = ops, tensors, progress
        self._matrices: dict[tuple[Tensor, ...], Any] = {}
        self._done = 0

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, *names: str) -> Any:
        """Tied tensors are loaded once."""
        tensors = tuple(self._tensors[name] for name in names)
        if tensors not in self._matrices:
            self._matrices[tensors] = self._ops.matrix([_weight(tensor) for tensor in tensors])
        self._count(tensors)
        return self._matrices[tensors]

    def vector(self, *names: str) -> Buffer:
        """The vectors end to end, as one row."""
        tensors = [self._tensors[name] for name in names]
        values = np.hstack([dense_values(t.kind, _weight(t).read(0, 1)) for t in tensors])
        row = self._ops.buffer(*values.shape)
        self._ops.write(values, row)
        self._count(tensors)
        return row

    def _count(self, tensors: Sequence[Tensor]) -> None:
        self._done += sum(tensor.size for tensor in tensors)
        self._progress(self._done)
