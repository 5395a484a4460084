"""Every operation by its tuned kernel, unchecked. Only `read` waits for the card."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cake.kernels.backend import (
    PAGE,
    SILU,
    Activation,
    Delta,
    DeltaWeights,
    Heads,
    Mixture,
    Rows,
    Weight,
)
from cake.kernels.cuda import attention, recurrence, rowwise
from cake.kernels.cuda.agenda import PagedAgenda, SpanAgenda
from cake.kernels.cuda.card import Card
from cake.kernels.cuda.experts import Experts
from cake.kernels.cuda.matrices import Matrix
from cake.kernels.cuda.staged import Staged
from cake.kernels.formats import Array


class Tuned(Staged):
    def __init__(self, card: Card, dtype: str) -> None:
        super().__init__(card, dtype)
        self._paged: dict[Heads, PagedAgenda] = {}
        self._spans = SpanAgenda(card)
        self._no_sinks = torch.full((1, 1024), attention.NO_SINK, device=self.device)

    def matrix(self, weights: Sequence[Weight], bias: Array | None = None) -> Any:
        return Matrix(self.card, self.dtype, weights, bias)

    def experts(self, mixture: Mixture) -> Any:
        return Experts(self.card, self.dtype, mixture)

    def caches(self, heads: Heads, layers: int, pages: int) -> list[Any]:
        assert heads.queries <= self._no_sinks.shape[1]
        shape = (layers, pages, heads.keys, 2, PAGE, heads.size)
        return list(torch.empty(shape, dtype=self.dtype, device=self.device))

    def states(self, delta: Delta, layers: int, slots: int) -> list[Any]:
        shapes = (delta.values, delta.value_size, delta.key_size), (delta.taps - 1, delta.channels)
        return [
            recurrence.States(delta, *(torch.empty(slots, *s, device=self.device) for s in shapes))
            for _ in range(layers)
        ]

    def batch(self, heads: Heads, spans: Sequence[Rows], turns: Array) -> Any:
        if heads not in self._paged:
            self._paged[heads] = PagedAgenda(self.card, heads)
        tiles = attention.tiles(self.card, self.dtype, heads, len(turns))
        self._paged[heads].fill(spans, turns, tiles.tokens)
        return self._paged[heads]

    def sequences(self, delta: Delta, spans: Sequence[Rows]) -> Any:
        self._spans.fill(spans)
        return self._spans

    def embed(self, table: Any, ids: Sequence[int], out: Tensor) -> None:
        table.take(self.card.upload(np.array(ids, np.int32)), out)

    def norm(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, add: bool = False) -> None:
        rowwise.norm(x, gain, epsilon, out, add)

    def linear(self, x: Tensor, matrix: Any, out: Tensor, add: bool = False) -> None:
        matrix.multiply(x, out, add)

    def gate(self, x: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        rowwise.gate(x, out, activation)

    def attend(
        self,
        qkv: Tensor,
        cache: Any,
        batch: Any,
        out: Tensor,
        gains: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        sinks = self._no_sinks if sinks is None else sinks
        attention.attend(self.card, qkv, cache, batch, out, gains, sinks)

    def mix(self, x: Tensor, scores: Tensor, experts: Any, out: Tensor) -> None:
        experts.mix(x, scores, out)

    def recur(
        self, x: Tensor, weights: DeltaWeights, states: Any, sequences: Any, out: Tensor
    ) -> None:
        recurrence.recur(x, weights, states, sequences, out)
