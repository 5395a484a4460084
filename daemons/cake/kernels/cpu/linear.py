"""Matrices repacked into panels, and their product with rows of activations."""

from collections.abc import Callable, Sequence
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
    invoke,
    pointer,
    signed,
    take,
)
from cake.kernels.cpu.operands import block_inputs, form_bytes, form_for, preparer
from cake.kernels.cpu.panel import multiplier, row_counts
from cake.kernels.formats import LAYOUTS, Array, Blocks, dense_values

SERIAL_ROWS = 8  # fewer rows than this are not worth waking the other threads for
_LEAD = 8192  # bytes by which prefetching leads when one pass over a panel serves all rows


class Panels:
    """Matrices of one kind, stacked. All but the last must fill whole panels."""

    def __init__(
        self, weights: Sequence[Weight], column: int, exact: bool, allocate: Callable[[int], Array]
    ) -> None:
        self.kind, self.inputs = weights[0].kind, weights[0].inputs
        outputs = sum(weight.outputs for weight in weights)
        self.end = column + outputs  # of the columns that it writes
        block, form = block_inputs(self.kind), form_for(self.kind, exact)
        self.padded = -(-self.inputs // block) * block
        size, count = panel_bytes(self.kind, self.padded), -(-outputs // PANEL)
        self.data = allocate(count * size).reshape(count, self.padded // block, -1)
        words, scale_type = self.data.shape[2], "uint8"
        if layout := LAYOUTS.get(self.kind):
            words, scale_type = layout.words * WORD, layout.scale_type
        self.views = Blocks(  # each [panel, block, word or scale, output]
            self.data[..., :words].view(np.int32).reshape(*self.data.shape[:2], -1, PANEL),
            self.data[..., words:].view(scale_type).reshape(*self.data.shape[:2], -1, PANEL),
        )
        # An odd number of lines between rows keeps them out of each other's cache sets.
        self.stride = (-(-form_bytes(form, self.padded) // LINE) | 1) * LINE
        routines = preparer(form).address, multiplier(self.kind, form).address
        shape = size, self.stride, row_counts(self.kind, form)[-1], column, outputs
        self.description = np.array([*routines, self.data.ctypes.data, *shape], np.int64)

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
            words = data.view(np.int32).reshape(panels, PANEL, blocks, -1)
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


@driver
def product(x: Array, out: Array, add: bool, matrix: Array, scratch: Array, threads: int) -> None:
    """Each thread streams its own run of panels, and then helps with the others' runs."""
    prepare, stride, outputs = matrix[0], matrix[4], matrix[7]
    rows, inputs = x.shape
    source, counters = address_of(x), address_of(scratch)
    operands = counters + threads * LINE
    if rows < SERIAL_ROWS:
        for row in range(rows):
            invoke(prepare, (source + 4 * row * inputs, operands + row * stride, inputs))
    else:
        for index in prange(rows):
            line = signed(index)
            invoke(prepare, (source + 4 * line * inputs, operands + line * stride, inputs))
    panels = (outputs + PANEL - 1) // PANEL
    for owner in range(threads):
        pointer(counters + owner * LINE, np.int64)[0] = panels * owner // threads
    described, y, y_stride = address_of(matrix), address_of(out), 4 * out.shape[1]
    for thread in prange(threads):
        _share(described, counters, signed(thread), threads, rows, inputs, y, y_stride, add)


@inner
def _share(
    described: int,
    counters: int,
    thread: int,
    threads: int,
    rows: int,
    inputs: int,
    y: int,
    y_stride: int,
    add: bool,
) -> None:
    matrix = pointer(described, np.int64)
    panels = (matrix[7] + PANEL - 1) // PANEL
    for turn in range(threads):
        run = (thread + turn) % threads
        panel = take(counters + run * LINE)
        while panel < panels * (run + 1) // threads:
            _panel(matrix, panel, counters + threads * LINE, rows, inputs, y, y_stride, add)
            panel = take(counters + run * LINE)


@inner
def _panel(
    matrix: Any, panel: int, x: int, rows: int, inputs: int, y: int, y_stride: int, add: bool
) -> None:
    multiply, size, stride, at_once = matrix[1], matrix[3], matrix[4], matrix[5]
    column, outputs = matrix[6] + panel * PANEL, matrix[7] - panel * PANEL
    w, y = matrix[2] + panel * size, y + 4 * column
    ahead = w + (_LEAD if rows <= at_once else size)
    if outputs >= PANEL:
        invoke(multiply, (w, inputs, x, stride, y, y_stride, rows, add, ahead))
        return
    spill = x + rows * stride  # the last panel is wider than what is left of a row
    invoke(multiply, (w, inputs, x, stride, spill, WORD, rows, False, ahead))
    for row in range(rows):
        source, target = floats(spill + row * WORD), floats(y + row * y_stride)
        for index in range(outputs):
            target[index] = source[index] + target[index] if add else source[index]
