"""Routed experts. Routing stays on the card, so the launches are the same whoever is chosen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cake.kernels.backend import Mixture
from cake.kernels.cuda import rowwise
from cake.kernels.cuda.card import Card
from cake.kernels.cuda.matrices import Matrix, Routes, sum_parts


@triton.jit(do_not_specialize=["rows"])
def _route(
    scores: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    COUNT: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A row gets distinct experts that exist, even if it is padding and holds no numbers."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, WIDTH)[None, :]
    score = tl.load(scores + row * COUNT + expert, (row < rows) & (expert < COUNT), 0)
    left = tl.where(expert < COUNT, tl.where(score > -3e38, score, -3e38), -float("inf"))
    weight = tl.where(expert < COUNT, tl.exp(score - tl.max(left, 1, keep_dims=True)), 0)
    rank = tl.full((ROWS, WIDTH), ACTIVE, tl.int32)
    for index in range(ACTIVE):
        best = tl.where(left == tl.max(left, 1, keep_dims=True), expert, WIDTH)
        taken = expert == tl.min(best, 1, keep_dims=True)
        rank, left = tl.where(taken, index, rank), tl.where(taken, -float("inf"), left)
    counted = tl.where(rank < ACTIVE, weight, 0) if NORMALIZE else weight
    used = (row < rows) & (rank < ACTIVE)
    tl.store(chosen + row * ACTIVE + rank, expert + 0 * rank, used)
    tl.store(shares + row * ACTIVE + rank, weight / tl.sum(counted, 1, keep_dims=True), used)


@triton.jit(do_not_specialize=["rows", "pairs"])
def _group(
    chosen: tl.tensor, order: tl.tensor, rows: tl.tensor, pairs: tl.tensor, SIZE: tl.constexpr
) -> None:
    """List an expert's pairs, after their number."""
    expert = tl.program_id(0)
    order += expert * (rows + 1)
    found = 0
    for first in range(0, pairs, SIZE):
        pair = first + tl.arange(0, SIZE)
        mine = tl.load(chosen + pair, pair < pairs, -1) == expert
        tl.store(order + found + tl.cumsum(mine.to(tl.int32), 0), pair, mine)
        found += tl.sum(mine.to(tl.int32), 0)
    tl.store(order, found)


class Experts:
    def __init__(self, card: Card, dtype: torch.dtype, mixture: Mixture) -> None:
        self._dtype, self._count, self._active = dtype, mixture.count, mixture.active
        self._normalize, self._activation = mixture.normalize, mixture.activation
        gate_up = [mixture.gate, mixture.up]
        self._gate_up = Matrix(card, dtype, gate_up, mixture.gate_up_bias, mixture.count)
        self._down = Matrix(card, dtype, [mixture.down], mixture.down_bias, mixture.count)

    def mix(self, x: Tensor, scores: Tensor, out: Tensor) -> None:
        routes, shares = self._route(scores)
        gate_up = out.new_empty(shares.numel(), self._gate_up.outputs)
        self._gate_up.multiply(x, gate_up, False, routes)
        gated = out.new_empty(shares.numel(), self._down.inputs, dtype=self._dtype)
        rowwise.gate(gate_up, gated, self._activation)
        results = out.new_empty(shares.numel(), self._down.outputs)
        self._down.multiply(gated, results, False, routes)
        sum_parts(results, shares, out, add=True)

    def _route(self, scores: Tensor) -> tuple[Routes, Tensor]:
        rows, width = len(scores), triton.next_power_of_2(self._count)
        shares = scores.new_empty(rows, self._active)
        chosen, each = torch.empty_like(shares, dtype=torch.int32), max(1, 256 // width)
        choice = (self._count, self._active, self._normalize)
        _route[(triton.cdiv(rows, each),)](
            scores, chosen, shares, rows, *choice, each, width, num_warps=1
        )
        if rows == 1:
            return Routes(chosen, None), shares
        order = chosen.new_empty(self._count, 1 + rows)
        _group[(self._count,)](chosen, order, rows, chosen.numel(), 1024)
        return Routes(chosen, order), shares
