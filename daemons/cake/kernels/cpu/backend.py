"""The tuned CPU back end. It checks shapes here, because the drivers work on raw addresses."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from cake.kernels.backend import Heads, Rows, Weight
from cake.kernels.cpu import attention, linear, rowwise
from cake.kernels.cpu.blocks import PANEL
from cake.kernels.cpu.linear import Panels
from cake.kernels.cpu.memory import Arena, reserve
from cake.kernels.formats import Array

_KV_KINDS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class Cpu:
    def __init__(self, dtype: str) -> None:
        self._kv_kind, self._exact = _KV_KINDS[dtype], dtype == "float32"
        self._threads: int = numba.get_num_threads()
        self._arena = Arena()
        self._scratch = reserve(1)

    def _room(self, size: int) -> Array:
        if size > len(self._scratch):
            self._scratch = reserve(size)
        return self._scratch

    def buffer(self, rows: int, width: int, operand: bool = False) -> Array:
        size = 4 * rows * width
        return reserve(max(size, 1))[:size].view(np.float32).reshape(rows, width)

    def write(self, values: Array, out: Array) -> None:
        out[:] = values

    def read(self, x: Array) -> Array:
        return x

    def matrix(self, weights: Sequence[Weight]) -> list[Panels]:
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
            parts.append(Panels(stack, column, self._exact, self._arena.allocate))
            self._fill(parts[-1], stack)
        return parts

    def _fill(self, panels: Panels, weights: list[Weight]) -> None:
        def fill(row: int, weight: Weight, first: int, end: int) -> None:
            panels.fill(row + first, weight.read(first, end))

        with ThreadPoolExecutor(min(self._threads, 8)) as pool:
            row, jobs = 0, []
            for weight in weights:
                jobs += [pool.submit(fill, row, weight, *rows) for rows in weight.chunks(PANEL)]
                row += weight.outputs
            for job in jobs:
                job.result()

    def caches(self, heads: Heads, layers: int, pages: int) -> list[attention.Cache]:
        size = pages * layers * attention.page_bytes(heads, self._kv_kind)
        views = reserve(size, huge_pages=True).reshape(pages, layers, -1).swapaxes(0, 1)
        return [attention.Cache(view, view.ctypes.data) for view in views]

    def batch(self, heads: Heads, spans: Sequence[Rows], turns: Array) -> attention.Batch:
        return attention.describe(heads, spans, turns, self._kv_kind, self._threads)

    def run(self, blocks: Callable[[int], None], rows: int, hidden: Array) -> None:
        blocks(rows)

    def gather(self, x: Array, rows: Sequence[int], out: Array) -> None:
        out[:] = x[list(rows)]

    def embed(self, table: list[Panels], ids: Sequence[int], out: Array) -> None:
        out[:] = table[0].rows(ids)

    def norm(self, x: Array, gain: Array, epsilon: float, out: Array) -> None:
        assert x.shape == out.shape == (len(x), gain.size)
        rowwise.norm(x, gain, epsilon, out)

    def linear(self, x: Array, matrix: list[Panels], out: Array, add: bool = False) -> None:
        rows, inputs = x.shape
        assert inputs == matrix[0].inputs
        assert out.shape == (rows, matrix[-1].end)
        for part in matrix:
            padded = x if part.padded == inputs else np.pad(x, [(0, 0), (0, part.padded - inputs)])
            scratch = self._room(linear.scratch_bytes(rows, part.stride, self._threads))
            linear.product(padded, out, add, part.description, scratch, self._threads)

    def gate(self, x: Array, out: Array) -> None:
        assert x.shape == (len(out), 2 * out.shape[1])
        rowwise.gate(x, out)

    def attend(
        self, qkv: Array, cache: attention.Cache, batch: attention.Batch, out: Array
    ) -> None:
        assert (qkv.shape, out.shape) == batch.shapes
        assert batch.highest_page < len(cache.pages)
        stride, scratch = cache.pages.strides[0], self._room(batch.scratch_bytes)
        attention.attend(qkv, out, cache.address, stride, batch.step, scratch, self._threads)
