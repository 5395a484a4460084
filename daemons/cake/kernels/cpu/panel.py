"""The innermost product: a few rows of activations times one panel of weights.

A panel is 32 outputs. Each of its blocks is int32 [word, output], then float16 [half, output] if
it is quantised. A word of activations is broadcast against a vector of words, so no horizontal
sum is needed, and one loop serves a single token and a whole prompt. Python unrolls that loop.
"""

from functools import cache
from typing import Any

import numba
from llvmlite import ir

from cake.kernels.cpu.isa import best_isa
from cake.kernels.cpu.jit import LINE, generated, routine
from cake.kernels.cpu.operands import RUN, block_inputs, form_bytes
from cake.kernels.cpu.simd import F32, I32, I64, Simd, Value, vector
from cake.kernels.formats import DENSE_BITS, LAYOUTS, Layout, planes

PANEL = 32
WORD = 4 * PANEL  # bytes from one word of an output to its next


def panel_bytes(kind: str, inputs: int) -> int:
    if kind in DENSE_BITS:
        return PANEL * form_bytes(kind, inputs)
    layout = LAYOUTS[kind]
    return inputs // layout.block * PANEL * (4 * layout.words + 2 * layout.halves)


def rows_at_once(form: str) -> int:
    """As many as leave every running sum in a register."""
    return 8 if best_isa().wide and form in DENSE_BITS else 4


class _BFloat(ir.Type):  # type: ignore[misc]  # llvmlite has no types, and no bfloat
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class _Block:
    """Emits the product of one block: `totals[row] += x[row] @ w`, for some outputs."""

    def __init__(
        self, v: Simd, w: Value, lane: Value, xs: list[Value], totals: list[Value]
    ) -> None:
        self.v, self.b, self.xs, self.totals = v, v.b, xs, totals
        self.w, self.lane = w, lane

    def word(self, index: int, base: Value | None = None) -> Value:
        first = self.v.at(self.w if base is None else base, self.lane, 4)
        return self.v.load(self.v.at(first, index * WORD), self.v.ints)

    def accumulate(self, slot: Value, a: Value, b: Value) -> None:
        self.b.store(self.v.fma(a, b, self.b.load(slot)), slot)

    def times_floats(self, weights: Value, offset: Value | int) -> None:
        for x, total in zip(self.xs, self.totals, strict=True):
            self.accumulate(total, weights, self.v.broadcast(self.v.at(x, offset), F32))


class _DenseBlock(_Block):
    def emit(self, kind: str, form: str, ahead: "_Ahead") -> None:
        v, words = self.v, DENSE_BITS[kind]
        with v.loop(words // 4) as turn:
            ahead.fetch(4 * WORD)
            for step in range(4):
                word = self.word(step, v.at(self.w, turn, 4 * WORD))
                index = v.at(I64(step), turn, 4)
                if form == "BF16":
                    self.times_pairs(word, v.at(I64(0), index, 4))
                    continue
                values = self.values(kind, word)
                for part, weights in enumerate(values):
                    self.times_floats(weights, v.at(I64(4 * part), index, 4 * len(values)))

    def values(self, kind: str, word: Value) -> list[Value]:
        v, b = self.v, self.b
        if kind == "F32":
            return [b.bitcast(word, v.floats)]
        if kind == "BF16":
            return [b.bitcast(v.bits(word, shift, -0x10000), v.floats) for shift in (-16, 0)]
        return [v.from_half(b.trunc(v.bits(word, shift, 0xFFFF), v.shorts)) for shift in (0, 16)]

    def times_pairs(self, word: Value, offset: Value) -> None:
        v, b = self.v, self.b

        def piece(total: Value, *words: Value) -> Value:
            pairs = (b.bitcast(word, vector(_BFloat(), 32)) for word in words)
            return v.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)

        for x, total in zip(self.xs, self.totals, strict=True):
            pair = v.broadcast(v.at(x, offset), I32)
            b.store(v.in_pieces(16, piece, b.load(total), word, pair), total)


