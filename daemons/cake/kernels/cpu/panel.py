"""The innermost product: a few rows of activations times one panel of weights."""

from functools import cache
from typing import Any

import numba

from cake.kernels.cpu.blocks import PANEL, Ahead, DenseBlock, QuantisedBlock, panel_bytes
from cake.kernels.cpu.isa import best_isa
from cake.kernels.cpu.jit import LINE, generated, routine
from cake.kernels.cpu.operands import RUN, block_inputs, form_bytes, form_for
from cake.kernels.cpu.simd import I64, Simd, Value
from cake.kernels.formats import DENSE_BITS, LAYOUTS


def row_counts(kind: str, form: str) -> range:
    """How many rows a pass may take: as many as leave every running sum in a register."""
    if kind in LAYOUTS and form != form_for(kind, exact=False):
        return range(1, 3)  # exact products serve checks, where compiling is the larger cost
    if not best_isa().wide:
        return range(1, 5)
    if form in DENSE_BITS:
        return range(1, 9)
    # Unpacking is shared by the rows of a pass. Only these layouts gain from more than four.
    return range(1, 7 if LAYOUTS[kind].sub_bits and LAYOUTS[kind].group == RUN else 5)


def rows_at_once(kind: str, form: str) -> int:
    """The most that one sweep over a panel serves. With few registers, more take it by halves."""
    return row_counts(kind, form)[-1] if best_isa().wide else 2


def emit_rows(b: Any, kind: str, form: str, rows: int, args: list[Value]) -> None:
    w, blocks, x, x_stride, y, y_stride, add, ahead_address, share = args
    v = Simd(b, PANEL if rows <= rows_at_once(kind, form) else PANEL // 2)
    inputs, slices = block_inputs(kind), PANEL // v.lanes
    ahead = Ahead(v, ahead_address, share)
    with v.loop(slices) as index:
        lane = b.mul(index, I64(v.lanes))
        totals = [v.variable(v.floats(None)) for _ in range(rows)]
        with v.loop(blocks) as block:
            first = v.at(x, block, form_bytes(form, inputs))
            xs = [v.at(first, row, x_stride) for row in range(rows)]
            emitter = QuantisedBlock if kind in LAYOUTS else DenseBlock
            start = v.at(w, block, panel_bytes(kind, inputs))
            emitter(v, start, lane, xs, totals).emit(kind, form, ahead)
        outs = [v.at(v.at(y, lane, 4), row, y_stride) for row in range(rows)]
        with b.if_then(b.icmp_unsigned("!=", add, I64(0))):
            for total, out in zip(totals, outs, strict=True):
                b.store(b.fadd(b.load(total), v.load(out, v.floats)), total)
        for total, out in zip(totals, outs, strict=True):
            v.store(b.load(total), out)


@generated
def _multiply_rows(typing: Any, kind: Any, form: Any, rows: Any, arguments: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        values = [b.extract_value(args[3], index) for index in range(len(arguments))]
        for count in row_counts(kind.literal_value, form.literal_value):
            with b.if_then(b.icmp_unsigned("==", args[2], I64(count))):
                emit_rows(b, kind.literal_value, form.literal_value, count, values)
        return context.get_dummy_value()

    return numba.void(kind, form, rows, arguments), emit


@generated
def copy_line(typing: Any, target: Any, source: Any) -> Any:
    """Copy a panel's width of floats. LLVM does not vectorise so short a loop over addresses."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        v = Simd(b, PANEL)
        v.store(v.load(args[1], v.floats), args[0])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64), emit


@generated
def add_line(typing: Any, target: Any, source: Any, factor: Any) -> Any:
    """Add a panel's width of floats, times a factor."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        v = Simd(b, PANEL)
        old, new = (v.load(address, v.floats) for address in args[:2])
        v.store(v.fma(new, v.splat(args[2]), old), args[0])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64, numba.float32), emit


@cache
def multiplier(kind: str, form: str) -> Any:
    """The routine that multiplies rows in `form` by a panel of `kind`.

    While it works it prefetches a panel's worth of bytes from `ahead`, evenly over all its passes,
    so that memory and arithmetic overlap at every batch size.
    """
    most, block, block_bytes = (
        row_counts(kind, form)[-1],
        block_inputs(kind),
        panel_bytes(kind, block_inputs(kind)),
    )

    def multiply(
        w: int,
        inputs: int,
        x: int,
        x_stride: int,
        y: int,
        y_stride: int,
        rows: int,
        add: int,
        ahead: int,
    ) -> None:
        blocks, passes = inputs // block, (rows + most - 1) // most
        share = LINE if passes == 1 else (LINE + passes - 1) // passes
        while rows:
            count = min(rows, most) if rows >= 2 * most or rows <= most else (rows + 1) // 2
            _multiply_rows(
                kind, form, count, (w, blocks, x, x_stride, y, y_stride, add, ahead, share)
            )
            x, y, rows = x + count * x_stride, y + count * y_stride, rows - count
            ahead += blocks * block_bytes * share // LINE

    return routine(multiply, f"{kind}_{form}")
