"""A run of layers with its pages and states. Prompts and decoding share its one forward."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cake.checkpoint.spec import Spec
from cake.kernels.backend import Backend, Buffer, Delta, Heads, Rows
from cake.kernels.formats import Array
from cake.model.block import OPERANDS, Block, Work, mixer_of
from cake.model.weights import Layer, Weights, numbers


class Stage:
    def __init__(
        self,
        ops: Backend,
        spec: Spec,
        layers: range,
        weights: Weights,
        pages: int,
        rows: int,
        window_pages: int = 0,
        states: int = 0,
    ) -> None:
        """`rows` is the most tokens that one step may hold. The other counts are for each layer."""
        self._ops, self._spec = ops, spec
        widths = {name: width for name, width in spec.widths().items() if width}
        self._buffers = {name: ops.buffer(rows, w, name in OPERANDS) for name, w in widths.items()}
        self._views: dict[int, Work] = {}
        self.is_first, self.is_last = layers.start == 0, layers.stop == spec.layers
        if self.is_first:
            self._embedding = weights.table(spec, "embedding")
        mixers = [mixer_of(spec, layer) for layer in layers]
        ropes = {mixer: spec.rope_of(layer) for mixer, layer in zip(mixers, layers, strict=True)}
        self._mixers = [(m, np.array(r.frequencies, np.float32), r.scale) for m, r in ropes.items()]
        memories = {
            mixer: iter(
                ops.states(mixer, mixers.count(mixer), states)
                if isinstance(mixer, Delta)
                else ops.caches(mixer, mixers.count(mixer), window_pages if mixer.window else pages)
            )
            for mixer in ropes
        }
        self._blocks = []  # each with the index of its mixer
        for layer, mixer in zip(layers, mixers, strict=True):
            block = Block(ops, spec, Layer(weights, spec, layer), layer, next(memories[mixer]))
            self._blocks.append((block, list(ropes).index(mixer)))
            weights.report()
        if self.is_last:
            gain = numbers(weights.stored(spec, "norm")) + np.float32(spec.storage.gain_offset)
            self._norm, self._head = weights.buffer(gain), weights.table(spec, "head")
            self._chosen = ops.buffer(rows, spec.hidden)
            self._logits = ops.buffer(rows, spec.vocabulary)

    def forward(self, inputs: Array, spans: Sequence[Rows], sampled: Sequence[int]) -> Array:
        return self._ops.read(self.compute(inputs, spans, sampled))

    def compute(self, inputs: Array, spans: Sequence[Rows], sampled: Sequence[int]) -> Buffer:
        """Map token ids, or hidden rows if this is not the first stage, to hidden rows.

        The last stage returns the logits of the rows `sampled`. A result lasts until the next call.
        """
        ops, hidden = self._ops, self._work(len(inputs))["hidden"]
        if self.is_first:
            ops.embed(self._embedding, inputs.tolist(), hidden)
            if self._spec.embedding_scale != 1:
                hidden *= self._spec.embedding_scale
        else:
            ops.write(inputs, hidden)
        positions = [p for span in spans for p in range(span.start, span.start + span.count)]
        column = np.array(positions, np.float32)[:, None]
        steps = [self._prepare(spans, column, *mixer) for mixer in self._mixers]
        ops.run(partial(self._run_blocks, steps), len(inputs), self._buffers["hidden"])
        if not self.is_last:
            return hidden
        count = len(sampled)
        chosen, normed, logits = (
            self._chosen[:count],
            self._work(count)["normed"],
            self._logits[:count],
        )
        if count:
            ops.gather(hidden, sampled, chosen)
            ops.norm(chosen, self._norm, self._spec.norm_epsilon, normed)
            ops.linear(normed, self._head, logits)
        return logits

    def _work(self, rows: int) -> Work:
        if rows not in self._views:
            self._views[rows] = {name: buffer[:rows] for name, buffer in self._buffers.items()}
        return self._views[rows]

    def _prepare(
        self,
        spans: Sequence[Rows],
        positions: Array,
        mixer: Heads | Delta,
        rates: Array,
        scale: float,
    ) -> Any:
        if isinstance(mixer, Delta):
            return self._ops.sequences(mixer, spans)
        angles = positions * rates
        turns = np.stack([np.cos(angles), np.sin(angles)], axis=1) * scale
        return self._ops.batch(mixer, spans, turns)

    def _run_blocks(self, steps: list[Any], rows: int) -> None:
        work = self._work(rows)
        for block, mixer in self._blocks:
            block.forward(work, steps[mixer])
