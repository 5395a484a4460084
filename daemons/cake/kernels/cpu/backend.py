"""The tuned CPU back end. It checks shapes here, because the drivers work on raw addresses."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from cake.kernels.backend import SILU, Activation, Delta, DeltaWeights, Heads, Mixture, Rows, Weight
from cake.kernels.cpu import attention, linear, rowwise
from cake.kernels.cpu.batch import Batch, describe_batch, page_bytes
from cake.kernels.cpu.blocks import PANEL
from cake.kernels.cpu.delta import Sequences, describe_sequences, recur, slot_bytes
from cake.kernels.cpu.experts import Experts, mix
from cake.kernels.cpu.jit import LINE
from cake.kernels.cpu.linear import Panels
from cake.kernels.cpu.memory import Arena, Pool, pools, reserve
from cake.kernels.formats import Array

_KV_KINDS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class Cpu:
    def __init__(self, dtype: str) -> None:
        self._kv_kind, self._exact = _KV_KINDS[dtype], dtype == "float32"
        self._threads: int = numba.get_num_threads()  # which may change between steps
        self._arena = Arena()
        self._scratch, self._nothing = reserve(1), self.buffer(0, 0)

    def _room(self, size: int) -> Array:
        if size > len(self._scratch):
            self._scratch = reserve(size)
        return self._scratch

    def buffer(self, rows: int, width: int, operand: bool = False) -> Array:
        return reserve(4 * rows * width).view(np.float32).reshape(rows, width)

    def write(self, values: Array, out: Array) -> None:
        out[:] = values

    def read(self, x: Array) -> Array:
        return x

    def gather(self, x: Array, rows: Sequence[int], out: Array) -> None:
        out[:] = x[list(rows)]

    def matrix(self, weights: Sequence[Weight], bias: Array | None = None) -> list[Panels]:
        stacks = [[weights[0]]]
        for weight in weights[1:]:
            last = stacks[-1][-1]
            if weight.kind == last.kind and last.outputs % PANEL == 0:
                stacks[-1].append(weight)
            else:
                stacks.append([weight])
        parts: list[Panels] = []
        for stack in stacks:
            column = parts[-1].end if parts else 0
            own = None if bias is None else bias[column:][: sum(w.outputs for w in stack)]
            parts.append(self._load(stack, own, column))
        return parts

    def experts(self, mixture: Mixture) -> Experts:
        return Experts(mixture, self._load)

    def _load(self, weights: Sequence[Weight], bias: Array | None, column: int = 0) -> Panels:
        def fill(row: int, weight: Weight, first: int, end: int) -> None:
            panels.fill(row + first, weight.read(first, end))

        panels = Panels(weights, bias, column, self._exact, self._arena.allocate)
        with ThreadPoolExecutor(min(self._threads, 8)) as pool:
            jobs = [
                pool.submit(fill, row, weight, *rows)
                for row, weight in zip(panels.firsts, weights, strict=True)
                for rows in weight.chunks(PANEL)
            ]
            for job in jobs:
                job.result()
        return panels

    def caches(self, heads: Heads, layers: int, pages: int) -> list[Pool]:
        return pools(layers, pages, page_bytes(heads, self._kv_kind))

    def states(self, delta: Delta, layers: int, slots: int) -> list[Pool]:
        return pools(layers, slots, slot_bytes(delta))

    def batch(self, heads: Heads, spans: Sequence[Rows], turns: Array) -> Batch:
        self._threads = numba.get_num_threads()
        return describe_batch(heads, spans, turns, self._kv_kind, self._threads)

    def sequences(self, delta: Delta, spans: Sequence[Rows]) -> Sequences:
        self._threads = numba.get_num_threads()
        return describe_sequences(delta, spans)

    def run(self, blocks: Callable[[int], None], rows: int, hidden: Array) -> None:
        blocks(rows)

    def embed(self, table: list[Panels], ids: Sequence[int], out: Array) -> None:
        out[:] = table[0].rows(ids)

    def norm(self, x: Array, gain: Array, epsilon: float, out: Array, add: bool = False) -> None:
        assert x.shape == out.shape == (len(x), gain.size)
        rowwise.apply(rowwise.ADD_NORM if add else rowwise.NORM, x, gain, epsilon, 0.0, out)

    def linear(self, x: Array, matrix: list[Panels], out: Array, add: bool = False) -> None:
        rows, inputs = x.shape
        assert inputs == matrix[0].inputs
        assert out.shape == (rows, matrix[-1].end)
        for part in matrix:
            padded = x if part.padded == inputs else _widened(x, part.padded)
            scratch = self._room(linear.scratch_bytes(rows, part.stride, self._threads))
            linear.product(padded, out, add, part.description, scratch, self._threads)

    def gate(self, x: Array, out: Array, activation: Activation = SILU) -> None:
        assert x.shape == (len(out), 2 * out.shape[1])
        kind = rowwise.ACTIVATIONS[activation.name]
        rowwise.apply(kind, x, x, float(activation.alpha), float(activation.limit), out)

    def damp(self, x: Array, logits: Array) -> None:
        assert logits.shape in (x.shape, (len(x), 1))
        rowwise.apply(rowwise.DAMP, logits, x, 0.0, 0.0, x)

    def attend(
        self,
        qkv: Array,
        cache: Pool,
        batch: Batch,
        out: Array,
        gains: Array | None = None,
        sinks: Array | None = None,
    ) -> None:
        heads, nothing = batch.heads, self._nothing
        assert (qkv.shape, out.shape) == batch.shapes
        assert batch.highest_page < len(cache.pages)
        assert gains is None or gains.size == (heads.queries + heads.keys) * heads.size
        assert sinks is None or sinks.size == heads.queries
        gains, sinks = nothing if gains is None else gains, nothing if sinks is None else sinks
        scratch, (_, pages, stride) = self._room(batch.scratch_bytes), cache
        attention.attend(qkv, out, gains, sinks, pages, stride, batch.step, scratch, batch.threads)

    def mix(self, x: Array, scores: Array, experts: Experts, out: Array) -> None:
        assert x.shape == out.shape == (len(x), experts.hidden)
        assert scores.shape == (len(x), experts.count)
        padded = x if experts.inputs == experts.hidden else _widened(x, experts.inputs)
        scratch = self._room(experts.scratch_bytes(len(x), self._threads))
        mix(padded, scores, out, experts.step, experts.matrices, scratch, self._threads)

    def recur(
        self, x: Array, weights: DeltaWeights, states: Pool, sequences: Sequences, out: Array
    ) -> None:
        assert (x.shape, out.shape) == sequences.shapes
        assert tuple(weight.size for weight in weights) == sequences.weight_sizes
        assert sequences.highest_slot < len(states.pages)
        scratch = self._room(self._threads * (LINE + sequences.thread_bytes))
        _, slots, stride = states
        recur(x, out, tuple(weights), slots, stride, sequences.step, scratch, self._threads)


def _widened(x: Array, width: int) -> Array:
    return np.pad(x, [(0, 0), (0, width - x.shape[1])])