class _QuantisedBlock(_Block):
    def emit(self, kind: str, form: str, ahead: "_Ahead") -> None:
        v = self.v
        self.layout = layout = LAYOUTS[kind]
        self.isa = best_isa()
        self.signed = layout.bits == 8 and not self.isa.unsigned and form != "F32"
        self.unpack_subs()
        self.sums = [v.variable(v.floats(None)) for _ in self.xs]
        runs, groups = layout.block // RUN, RUN // layout.group
        with v.loop(runs) as run:
            ahead.fetch(panel_bytes(kind, layout.block) // runs)
            for part in range(groups):
                group = v.at(I64(part), run, groups)
                steps = range(part * layout.group // 4, (part + 1) * layout.group // 4)
                (self.exact_group if form == "F32" else self.integer_group)(run, group, steps)
        if form != "F32":
            self.scale_sums()

    def unpacked(self, first: int, bits: int, count: int, index: int, run: Value) -> Value:
        """Word `8 * run + index` of the `count` whose planes start at word `first`."""
        v, word = self.v, self.v.ints(None)
        for plane in planes(bits, count):
            position, field = divmod(index, 8 // plane.width)
            stored = self.word(
                first + plane.first + position, v.at(self.w, run, plane.width * WORD)
            )
            shift = field * plane.width - plane.shift
            word = self.b.or_(word, v.bits(stored, shift, plane.mask << plane.shift))
        return word

    def values(self, run: Value, step: int) -> Value:
        word = self.unpacked(0, self.layout.bits, self.layout.block // 4, step, run)
        return self.b.xor(word, self.v.ints(-0x7F7F7F80)) if self.signed else word

    def sub_word(self, index: int) -> Value:
        layout = self.layout
        count = layout.groups * layout.halves // 4
        return self.unpacked(layout.value_words, layout.sub_bits, count, index, I64(0))

    def unpack_subs(self) -> None:
        """Put the sub-scales where a loop over groups can index them."""
        v, layout = self.v, self.layout
        if not layout.sub_bits:
            return
        count = layout.groups * layout.halves // 4
        self.subs = v.stack(count * WORD)
        for index in range(count):
            v.store(self.sub_word(index), v.at(self.subs, index * WORD))

    def sub(self, group: Value) -> Value:
        v, b = self.v, self.b
        word = v.load(v.at(self.subs, b.lshr(group, I64(2)), WORD), v.ints)
        shift = b.trunc(b.shl(b.and_(group, I64(3)), I64(3)), I32)
        return v.byte(b.lshr(word, v.splat(shift)), 0, self.layout.sub_zero)

    def half(self, index: int) -> Value:
        v = self.v
        first = v.at(self.w, self.layout.words * WORD + index * 2 * PANEL)
        return v.from_half(v.load(v.at(first, self.lane, 2), v.shorts))

    def exact_group(self, run: Value, group: Value, steps: range) -> None:
        v, b, layout = self.v, self.b, self.layout
        scale, offset = self.half(0), v.floats(None)
        if layout.sub_bits:
            scale = b.fmul(scale, self.sub(group))
        if layout.minimums:
            offset = b.fneg(b.fmul(self.half(1), self.sub(v.at(group, layout.groups))))
        for step in steps:
            word = self.values(run, step)
            with v.loop(4) as index:
                moved = b.lshr(word, v.splat(b.trunc(b.shl(index, I64(3)), I32)))
                weights = v.fma(v.byte(moved, 0, layout.zero), scale, offset)
                self.times_floats(weights, v.at(v.at(I64(16 * step), index, 4), run, 4 * RUN))

    def dot(self, total: Value, word: Value, address: Value) -> Value:
        return self.isa.dot(self.v, total, word, self.v.broadcast(address, I32), self.signed)

    def integer_group(self, run: Value, group: Value, steps: range) -> None:
        v, b, layout = self.v, self.b, self.layout
        dots = [v.ints(None)] * len(self.xs)
        if layout.zero and not self.signed:
            dots = [v.broadcast(v.at(v.at(x, layout.block + 4), group, 4), I32) for x in self.xs]
        for step in steps:
            word = self.values(run, step)
            for row, x in enumerate(self.xs):
                dots[row] = self.dot(dots[row], word, v.at(v.at(x, 4 * step), run, RUN))
        sub = self.sub(group) if layout.sub_bits else None
        for dot, slot in zip(dots, self.sums, strict=True):
            if sub is None:
                b.store(b.sitofp(dot, v.floats), slot)
            else:
                self.accumulate(slot, b.sitofp(dot, v.floats), sub)

    def scale_sums(self) -> None:
        v, b = self.v, self.b
        for x, slot, total in zip(self.xs, self.sums, self.totals, strict=True):
            value = b.fmul(b.load(slot), self.half(0))
            if self.layout.minimums:
                value = v.fma(self.minimum_sum(x, self.layout), b.fneg(self.half(1)), value)
            self.accumulate(total, value, v.broadcast(v.at(x, self.layout.block), F32))

    def minimum_sum(self, x: Value, layout: Layout) -> Value:
        """Each group's sub-minimum times the sum of its activations, added up."""
        v, total, words = self.v, self.v.ints(None), layout.groups // 4
        for digit in range(2):
            total = self.b.shl(total, v.ints(6))
            for index in range(words):
                sums = v.at(x, layout.block + 4 + digit * layout.groups + 4 * index)
                total = self.dot(total, v.load(v.at(self.subs, words + index, WORD), v.ints), sums)
        return self.b.sitofp(total, v.floats)


class _Ahead:
    """Prefetches `share` / 64 bytes for each byte of weights that is used."""

    def __init__(self, v: Simd, address: Value, share: Value) -> None:
        self.v, self.cursor, self.share = v, v.variable(address), share

    def fetch(self, used: int) -> None:
        v, b = self.v, self.v.b
        address = b.load(self.cursor)
        for line in range(-(-used // LINE)):
            v.prefetch(v.at(address, line, self.share))
        b.store(b.add(address, b.lshr(b.mul(I64(used), self.share), I64(6))), self.cursor)


def _emit_rows(b: Any, kind: str, form: str, rows: int, args: list[Value]) -> None:
    w, blocks, x, x_stride, y, y_stride, add, ahead_address, share = args
    v = Simd(b, PANEL if best_isa().wide or rows == 1 else PANEL // 2)
    inputs, slices = block_inputs(kind), PANEL // v.lanes
    ahead = _Ahead(v, ahead_address, b.udiv(b.add(share, I64(slices - 1)), I64(slices)))
    with v.loop(slices) as index:
        lane = b.mul(index, I64(v.lanes))
        totals = [v.variable(v.floats(None)) for _ in range(rows)]
        with v.loop(blocks) as block:
            first = v.at(x, block, form_bytes(form, inputs))
            xs = [v.at(first, row, x_stride) for row in range(rows)]
            emitter = _QuantisedBlock if kind in LAYOUTS else _DenseBlock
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
        for count in range(1, rows_at_once(form.literal_value) + 1):
            with b.if_then(b.icmp_unsigned("==", args[2], I64(count))):
                _emit_rows(b, kind.literal_value, form.literal_value, count, values)
        return context.get_dummy_value()

    return numba.void(kind, form, rows, arguments), emit


@cache
def multiplier(kind: str, form: str) -> Any:
    """The routine that multiplies rows in `form` by a panel of `kind`.

    While it works it prefetches a panel's worth of bytes from `ahead`, evenly over all its passes,
    so that memory and arithmetic overlap at every batch size.
    """
    most, block, block_bytes = (
        rows_at_once(form),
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
