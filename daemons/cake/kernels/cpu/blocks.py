"""The generated code for one block of a panel, which Python unrolls.

A panel is 32 outputs. Each of its blocks is int32 [word, output], then [scale, output] if it is
quantised. A word of activations is broadcast against a vector of words, so no horizontal sum is
needed, and one loop serves a single token and a whole prompt. F16 alone is [input, output], which
the CPU converts straight from memory.
"""

from llvmlite import ir

from cake.kernels.cpu.isa import best_isa
from cake.kernels.cpu.jit import LINE
from cake.kernels.cpu.operands import RUN, form_bytes
from cake.kernels.cpu.simd import F32, I8, I32, I64, Simd, Value, vector
from cake.kernels.formats import DENSE_BITS, LAYOUTS, planes

PANEL = 32
WORD = 4 * PANEL  # bytes from one word of an output to its next


def panel_bytes(kind: str, inputs: int) -> int:
    if kind in DENSE_BITS:
        return PANEL * form_bytes(kind, inputs)
    layout = LAYOUTS[kind]
    return inputs // layout.block * PANEL * layout.packed_bytes


class Ahead:
    """Prefetches `share` / 64 bytes for each byte of weights that is used."""

    def __init__(self, v: Simd, address: Value, share: Value) -> None:
        self.v, self.cursor, self.share = v, v.variable(address), share

    def fetch(self, used: int) -> None:
        v, b = self.v, self.v.b
        address, used = b.load(self.cursor), -(-used * v.lanes // PANEL)
        for line in range(-(-used // LINE)):
            v.prefetch(v.at(address, line, self.share))
        b.store(b.add(address, b.lshr(b.mul(I64(used), self.share), I64(6))), self.cursor)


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


class DenseBlock(_Block):
    def emit(self, kind: str, form: str, ahead: Ahead) -> None:
        v, words = self.v, DENSE_BITS[kind]
        with v.loop(words // 4) as turn:
            ahead.fetch(4 * WORD)
            for step in range(4):
                base, index = v.at(self.w, turn, 4 * WORD), v.at(I64(step), turn, 4)
                if form == "BF16":
                    self.times_pairs(self.word(step, base), v.at(I64(0), index, 4))
                    continue
                values = self.values(kind, step, base)
                for part, weights in enumerate(values):
                    self.times_floats(weights, v.at(I64(4 * part), index, 4 * len(values)))

    def values(self, kind: str, step: int, base: Value) -> list[Value]:
        v, b = self.v, self.b
        if kind == "F16":
            first = v.at(v.at(base, self.lane, 2), step * WORD)
            return [v.from_half(v.load(v.at(first, n * 2 * PANEL), v.shorts)) for n in (0, 1)]
        word = self.word(step, base)
        if kind == "F32":
            return [b.bitcast(word, v.floats)]
        return [b.bitcast(v.bits(word, shift, -0x10000), v.floats) for shift in (-16, 0)]

    def times_pairs(self, word: Value, offset: Value) -> None:
        v, b = self.v, self.b

        def piece(total: Value, *words: Value) -> Value:
            pairs = (b.bitcast(word, vector(_BFloat(), 32)) for word in words)
            return v.call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)

        for x, total in zip(self.xs, self.totals, strict=True):
            pair = v.broadcast(v.at(x, offset), I32)
            b.store(v.in_pieces(16, piece, b.load(total), word, pair), total)


class QuantisedBlock(_Block):
    def emit(self, kind: str, form: str, ahead: Ahead) -> None:
        v = self.v
        self.layout = layout = LAYOUTS[kind]
        self.isa = best_isa()
        self.largest = max(layout.table, default=(1 << layout.bits) - 1)
        self.signed = self.largest > 127 and not self.isa.unsigned and form != "F32"
        self.unpack_subs()
        self.sums = [v.variable(v.floats(None)) for _ in self.xs]
        runs, groups = layout.block // RUN, RUN // layout.group
        with v.loop(runs, rolled=runs > 1 and not layout.sub_bits) as run:
            ahead.fetch(panel_bytes(kind, layout.block) // runs)
            for part in range(groups):
                group = v.at(I64(part), run, groups)
                steps = range(part * layout.group // 4, (part + 1) * layout.group // 4)
                (self.float_group if form == "F32" else self.integer_group)(run, group, steps)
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
        layout, flip = self.layout, 0x80 * self.signed
        word = self.unpacked(0, layout.bits, layout.block // 4, step, run)
        if layout.table:
            return self.isa.look_up(self.v, [entry ^ flip for entry in layout.table], word)
        return self.b.xor(word, self.v.ints(-0x7F7F7F80)) if flip else word

    def sub_word(self, index: int) -> Value:
        layout = self.layout
        count = layout.groups * layout.scales // 4
        return self.unpacked(layout.value_words, layout.sub_bits, count, index, I64(0))

    def unpack_subs(self) -> None:
        """Put the sub-scales where a loop over groups can index them."""
        v, layout = self.v, self.layout
        if not layout.sub_bits:
            return
        count = layout.groups * layout.scales // 4
        self.subs = v.stack(count * WORD)
        for index in range(count):
            v.store(self.sub_word(index), v.at(self.subs, index * WORD))

    def sub(self, group: Value) -> Value:
        v, b = self.v, self.b
        word = v.load(v.at(self.subs, b.lshr(group, I64(2)), WORD), v.ints)
        shift = b.trunc(b.shl(b.and_(group, I64(3)), I64(3)), I32)
        return v.byte(b.lshr(word, v.splat(shift)), 0, self.layout.sub_zero)

    def scale(self, index: int = 0) -> Value:
        v, b, size = self.v, self.b, self.layout.scale_bytes
        first = v.at(v.at(self.w, self.layout.words * WORD + index * size * PANEL), self.lane, size)
        if size == 1:
            power = b.shl(b.zext(v.load(first, vector(I8, v.lanes)), v.ints), v.ints(23))
            return b.fmul(b.bitcast(power, v.floats), v.floats(0.5))
        return v.from_half(v.load(first, v.shorts)) if size == 2 else v.load(first, v.floats)

    def minimum(self) -> Value:
        return self.b.fmul(self.scale(1), self.scale()) if self.layout.relative else self.scale(1)

    def float_group(self, run: Value, group: Value, steps: range) -> None:
        v, b, layout = self.v, self.b, self.layout
        scale = self.scale()
        offset = b.fneg(self.minimum()) if layout.minimums else v.floats(None)
        if layout.sub_bits:
            scale = b.fmul(scale, self.sub(group))
        if layout.sub_bits and layout.minimums:
            offset = b.fmul(offset, self.sub(v.at(group, layout.groups)))
        if layout.fp8:  # its exponent's bias is 120 less than float32's
            scale = b.fmul(scale, v.floats(2.0**120))
        values = v.stack(len(steps) * WORD)
        for step in steps:
            v.store(self.values(run, step), v.at(values, step - steps[0], WORD))
        with v.loop(len(steps), rolled=True) as index:
            word = v.load(v.at(values, index, WORD), v.ints)
            for byte in range(4):
                number = v.fp8(word, byte) if layout.fp8 else v.byte(word, byte, layout.zero)
                place = v.at(v.at(I64(16 * steps[0] + 4 * byte), index, 16), run, 4 * RUN)
                self.times_floats(v.fma(number, scale, offset), place)

    def integer_group(self, run: Value, group: Value, steps: range) -> None:
        v, b, layout = self.v, self.b, self.layout
        starts = [v.ints(None)] * len(self.xs)
        if layout.zero and not self.signed:
            starts = [v.broadcast(v.at(v.at(x, layout.block + 4), group, 4), I32) for x in self.xs]
        dots = [self.isa.dot(v, start, 128 if self.signed else self.largest) for start in starts]
        for step in steps:
            word = self.values(run, step)
            for dot, x in zip(dots, self.xs, strict=True):
                dot.add(word, v.broadcast(v.at(v.at(x, 4 * step), run, RUN), I32))
        sub = self.sub(group) if layout.sub_bits else None
        for dot, slot in zip(dots, self.sums, strict=True):
            value = b.sitofp(dot.total(), v.floats)
            if sub is not None:
                self.accumulate(slot, value, sub)
            else:
                b.store(b.fadd(b.load(slot), value) if layout.groups > 1 else value, slot)

    def scale_sums(self) -> None:
        v, b, layout = self.v, self.b, self.layout
        for x, slot, total in zip(self.xs, self.sums, self.totals, strict=True):
            value = b.fmul(b.load(slot), self.scale())
            if layout.minimums and layout.sub_bits:
                value = v.fma(self.minimum_sum(x), b.fneg(self.minimum()), value)
            elif layout.minimums:
                self.accumulate(total, self.minimum(), v.broadcast(v.at(x, layout.block + 4), F32))
            self.accumulate(total, value, v.broadcast(v.at(x, layout.block), F32))

    def minimum_sum(self, x: Value) -> Value:
        """Each group's sub-minimum times the sum of its activations, added up."""
        v, layout = self.v, self.layout
        total, words = v.ints(None), layout.groups // 4
        for digit in range(2):
            dot = self.isa.dot(v, self.b.shl(total, v.ints(6)), (1 << layout.sub_bits) - 1)
            for index in range(words):
                sums = v.at(x, layout.block + 4 + digit * layout.groups + 4 * index)
                minimums = v.load(v.at(self.subs, words + index, WORD), v.ints)
                dot.add(minimums, v.broadcast(sums, I32))
            total = dot.total()
        return self.b.sitofp(total, v.floats)
