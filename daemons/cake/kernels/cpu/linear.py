"""Matrices repacked into panels, and their product with rows of activations."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numba import prange

from cake.kernels.backend import Weight
from cake.kernels.cpu.blocks import PANEL, WORD, panel_bytes
from cake.kernels.cpu.jit import (
    LINE,
    address_of,
    driver,
    floats,
    inner,
    integers,
    invoke,
    signed,
    take,
)
from cake.kernels.cpu.operands import block_inputs, form_bytes, form_for, preparer
from cake.kernels.cpu.panel import add_line, multiplier, rows_at_once
from cake.kernels.cpu.rowwise import SERIAL_ROWS
from cake.kernels.formats import LAYOUTS, Array, Blocks, dense_values

LEAD = 8192  # bytes by which prefetching leads when one pass over a panel serves all rows

# What the compiled code knows about a matrix. `size` is a panel's bytes and `stride` an operand's.
_ADDRESSES = ("prepare", "multiply", "data", "bias")
_SIZES = ("inputs", "size", "stride", "at_once", "column", "outputs")
_MATRIX = np.dtype([(name, np.int64) for name in _ADDRESSES + _SIZES])


class Panels:
    """Matrices of one kind, stacked. Each starts a new panel."""

    def __init__(
        self,
        weights: Sequence[Weight],
        bias: Array | None,
        column: int,
        exact: bool,
        allocate: Callable[[int], Array],
    ) -> None:
        self.kind, self.inputs = weights[0].kind, weights[0].inputs
        outputs = sum(weight.outputs for weight in weights)
        self.end = column + outputs  # of the columns that it writes
        block, form = block_inputs(self.kind), form_for(self.kind, exact)
        self.padded = -(-self.inputs // block) * block
        self.firsts = [0, *accumulate(-(-weight.outputs // PANEL) * PANEL for weight in weights)]
        size, count = panel_bytes(self.kind, self.padded), self.firsts.pop() // PANEL
        self.data = allocate(count * size).reshape(count, self.padded // block, -1)
        words, scale_type = self.data.shape[2], "uint8"
        if layout := LAYOUTS.get(self.kind):
            words, scale_type = layout.words * WORD, layout.scale_type
        unit = np.int16 if self.kind == "F16" else np.int32
        self.views = Blocks(  # each [panel, block, word or scale, output]
            self.data[..., :words].view(unit).reshape(*self.data.shape[:2], -1, PANEL),
            self.data[..., words:].view(scale_type).reshape(*self.data.shape[:2], -1, PANEL),
        )
        # An odd number of lines between rows keeps them out of each other's cache sets.
        self.stride = (-(-form_bytes(form, self.padded) // LINE) | 1) * LINE
        routines = preparer(form).address, multiplier(self.kind, form).address
        self._bias = np.zeros(0 if bias is None else count * PANEL, np.float32)
        if bias is not None:
            places = [
                first + np.arange(w.outputs) for first, w in zip(self.firsts, weights, strict=True)
            ]
            self._bias[np.concatenate(places)] = bias.ravel()
        tables = self.data.ctypes.data, 0 if bias is None else self._bias.ctypes.data
        shape = self.padded, size, self.stride, rows_at_once(self.kind, form), column, outputs
        self.description = np.array([(*routines, *tables, *shape)], _MATRIX)

    def fill(self, row: int, data: Array) -> None:
        """Repack stored rows, given as bytes, from `row` on, which starts a panel."""
        panels = -(-len(data) // PANEL)
        width = data.shape[1] * self.padded // self.inputs
        if data.shape != (panels * PANEL, width):
            data = np.pad(data, [(0, panels * PANEL - len(data)), (0, width - data.shape[1])])
        targets = [view[row // PANEL :][:panels] for view in self.views]
        blocks = self.data.shape[1]
        if self.kind in LAYOUTS:
            for target, part in zip(targets, LAYOUTS[self.kind].pack(data), strict=True):
                target[:] = part.reshape(-1, panels, PANEL, blocks).transpose(1, 3, 0, 2)
        else:
            words = data.view(targets[0].dtype).reshape(panels, PANEL, blocks, -1)
            targets[0][:] = words.transpose(0, 2, 3, 1)

    def rows(self, ids: Sequence[int]) -> Array:
        panel, lane = np.divmod(ids, PANEL)
        words, scales = (view[panel, :, :, lane] for view in self.views)  # [id, block, word]
        if self.kind in LAYOUTS:
            blocks = Blocks(*(part.reshape(-1, part.shape[2]).T for part in (words, scales)))
            values: Array = LAYOUTS[self.kind].unpack(np, blocks)
        else:
            values = dense_values(self.kind, np.ascontiguousarray(words))
        return values.reshape(len(ids), -1)[:, : self.inputs]


def scratch_bytes(rows: int, stride: int, threads: int) -> int:
    return threads * LINE + rows * (stride + WORD)


@inner
def deal(counters: int, threads: int, tasks: int) -> None:
    """Give each thread a run of consecutive tasks, which it can stream. A counter takes a line."""
    for owner in range(threads):
        integers(counters + owner * LINE)[0] = tasks * owner // threads
        integers(counters + owner * LINE)[1] = owner  # the run that it is working on


@inner
def claim(counters: int, thread: int, threads: int, tasks: int) -> Any:
    """The next task of this thread's run, and then of the others' runs, or -1."""
    own = integers(counters + thread * LINE)
    while True:
        task = take(counters + own[1] * LINE)
        if task < tasks * (own[1] + 1) // threads:
            return task
        own[1] = (own[1] + 1) % threads
        if own[1] == thread:
            return -1


@driver
def product(x: Array, out: Array, add: bool, matrix: Array, scratch: Array, threads: int) -> None:
    rows, inputs = x.shape
    prepare, stride, panels = matrix[0].prepare, matrix[0].stride, -(-matrix[0].outputs // PANEL)
    source, counters = address_of(x), address_of(scratch)
    operands = counters + threads * LINE
    if rows < SERIAL_ROWS:
        for row in range(rows):
            invoke(prepare, (source + 4 * row * inputs, operands + row * stride, inputs))
    else:
        for index in prange(rows):
            line = signed(index)
            invoke(prepare, (source + 4 * line * inputs, operands + line * stride, inputs))
    y, y_stride = address_of(out), 4 * out.shape[1]
    if panels == 1:
        _panel(matrix[0], 0, operands, rows, y, y_stride, add)
        return
    deal(counters, threads, panels)
    for thread in prange(threads):
        _share(matrix[0], counters, signed(thread), threads, rows, y, y_stride, add)


@inner
def _share(
    matrix: Any, counters: int, thread: int, threads: int, rows: int, y: int, stride: int, add: bool
) -> None:
    panels = (matrix.outputs + PANEL - 1) // PANEL
    for _ in range(panels):
        panel = claim(counters, thread, threads, panels)
        if panel < 0:
            break
        _panel(matrix, panel, counters + threads * LINE, rows, y, stride, add)


@inner
def _panel(matrix: Any, panel: int, x: int, rows: int, y: int, y_stride: int, add: bool) -> None:
    inputs, stride, outputs = matrix.inputs, matrix.stride, matrix.outputs - panel * PANEL
    w, y = matrix.data + panel * matrix.size, y + 4 * (matrix.column + panel * PANEL)
    ahead = w + (LEAD if rows <= matrix.at_once else matrix.size)
    whole, spill = outputs >= PANEL, x + rows * stride  # the last panel may be wider than a row
    target, step = (y, y_stride) if whole else (spill, WORD)
    invoke(matrix.multiply, (w, inputs, x, stride, target, step, rows, add and whole, ahead))
    for row in range(rows if matrix.bias else 0):
        add_line(target + row * step, matrix.bias + panel * WORD, np.float32(1))
    for row in range(0 if whole else rows):
        source, out = floats(spill + row * WORD), floats(y + row * y_stride)
        for index in range(outputs):
            out[index] = source[index] + out[index] if add else source[index]
