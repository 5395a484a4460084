"""A run of layers with its KV pages. Prompts and decoding share its one flat-batch forward."""

from collections.abc import Sequence

import numpy as np

from cake.checkpoint.spec import Spec
from cake.kernels.backend import Backend, Heads, Rows
from cake.kernels.formats import Array
from cake.model.block import Block, Work
from cake.model.weights import Weights


class Stage:
    def __init__(
        self, ops: Backend, spec: Spec, layers: range, weights: Weights, pages: int, rows: int
    ) -> None:
        """`rows` is the most tokens that one step may hold."""
        self._ops, self._spec = ops, spec
        self._heads = Heads(spec.heads, spec.key_heads, spec.head_size, spec.rope_interleaved)
        self._frequencies = np.array(spec.rope_frequencies, np.float32)
        self._work = Work.allocate(ops, spec, rows)
        self.is_first, self.is_last = layers.start == 0, layers.stop == spec.layers
        if self.is_first:
            self._embedding = weights.matrix("embedding")
        caches = zip(layers, ops.caches(self._heads, len(layers), pages), strict=True)
        self._blocks = [Block(ops, spec, weights, layer, cache) for layer, cache in caches]
        if self.is_last:
            self._norm, self._head = weights.vector("norm"), weights.matrix("head")
            self._logits = ops.buffer(rows, spec.vocabulary)

    def forward(self, inputs: Array, spans: Sequence[Rows], sampled: Sequence[int]) -> Array:
        """Map token ids, or hidden rows if this is not the first stage, to hidden rows.

        The last stage returns the logits of the rows `sampled`. A result lasts until the next call.
        """
        ops, work = self._ops, self._work.first(len(inputs))
        if self.is_first:
            ops.embed(self._embedding, inputs.tolist(), work.hidden)
        else:
            ops.write(inputs, work.hidden)
        batch = ops.batch(self._heads, spans, self._turns(spans))
        for block in self._blocks:
            block.forward(work, batch)
        if not self.is_last:
            return ops.read(work.hidden)
        normed, logits = work.normed[: len(sampled)], self._logits[: len(sampled)]
        if sampled:
            ops.norm(work.hidden[list(sampled)], self._norm, self._spec.norm_epsilon, normed)
            ops.linear(normed, self._head, logits)
        return ops.read(logits)

    def _turns(self, spans: Sequence[Rows]) -> Array:
        positions = [p for span in spans for p in range(span.start, span.start + span.count)]
        angles = np.array(positions, np.float32)[:, None] * self._frequencies
        turns: Array = np.stack([np.cos(angles), np.sin(angles)], axis=1) * self._spec.rope_scale
        return turns
