"""The back end that serves on a card: each operation by its kernel, if that passes its check.

Whatever is loaded remembers which back end loaded it, because the two lay memory out differently.
Every check has run by the end of a stage's first step.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake.kernels.backend import (
    SILU,
    Activation,
    Backend,
    Delta,
    DeltaWeights,
    Heads,
    Mixture,
    Rows,
    Weight,
)
from cake.kernels.cuda import probes, sampling
from cake.kernels.cuda.card import Card
from cake.kernels.cuda.graphs import Graphs
from cake.kernels.cuda.guard import Guard
from cake.kernels.cuda.staged import Staged
from cake.kernels.cuda.tuned import Tuned
from cake.kernels.draws import Choose, Draw
from cake.kernels.formats import Array
from cake.kernels.reference import Reference

_GRAPHS = "CUDA graphs"


class Held(NamedTuple):
    ops: Backend
    item: Any


def _shapes(*weights: Weight) -> Hashable:
    return tuple((weight.kind, weight.outputs, weight.inputs) for weight in weights)


class Cuda(Staged):
    def __init__(self, card: Card, dtype: str) -> None:
        super().__init__(card, dtype)
        self._guard = Guard(card, self.precision)
        self._tuned, self._plain = Tuned(card, dtype), Staged(card, dtype)
        self._exact = Reference(str(card.device), "float32")
        self._graphs: dict[int, Graphs | None] = {}  # by the address of a stage's hidden rows

    @property
    def notes(self) -> list[str]:
        return super().notes + [
            f"{subject} are off: {reason}"
            if subject == _GRAPHS
            else f"using the reference for {subject}, whose kernel failed its check: {reason}"
            for subject, reason in self._guard.failures.items()
        ]

    def _checked(self, subject: str, probe: Callable[..., float], *shapes: Hashable) -> Backend:
        trial = partial(probe, self._tuned, self._exact, *shapes)
        return self._tuned if self._guard.passes(subject, shapes, trial) else self._plain

    def _load(
        self,
        subject: str,
        shapes: Hashable,
        load: Callable[[Backend], Any],
        probe: Callable[[Callable[[], Any]], float],
    ) -> Held:
        """The first weights of their shape are checked themselves."""
        tuned = cache(partial(load, self._tuned))
        if self._guard.passes(subject, shapes, partial(probe, tuned)):
            return Held(self._tuned, tuned())
        tuned.cache_clear()  # which makes room for the reference's copy
        return Held(self._plain, load(self._plain))

    def matrix(self, weights: Sequence[Weight], bias: Array | None = None) -> Any:
        def probe(load: Callable[[], Any]) -> float:
            matrix = load()
            found = probes.linear(self._tuned, self._exact, matrix, weights, bias)
            if len(weights) > 1:
                return found
            return found + probes.embed(self._tuned, self._exact, matrix, weights[0])

        subject = " and ".join(sorted({weight.kind for weight in weights})) + " products"
        shapes = _shapes(*weights), bias is None
        return self._load(subject, shapes, lambda ops: ops.matrix(weights, bias), probe)

    def experts(self, mixture: Mixture) -> Any:
        shapes = _shapes(mixture.gate, mixture.up, mixture.down)
        probe = partial(probes.mix, self._tuned, self._exact, mixture=mixture)
        return self._load("experts", shapes, lambda ops: ops.experts(mixture), probe)

    def _attention(self, heads: Heads) -> Backend:
        return self._checked("attention", probes.attend, heads)

    def _recurrence(self, delta: Delta) -> Backend:
        return self._checked("Gated DeltaNet", probes.recur, delta)

    def caches(self, heads: Heads, layers: int, pages: int) -> list[Any]:
        return list(self._attention(heads).caches(heads, layers, pages))

    def states(self, delta: Delta, layers: int, slots: int) -> list[Any]:
        return list(self._recurrence(delta).states(delta, layers, slots))

    def batch(self, heads: Heads, spans: Sequence[Rows], turns: Array) -> Any:
        ops = self._attention(heads)
        return Held(ops, ops.batch(heads, spans, turns))

    def sequences(self, delta: Delta, spans: Sequence[Rows]) -> Any:
        ops = self._recurrence(delta)
        return Held(ops, ops.sequences(delta, spans))

    def run(self, blocks: Callable[[int], None], rows: int, hidden: Tensor) -> None:
        stage = hidden.data_ptr()
        if stage not in self._graphs:
            self._graphs[stage] = self._capture(blocks, rows, hidden)
        if graphs := self._graphs[stage]:
            graphs.replay(rows)
        else:
            blocks(rows)

    def _capture(self, blocks: Callable[[int], None], rows: int, hidden: Tensor) -> Graphs | None:
        inputs, graphs = hidden[:rows].clone(), Graphs(self.card, blocks, hidden)
        blocks(rows)  # which checks the norms and activations
        if self._guard.failures:
            self._guard.failures.setdefault(_GRAPHS, "the reference operations cannot be replayed")
            passed = False
        else:
            shapes = len(self._graphs), *hidden.shape
            passed = self._guard.passes(_GRAPHS, shapes, partial(graphs.capture, rows))
        hidden[:rows] = inputs
        return graphs if passed else None

    def chooser(self, rule: Callable[[Array, Draw], int | None]) -> Choose | None:
        """Sampling on the card, if it agrees with the host's `rule`."""
        choose = partial(sampling.choose, self.card)
        passed = self._guard.passes("sampling", (), partial(probes.sample, self, choose, rule))
        return choose if passed else None

    def embed(self, table: Any, ids: Sequence[int], out: Tensor) -> None:
        table.ops.embed(table.item, ids, out)

    def norm(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, add: bool = False) -> None:
        ops = self._checked("norms", probes.norm, x.shape[1], out.dtype != torch.float32, add)
        ops.norm(x, gain, epsilon, out, add)

    def linear(self, x: Tensor, matrix: Any, out: Tensor, add: bool = False) -> None:
        matrix.ops.linear(x, matrix.item, out, add)

    def gate(self, x: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        shapes = out.shape[1], out.dtype != torch.float32, activation
        self._checked("activations", probes.gate, *shapes).gate(x, out, activation)

    def attend(
        self,
        qkv: Tensor,
        cache: Any,
        batch: Any,
        out: Tensor,
        gains: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        batch.ops.attend(qkv, cache, batch.item, out, gains, sinks)

    def mix(self, x: Tensor, scores: Tensor, experts: Any, out: Tensor) -> None:
        experts.ops.mix(x, scores, experts.item, out)

    def recur(
        self, x: Tensor, weights: DeltaWeights, states: Any, sequences: Any, out: Tensor
    ) -> None:
        sequences.ops.recur(x, weights, states, sequences.item, out)
