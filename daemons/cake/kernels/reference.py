"""Every operation in plain torch. It runs on any device and defines the right answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cake.kernels.backend import PAGE, Heads, Rows, Weight
from cake.kernels.formats import LAYOUTS, Array, Blocks

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_UNPACKED_AT_ONCE = 1 << 24  # weights


class Matrix:
    """Weights in their stored precision. Quantised ones stay packed between uses."""

    def __init__(self, weight: Weight, device: torch.device) -> None:
        self.layout = LAYOUTS.get(weight.kind)
        self.outputs, self.inputs = weight.outputs, weight.inputs
        if self.layout is None:
            dtype = _DENSE[weight.kind]
            self.dense = torch.empty(self.outputs, self.inputs, dtype=dtype, device=device)
            for first, end in weight.chunks():
                self.dense[first:end] = torch.tensor(weight.read(first, end)).view(dtype)
            return
        shape = (self.outputs, self.inputs // self.layout.block)
        self.blocks = Blocks(
            torch.empty(self.layout.words, *shape, dtype=torch.int32, device=device),
            torch.empty(self.layout.halves, *shape, dtype=torch.float16, device=device),
        )
        for first, end in weight.chunks():
            packed = self.layout.pack(weight.read(first, end))
            for whole, part in zip(self.blocks, packed, strict=True):
                whole[:, first:end] = torch.tensor(part.reshape(len(part), end - first, -1).copy())

    def rows(self, index: slice | Tensor) -> Tensor:
        if self.layout is None:
            return self.dense[index]
        blocks = Blocks(*(part[:, index].flatten(1) for part in self.blocks))
        weights: Tensor = self.layout.unpack(torch, blocks)
        return weights.reshape(-1, self.inputs)

    def product(self, x: Tensor) -> Tensor:
        step = max(1, _UNPACKED_AT_ONCE // self.inputs)
        parts = (self.rows(slice(first, first + step)) for first in range(0, self.outputs, step))
        return torch.cat([functional.linear(x, part.to(x.dtype)) for part in parts], dim=1)


@dataclass(frozen=True)
class Batch:
    heads: Heads
    turns: Tensor
    spans: list[tuple[slice, int, Tensor]]  # its rows, its start, the KV slot of every position


class Reference:
    def __init__(self, device: str, dtype: str) -> None:
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)

    def buffer(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, device=self.device)

    def write(self, values: Array, out: Tensor) -> None:
        out.copy_(torch.tensor(values))

    def read(self, x: Tensor) -> Array:
        return x.cpu().numpy()

    def matrix(self, weights: Sequence[Weight]) -> list[Matrix]:
        return [Matrix(weight, self.device) for weight in weights]

    def caches(self, heads: Heads, layers: int, pages: int) -> list[Tensor]:
        shape = (layers, pages * PAGE, 2, heads.keys, heads.size)
        return list(torch.empty(shape, dtype=self.dtype, device=self.device))

    def batch(self, heads: Heads, spans: Sequence[Rows], turns: Array) -> Batch:
        described, row = [], 0
        for span in spans:
            slots = (np.array(span.pages)[:, None] * PAGE + np.arange(PAGE)).ravel()
            used = torch.tensor(slots[: span.start + span.count], device=self.device)
            described.append((slice(row, row + span.count), span.start, used))
            row += span.count
        return Batch(heads, torch.tensor(turns, device=self.device), described)

    def embed(self, table: list[Matrix], ids: Sequence[int], out: Tensor) -> None:
        out.copy_(table[0].rows(torch.tensor(ids, device=self.device)))

    def norm(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor) -> None:
        out.copy_(functional.rms_norm(x, x.shape[1:], gain[0], epsilon))

    def linear(self, x: Tensor, matrix: list[Matrix], out: Tensor, add: bool = False) -> None:
        product = torch.cat([part.product(x.to(self.dtype)) for part in matrix], dim=1)
        out.copy_(out + product if add else product)

    def gate(self, x: Tensor, out: Tensor) -> None:
        gate, up = x.chunk(2, dim=1)
        out.copy_(functional.silu(gate) * up)

    def attend(self, qkv: Tensor, cache: Tensor, batch: Batch, out: Tensor) -> None:
        heads = batch.heads
        counts = [heads.queries, heads.keys, heads.keys]
        q, k, v = torch.split(qkv.reshape(len(qkv), -1, heads.size), counts, dim=1)
        q = _rotate(q, batch).to(self.dtype)
        new = torch.stack([_rotate(k, batch), v], dim=1).to(self.dtype)
        for rows, start, slots in batch.spans:
            cache[slots[start:]] = new[rows]
            keys, values = cache[slots].permute(1, 2, 0, 3)  # each [head, position, size]
            positions = torch.arange(len(slots), device=self.device)
            visible = positions <= positions[start:, None]
            mixed = functional.scaled_dot_product_attention(
                q[rows].transpose(0, 1), keys, values, visible, enable_gqa=True
            )
            out[rows] = mixed.transpose(0, 1).flatten(1)


def _rotate(x: Tensor, batch: Batch) -> Tensor:
    cos, sin = batch.turns[:, None].unbind(2)
    axis = -1 if batch.heads.interleaved else -2
    a, b = x.reshape(*x.shape[:2], *((-1, 2) if axis == -1 else (2, -1))).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(2)
