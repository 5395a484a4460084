"""Reads a stage's tensors into a back end, a piece at a time.

However a checkpoint joins or scatters a layer's matrices, the block asks for them by the names of
`Spec.parts`, and gets views of the stored rows. Nothing is unpacked to rearrange it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from cake.checkpoint import compressed
from cake.checkpoint.rows import reader
from cake.checkpoint.spec import JOINS, CheckpointError, Spec, Tensor, is_matrix
from cake.kernels.backend import Backend, Buffer, Weight
from cake.kernels.formats import Array, dense_values


def every(weight: Weight, period: int, offset: int, run: int) -> Weight:
    """Of every `period` rows, the `run` that start at `offset`."""
    if period == weight.outputs:
        return weight.part(offset, run)

    def read(first: int, end: int) -> Array:
        periods, within = np.divmod(np.arange(first, end), run)
        rows = periods * period + offset + within
        pieces = np.split(rows, np.flatnonzero(np.diff(rows) > 2) + 1)  # short gaps are read over
        return np.concatenate([weight.read(int(p[0]), int(p[-1]) + 1)[p - p[0]] for p in pieces])

    return Weight(weight.kind, weight.outputs // period * run, weight.inputs, read)


def _stacked(name: str, weights: Sequence[Weight]) -> Weight:
    if len(kinds := {weight.kind for weight in weights}) > 1:
        raise CheckpointError(f"the experts in {name} mix the types {', '.join(sorted(kinds))}")
    rows = weights[0].outputs

    def read(first: int, end: int) -> Array:
        starts = range(first - first % rows, end, rows)
        ranges = (
            (start // rows, max(first - start, 0), min(end - start, rows)) for start in starts
        )
        return np.concatenate([weights[index].read(a, b) for index, a, b in ranges])

    return replace(weights[0], outputs=rows * len(weights), read=read)


def numbers(weight: Weight) -> Array:
    """A small tensor's values in float32, flat."""
    return dense_values(weight.kind, weight.read(0, weight.outputs)).ravel()


class Weights:
    """The stored tensors."""

    def __init__(
        self, ops: Backend, tensors: Mapping[str, Tensor], progress: Callable[[int], None]
    ) -> None:
        self.ops, self._tensors, self._progress = ops, tensors, progress
        self._tables: dict[Tensor, Any] = {}
        self._counted: set[str] = set()
        self._done = 0

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stored(self, spec: Spec, name: str) -> Weight:
        """What is not a matrix has a row for each number, so that the same views serve it."""
        tensor = self._tensors[name]
        transposed = spec.storage.transposes(name, tensor.shape, tensor.kind)
        shape = tensor.shape if is_matrix(name, tensor.shape) else (prod(tensor.shape), 1)
        tensor = replace(tensor, shape=shape, transposed=transposed)
        companions = [self._tensors.get(name + part) for part in compressed.PARTS]
        if name not in self._counted:
            self._counted.add(name)
            self._done += sum(part.size for part in (tensor, *companions) if part)
        read = reader(tensor, *companions)
        return Weight(compressed.held(tensor).kind, prod(shape[:-1]), shape[-1], read)

    def table(self, spec: Spec, name: str) -> Any:
        """The embedding or the head. If they are tied, they are loaded once."""
        weight, tensor = self.stored(spec, name), self._tensors[name]
        if tensor not in self._tables:
            self._tables[tensor] = self.ops.matrix([weight])
        self.report()
        return self._tables[tensor]

    def buffer(self, values: Array) -> Buffer:
        rows = np.atleast_2d(values).astype(np.float32)
        buffer = self.ops.buffer(*rows.shape)
        self.ops.write(rows, buffer)
        return buffer

    def report(self) -> None:
        self._progress(self._done)


class Layer:
    """One layer's parts."""

    def __init__(self, weights: Weights, spec: Spec, index: int) -> None:
        self._weights, self._spec, self._index = weights, spec, index
        self._parts, self.buffer = spec.parts(index), weights.buffer

    def __contains__(self, part: str) -> bool:
        return part in self._parts

    def weight(self, part: str) -> Weight:
        spec, name = self._spec, f"{self._index}.{part}"
        if name in self._weights:
            return self._weights.stored(spec, name)
        if f"{name}.0" in self._weights:
            experts = range(self._parts[part][0])
            return _stacked(name, [self._weights.stored(spec, f"{name}.{n}") for n in experts])
        slot = part.removesuffix(".bias")
        join = next(join for join in spec.storage.joined if slot in JOINS[join])
        whole = self._weights.stored(spec, f"{self._index}.{join}{part.removeprefix(slot)}")
        place, rows = JOINS[join].index(slot), [self._parts[one][-2] for one in JOINS[join]]
        if join == "experts.gate_up" and spec.storage.experts_alternate:
            rows = [1, 1]
        return every(whole, sum(rows), sum(rows[:place]), rows[place])

    def numbers(self, part: str) -> Array:
        return numbers(self.weight(part)).reshape(self._parts[part])

    def gain(self, part: str) -> Array:
        return self.numbers(part) + np.float32(self._spec.storage.gain_offset)

    def pair(self, part: str) -> tuple[Weight, Weight | None]:
        """A matrix, and its bias if it has one."""
        return self.weight(part), self.weight(f"{part}.bias") if f"{part}.bias" in self else None

    def matrix(self, *parts: str | tuple[Weight, Weight | None]) -> Any:
        """Load projections that share an input."""
        pairs = [self.pair(part) if isinstance(part, str) else part for part in parts]
        biases = [numbers(bias) for _, bias in pairs if bias]
        bias = np.concatenate(biases) if biases else None
        return self._weights.ops.matrix([weight for weight, _ in pairs], bias)
