"""Matrices on a card, and the choice of a kernel and its tiles for each product.

The choice follows from the shapes alone, so nothing is tuned or compiled while serving.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from cake.kernels.backend import Weight
from cake.kernels.cuda import packed, products
from cake.kernels.cuda.card import Card
from cake.kernels.formats import LAYOUTS, Array
from cake.kernels.reference import DENSE_TYPES

EVERY_TILING = (1, 3, 17, 33, 65)  # numbers of rows that between them use each one

_PANEL = packed.PANEL.value
_LOADED_AT_ONCE = 1 << 23  # weights


class Tiles(NamedTuple):
    rows: int
    width: int
    depth: int
    warps: int


_TENSOR_CORES = (
    Tiles(16, 64, 128, 4),
    Tiles(32, 64, 128, 4),
    Tiles(64, 64, 64, 4),
    Tiles(128, 128, 64, 8),
)
_PLAIN_CORES = (Tiles(16, 32, 32, 4), Tiles(64, 32, 32, 4))


class Routes(NamedTuple):
    """Which experts the tokens of a step use."""

    chosen: Tensor  # int32 [token, active]
    order: Tensor | None  # for more than one token, as `products.many_rows` takes it


@dataclass(frozen=True)
class Part:
    """Neighbouring outputs of one stored kind."""

    form: packed.Form | None
    data: Tensor  # int32 [expert, panel, row, PANEL], or if dense [expert, output, input]
    first: int
    outputs: int

    @property
    def height(self) -> int:
        return self.data.shape[2]


class Matrix:
    """Weights that share an input, side by side. It may be a stack of `experts` such matrices."""

    def __init__(
        self,
        card: Card,
        dtype: torch.dtype,
        weights: Sequence[Weight],
        bias: Array | None = None,
        experts: int = 1,
    ) -> None:
        self._card, self._dtype, self._experts = card, dtype, experts
        self.inputs, self.outputs = weights[0].inputs, 0
        self._bias = None if bias is None else card.upload(bias).reshape(experts, -1).contiguous()
        self._parts: list[Part] = []
        for _, alike in groupby(weights, lambda weight: weight.kind):
            self._parts.append(self._load(list(alike)))
            self.outputs += self._parts[-1].outputs

    def _load(self, weights: list[Weight]) -> Part:
        kind, device, experts = weights[0].kind, self._card.device, self._experts
        outputs = sum(weight.outputs for weight in weights) // experts
        if layout := LAYOUTS.get(kind):
            form = packed.Form.of(layout)
            shape = (experts, cdiv(outputs, _PANEL), form.height(self.inputs), _PANEL)
            data = torch.zeros(shape, dtype=torch.int32, device=device)
        else:
            # Never wider than stored, which is what the plan counted.
            form, dtype = None, min(self._dtype, DENSE_TYPES[kind], key=lambda t: t.itemsize)
            data = torch.empty(experts, outputs, self.inputs, dtype=dtype, device=device)
        before, step = 0, max(1, _LOADED_AT_ONCE // self.inputs)
        for weight in weights:
            each = weight.outputs // experts
            for first in range(0, weight.outputs, step):
                stored = weight.read(first, min(first + step, weight.outputs))
                index = torch.arange(first, first + len(stored), device=device)
                expert, n = index // each, before + index % each
                if layout:
                    data[expert, n // _PANEL, :, n % _PANEL] = packed.repack(layout, stored, device)
                else:
                    values = torch.tensor(stored, device=device).flatten().view(DENSE_TYPES[kind])
                    data[expert, n] = values.reshape(len(stored), -1).to(data.dtype)
            before += each
        return Part(form, data, self.outputs, outputs)

    def take(self, ids: Tensor, out: Tensor) -> None:
        """Copy the weights of the outputs `ids`."""
        (part,) = self._parts
        if part.form is None:
            out.copy_(part.data[0].index_select(0, ids))
        else:
            products.take_rows[len(ids), cdiv(self.inputs, 1024)](
                part.data, ids, out, self.inputs, part.height, part.form, 1024
            )

    def multiply(self, x: Tensor, out: Tensor, add: bool, routes: Routes | None = None) -> None:
        """With `routes`, `out` has a row for each pair, and x one for each token or each pair."""
        x = x.to(self._dtype)
        if routes is None and self._suits_torch():
            self._by_torch(x, out, add)
        elif len(routes.chosen if routes else x) == 1:
            self._one_row(x, out, add, routes)
        else:
            self._many_rows(x, out, add, routes)

    def _suits_torch(self) -> bool:
        """Only on a card does torch make a float32 product of 16-bit operands."""
        data = self._parts[0].data
        usable = data.is_cuda or data.dtype == torch.float32
        return len(self._parts) == 1 and data.dtype == self._dtype and usable

    def _by_torch(self, x: Tensor, out: Tensor, add: bool) -> None:
        weights = self._parts[0].data[0].T
        if x.dtype == torch.float32:
            torch.addmm(out, x, weights, beta=int(add), out=out)
        elif add:
            torch.addmm(out, x, weights, out_dtype=torch.float32, out=out)
        else:
            torch.mm(x, weights, out_dtype=torch.float32, out=out)
        if self._bias is not None:
            out += self._bias

    def _operands(self, part: Part, x: Tensor, out: Tensor) -> tuple[Tensor | None, ...]:
        bias = None if self._bias is None else self._bias[:, part.first :]
        return x, part.data, bias, out[:, part.first :]

    def _sizes(self, part: Part) -> tuple[int, ...]:
        return part.outputs, self.inputs, part.height, self.outputs

    def _one_row(self, x: Tensor, out: Tensor, add: bool, routes: Routes | None) -> None:
        slices = 64 if self.inputs >= 4096 else 32
        for part in self._parts:
            products.one_row[cdiv(part.outputs, _PANEL), len(out)](
                *self._operands(part, x, out),
                routes and routes.chosen,
                *self._sizes(part),
                sharing=len(out) // len(x),
                add=int(add),
                FORM=part.form,
                SLICES=slices,
                num_warps=slices // 8,
            )

    def _many_rows(self, x: Tensor, out: Tensor, add: bool, routes: Routes | None) -> None:
        rows = len(routes.chosen if routes else x)
        tiles = self._tiles(rows, routed=routes is not None)
        down = self._experts if routes else cdiv(rows, tiles.rows)
        splits = 1 if routes else self._splits(down * cdiv(self.outputs, tiles.width))
        target = out if splits == 1 else out.new_empty(rows * splits, self.outputs)
        for part in self._parts:
            products.many_rows[down, cdiv(part.outputs, tiles.width), splits](
                *self._operands(part, x, target),
                routes and routes.order,
                rows,
                *self._sizes(part),
                sharing=len(out) // len(x),
                add=int(add and splits == 1),
                FORM=part.form,
                ROWS=tiles.rows,
                WIDTH=tiles.width,
                DEPTH=tiles.depth,
                num_warps=tiles.warps,
                num_stages=3,
            )
        if splits > 1:
            sum_parts(target, None, out, add)

    def _tiles(self, rows: int, routed: bool) -> Tiles:
        choices = _TENSOR_CORES if self._card.has_tensor_cores(self._dtype) else _PLAIN_CORES
        if routed:  # an expert gets only a few of the rows
            rows = 16 if rows <= 64 else 64
        return next((tiles for tiles in choices if rows <= tiles.rows), choices[-1])

    def _splits(self, programs: int) -> int:
        """Too few programs leave memory idle, so the inputs are shared among more."""
        return max(1, min(8, self.inputs // 512, 3 * self._card.processors // (2 * programs)))


def sum_parts(parts: Tensor, shares: Tensor | None, out: Tensor, add: bool) -> None:
    """Each row of `out` takes the sum of as many consecutive rows of `parts`."""
    rows, width = out.shape
    products.sum_parts[(cdiv(rows * width, 1024),)](
        parts, shares, out, rows, len(parts) // rows, width, int(add), 1024
    )
