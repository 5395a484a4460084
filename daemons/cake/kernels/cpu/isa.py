"""The instruction sets that the generated code can use. Only `dot` differs between them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from cake.kernels.cpu.jit import cpu_features
from cake.kernels.cpu.simd import I8, I16, I32, Simd, Value, vector

# Adds to each lane of a total the dot product of four weight bytes and four signed activations.
Dot = Callable[[Simd, Value, Value, Value, bool], Value]


@dataclass(frozen=True)
class Isa:
    name: str
    needs: frozenset[str]
    dot: Dot
    # Whether `dot` takes all 256 unsigned weights. If not, 8-bit weights are given signed.
    unsigned: bool
    wide: bool  # 32 registers of 16 lanes


def _vnni(lanes: int) -> Dot:
    def dot(v: Simd, total: Value, weights: Value, x: Value, signed: bool) -> Value:
        def piece(total: Value, weights: Value, x: Value) -> Value:
            operands = (v.b.bitcast(word, vector(I8, 4 * lanes)) for word in (weights, x))
            return v.call(f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", total.type, total, *operands)

        return v.in_pieces(lanes, piece, total, weights, x)

    return dot


def _avx2(v: Simd, total: Value, weights: Value, x: Value, signed: bool) -> Value:
    def piece(weights: Value, x: Value) -> Value:
        octets, shorts = vector(I8, 32), vector(I16, 16)
        weights, x = v.b.bitcast(weights, octets), v.b.bitcast(x, octets)
        if signed:  # a pair of 8-bit products would saturate, so the sign moves to the activation
            x = v.call("llvm.x86.avx2.psign.b", octets, x, weights)
            weights = v.call("llvm.x86.avx2.psign.b", octets, weights, weights)
        pairs = v.call("llvm.x86.avx2.pmadd.ub.sw", shorts, weights, x)
        return v.call("llvm.x86.avx2.pmadd.wd", vector(I32, 8), pairs, shorts(1))

    return v.b.add(total, v.in_pieces(8, piece, weights, x))


def _portable(v: Simd, total: Value, weights: Value, x: Value, signed: bool) -> Value:
    for shift in (24, 16, 8, 0):
        a, b = (v.b.ashr(v.b.shl(word, v.ints(shift)), v.ints(24)) for word in (weights, x))
        total = v.b.add(total, v.b.mul(a, b))
    return total


ISAS = (
    Isa("AVX-512 VNNI", frozenset({"avx512vnni", "avx512bw"}), _vnni(16), unsigned=True, wide=True),
    Isa("AVX-VNNI", frozenset({"avxvnni"}), _vnni(8), unsigned=True, wide=False),
    Isa("AVX2", frozenset({"avx2"}), _avx2, unsigned=False, wide=False),
    Isa("portable", frozenset(), _portable, unsigned=False, wide=False),
)


@cache
def best_isa() -> Isa:
    return next(isa for isa in ISAS if isa.needs <= cpu_features())
