"""The forms that activations take to meet each kind of weight, and the code that makes them.

A form is F32, BF16, F16, or the name of a quantised kind. For those, a block of activations is
its int8 values, one float32 scale, and then what the weights' offsets need:

- with a zero point, -zero * the sum of each group, as int32, for the dot product to start from;
- with sub-minimums, each group's sum as two int8 digits in base 64: all high ones, then all low;
- with a minimum alone, the block's sum, negated and scaled, as float32.
"""

from functools import cache
from typing import Any

import numba

from cake.kernels.cpu.jit import cpu_features, generated, routine
from cake.kernels.cpu.simd import F32, I8, I32, Simd, Value, vector
from cake.kernels.formats import DENSE_BITS, LAYOUTS, Layout

RUN = 32  # inputs in a block of dense weights, and in one turn of every inner loop


def form_for(kind: str, exact: bool) -> str:
    integers = kind in LAYOUTS and not LAYOUTS[kind].fp8
    native = integers or (kind == "BF16" and "avx512bf16" in cpu_features())
    return kind if native and not exact else "F32"


def block_inputs(kind: str) -> int:
    return LAYOUTS[kind].block if kind in LAYOUTS else RUN


def form_bytes(form: str, inputs: int) -> int:
    if form in DENSE_BITS:
        return inputs * DENSE_BITS[form] // 8
    layout = LAYOUTS[form]
    sums = 4 * layout.groups
    if layout.minimums:
        sums = 2 * layout.groups if layout.sub_bits else 4
    return inputs // layout.block * (layout.block + 4 + sums)


def _convert(b: Any, form: str, source: Value, target: Value, inputs: Value) -> None:
    v = Simd(b, RUN)
    with v.loop(b.udiv(inputs, inputs.type(RUN))) as run:
        values = v.load(v.at(source, run, 4 * RUN), v.floats)
        if form != "F32":
            values = v.to_bfloat(values) if form == "BF16" else v.to_half(values)
        v.store(values, v.at(target, run, form_bytes(form, RUN)))


def _quantize(b: Any, form: str, source: Value, target: Value, inputs: Value) -> None:
    layout = LAYOUTS[form]
    v = Simd(b, layout.group)
    with v.loop(b.udiv(inputs, inputs.type(layout.block))) as block:
        x = v.at(source, block, 4 * layout.block)
        out = v.at(target, block, form_bytes(form, layout.block))
        peak = _peak(v, x, layout)
        scale, whole = b.fmul(peak, F32(1 / 127)), v.variable(I32(0))
        v.store(scale, v.at(out, layout.block))
        gain = v.splat(b.fdiv(F32(127), peak))
        sums = v.at(out, layout.block + 4)
        with v.loop(layout.groups) as group:
            scaled = b.fmul(v.load(v.at(x, group, 4 * layout.group), v.floats), gain)
            # Adding 1.5 * 2**23 leaves the nearest integer in a float's lowest bits.
            shifted = b.bitcast(b.fadd(scaled, v.floats(1.5 * 2**23)), v.ints)
            values = b.sub(shifted, v.ints(0x4B400000))
            v.store(b.trunc(values, vector(I8, v.lanes)), v.at(out, group, layout.group))
            total = v.reduce("add", values)
            if layout.minimums and not layout.sub_bits:
                b.store(b.sub(b.load(whole), total), whole)
                v.store(b.fmul(b.sitofp(b.load(whole), F32), scale), sums)
            elif layout.minimums:
                v.store(b.trunc(b.ashr(total, I32(6)), I8), v.at(sums, group))
                v.store(b.trunc(b.and_(total, I32(63)), I8), v.at(v.at(sums, layout.groups), group))
            else:
                v.store(b.mul(total, I32(-layout.zero)), v.at(sums, group, 4))


def _peak(v: Simd, x: Value, layout: Layout) -> Value:
    """The block's largest magnitude. Comparing bits lets a NaN win and so reach the output."""
    peak = v.b.bitcast(v.floats(1e-30), v.ints)
    for group in range(layout.groups):
        size = v.bits(v.load(v.at(x, 4 * group * layout.group), v.ints), 0, 0x7FFFFFFF)
        peak = v.call(f"llvm.umax.v{v.lanes}i32", v.ints, peak, size)
    return v.b.bitcast(v.reduce("umax", peak), F32)


def emit_operand(b: Any, form: str, source: Value, target: Value, inputs: Value) -> None:
    (_quantize if form in LAYOUTS else _convert)(b, form, source, target, inputs)


@generated
def _prepare(typing: Any, form: Any, source: Any, target: Any, inputs: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        emit_operand(b, form.literal_value, *args[1:])
        return context.get_dummy_value()

    return numba.void(form, source, target, inputs), emit


@cache
def preparer(form: str) -> Any:
    """The routine that puts whole blocks of float32 numbers into `form`."""

    def prepare(source: int, target: int, inputs: int) -> None:
        _prepare(form, source, target, inputs)

    return routine(prepare, form)
