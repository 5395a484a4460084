"""The instruction sets that the generated code can use. They differ in two operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from cake.kernels.cpu.jit import cpu_features
from cake.kernels.cpu.simd import I8, I16, I32, I64, Simd, Value, vector


class Dot:
    """Adds up, in each lane, dot products of four weight bytes and four signed activations.

    No weight exceeds `largest`. Weights are signed if that is 128, and else unsigned. Without an
    instruction for it, pairs of products are summed in 16 bits for as long as they are sure to fit.
    """

    def __init__(self, v: Simd, start: Value, largest: int) -> None:
        self.v, self.b, self.sum, self.largest = v, v.b, start, largest
        self.pairs: Value = None
        self.held = 0

    def add(self, weights: Value, x: Value) -> None:
        pairs = self.multiply(weights, x)
        self.pairs = self.plus(self.pairs, pairs) if self.held else pairs
        self.held += 1
        if (self.held + 1) * 2 * 127 * self.largest >= 1 << 15:
            self.total()

    def total(self) -> Value:
        if self.held:
            self.sum, self.held = self.plus(self.sum, self.widen(self.pairs)), 0
        return self.sum

    def multiply(self, weights: Value, x: Value) -> Value:
        shorts = vector(I16, 2 * self.v.lanes)
        left, right = (self.halves(self.b.bitcast(word, shorts)) for word in (weights, x))
        return self.b.add(*map(self.b.mul, left, right))

    def widen(self, pairs: Value) -> Value:
        return self.b.add(*self.halves(self.b.bitcast(pairs, self.v.ints)))

    def plus(self, a: Value, b: Value) -> Value:
        return self.b.add(a, b)

    def halves(self, lanes: Value) -> tuple[Value, Value]:
        """The low and the high half of each lane, with their signs."""
        half = lanes.type(lanes.type.element.width // 2)
        return self.b.ashr(self.b.shl(lanes, half), half), self.b.ashr(lanes, half)

    def instruction(self, name: str, lanes: int, weights: Value, x: Value) -> None:
        def piece(total: Value, *words: Value) -> Value:
            operands = (self.b.bitcast(word, vector(I8, 4 * lanes)) for word in words)
            return self.v.call(name, total.type, total, *operands)

        self.sum = self.v.in_pieces(lanes, piece, self.sum, weights, x)


class _Vnni512(Dot):
    def add(self, weights: Value, x: Value) -> None:
        self.instruction("llvm.x86.avx512.vpdpbusd.512", 16, weights, x)


class _Vnni256(Dot):
    def add(self, weights: Value, x: Value) -> None:
        self.instruction("llvm.x86.avx512.vpdpbusd.256", 8, weights, x)


class _Sdot(Dot):
    def add(self, weights: Value, x: Value) -> None:
        self.v.require(cpu_features())
        self.instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, weights, x)


class _Avx2(Dot):
    def multiply(self, weights: Value, x: Value) -> Value:
        v, octets = self.v, vector(I8, 32)

        def piece(weights: Value, x: Value) -> Value:
            weights, x = v.b.bitcast(weights, octets), v.b.bitcast(x, octets)
            if self.largest == 128:  # the instruction takes unsigned weights, so the sign moves
                x = v.call("llvm.x86.avx2.psign.b", octets, x, weights)
                weights = v.call("llvm.x86.avx2.psign.b", octets, weights, weights)
            return v.call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), weights, x)

        return v.in_pieces(8, piece, weights, x)

    def widen(self, pairs: Value) -> Value:
        def piece(pairs: Value) -> Value:
            return self.v.call("llvm.x86.avx2.pmadd.wd", vector(I32, 8), pairs, pairs.type(1))

        return self.v.in_pieces(16, piece, pairs)

    def plus(self, a: Value, b: Value) -> Value:
        return self.v.in_pieces(256 // a.type.element.width, self.v.settled, self.b.add(a, b))


def _shuffle(name: str, lanes: int, v: Simd, table: Sequence[int], words: Value) -> Value:
    octets = vector(I8, 4 * lanes)

    def piece(word: Value) -> Value:
        entries = octets(list(table) * (lanes // 4))
        return v.b.bitcast(v.call(name, octets, entries, v.b.bitcast(word, octets)), word.type)

    return v.in_pieces(lanes, piece, words)


def _one_by_one(v: Simd, table: Sequence[int], words: Value) -> Value:
    entries, octets = v.stack(16), v.stack(4 * v.lanes)
    v.store(vector(I8, 16)(list(table)), entries)
    v.store(words, octets)
    with v.loop(4 * v.lanes, rolled=True) as index:
        value = v.b.zext(v.load(v.at(octets, index), I8), I64)
        v.store(v.load(v.at(entries, value), I8), v.at(octets, index))
    return v.load(octets, v.ints)


@dataclass(frozen=True)
class Isa:
    name: str
    needs: set[str]
    dot: type[Dot]
    look_up: Callable[[Simd, Sequence[int], Value], Value]  # each byte, in a table of 16
    unsigned: bool = False  # whether `dot` takes weights up to 255
    wide: bool = False  # 32 registers of 16 lanes


_shuffle_512 = partial(_shuffle, "llvm.x86.avx512.pshuf.b.512", 16)
_shuffle_256 = partial(_shuffle, "llvm.x86.avx2.pshuf.b", 8)
_shuffle_neon = partial(_shuffle, "llvm.aarch64.neon.tbl1.v16i8", 4)

ISAS = (
    Isa("AVX-512 VNNI", {"avx512vnni", "avx512bw"}, _Vnni512, _shuffle_512, True, wide=True),
    Isa("AVX-VNNI", {"avxvnni"}, _Vnni256, _shuffle_256, True),
    Isa("AVX2", {"avx2"}, _Avx2, _shuffle_256),
    Isa("Arm dot product", {"dotprod"}, _Sdot, _shuffle_neon),
    Isa("portable", set(), Dot, _one_by_one),
)


@cache
def best_isa() -> Isa:
    return next(isa for isa in ISAS if isa.needs <= cpu_features())
