"""Vector operations on an LLVM builder. Addresses are 64-bit integers.

A vector may be wider than the CPU's registers: LLVM splits it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from cake.kernels.cpu.jit import cpu_features

Value = Any

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
vector = ir.VectorType

_HALVES = {"f16c", "neon"}  # features that convert half-precision numbers


class Simd:
    def __init__(self, builder: Any, lanes: int) -> None:
        self.b, self.lanes = builder, lanes
        self.ints, self.floats = vector(I32, lanes), vector(F32, lanes)
        self.shorts = vector(I16, lanes)

    def call(self, name: str, result: Any, *args: Value) -> Value:
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), args)

    @contextmanager
    def loop(self, count: Value | int, rolled: bool = False) -> Iterator[Value]:
        """A `rolled` loop hides its count from LLVM, which then does not copy its body."""
        count = _long(count)
        if rolled:
            count = self.b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [count], False)
        with cgutils.for_range(self.b, count) as loop:
            yield loop.index

    def settled(self, register: Value) -> Value:
        """An x86 vector, computed by now. Left to reorder, LLVM runs out of 16 registers."""
        kind = ir.FunctionType(register.type, [register.type])
        return self.b.asm(kind, "", "=x,0", [register], True)

    def require(self, features: Iterable[str]) -> None:
        """Compile this function with `features`, even those that LLVM did not find by itself."""
        listed = ",".join(f"+{name}" for name in sorted(features))
        set.add(self.b.function.attributes, f'"target-features"="{listed}"')

    def variable(self, initial: Value) -> Value:
        slot = cgutils.alloca_once(self.b, initial.type)
        self.b.store(initial, slot)
        return slot

    def stack(self, size: int) -> Value:
        slot = cgutils.alloca_once(self.b, ir.ArrayType(I8, size))
        slot.align = 64
        return self.b.ptrtoint(slot, I64)

    def at(self, address: Value, offset: Value | int, times: Value | int = 1) -> Value:
        return self.b.add(address, self.b.mul(_long(offset), _long(times)))

    def load(self, address: Value, kind: Any) -> Value:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=1)

    def store(self, value: Value, address: Value) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def splat(self, scalar: Value) -> Value:
        empty = vector(scalar.type, self.lanes)(ir.Undefined)
        first = self.b.insert_element(empty, scalar, I32(0))
        return self.b.shuffle_vector(first, empty, self.ints(None))

    def broadcast(self, address: Value, element: Any) -> Value:
        return self.splat(self.load(address, element))

    def prefetch(self, address: Value) -> None:
        target = self.b.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(3), I32(1))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{self.lanes}f32", self.floats, a, b, c)

    def reduce(self, operation: str, words: Value) -> Value:
        return self.call(f"llvm.vector.reduce.{operation}.v{self.lanes}i32", I32, words)

    def bits(self, words: Value, shift: int, mask: int) -> Value:
        """`words` shifted right, or left if `shift` is negative, and masked."""
        move = self.b.lshr if shift >= 0 else self.b.shl
        return self.b.and_(move(words, self.ints(abs(shift))), self.ints(mask))

    def byte(self, words: Value, index: int, zero: int) -> Value:
        """One byte of each word, less `zero`, as a float."""
        value = self.b.sub(self.bits(words, 8 * index, 0xFF), self.ints(zero))
        return self.b.sitofp(value, self.floats)

    def fp8(self, words: Value, index: int) -> Value:
        """One byte of each word, a float8_e4m3fn, times 2 ** -120."""
        moved = self.b.ashr(self.b.shl(words, self.ints(24 - 8 * index)), self.ints(4))
        return self.b.bitcast(self.b.and_(moved, self.ints(-0x78100000)), self.floats)

    def in_pieces(self, lanes: int, operation: Callable[..., Value], *args: Value) -> Value:
        """Apply an instruction that exists only for `lanes` lanes."""
        pieces = [
            operation(*(self._select(arg, arg, range(first, first + lanes)) for arg in args))
            for first in range(0, args[0].type.count, lanes)
        ]
        while len(pieces) > 1:
            both = range(2 * pieces[0].type.count)
            pieces = [
                self._select(a, b, both) for a, b in zip(pieces[::2], pieces[1::2], strict=True)
            ]
        return pieces[0]

    def _select(self, a: Value, b: Value, lanes: range) -> Value:
        return self.b.shuffle_vector(a, b, vector(I32, len(lanes))(list(lanes)))

    def from_half(self, shorts: Value) -> Value:
        b = self.b
        if _HALVES & cpu_features():
            return b.fpext(b.bitcast(shorts, vector(ir.HalfType(), self.lanes)), self.floats)
        # LLVM would call a runtime library that numba does not link.
        words = b.zext(shorts, self.ints)
        moved = self.bits(words, -13, 0x0FFFE000)
        size = b.bitcast(b.fmul(b.bitcast(moved, self.floats), self.floats(2.0**112)), self.ints)
        finite = b.icmp_unsigned("<", moved, self.ints(0x0F800000))
        size = b.select(finite, size, b.or_(moved, self.ints(0x7F800000)))
        return b.bitcast(b.or_(size, self.bits(words, -16, -0x80000000)), self.floats)

    def to_half(self, values: Value) -> Value:
        b = self.b
        if _HALVES & cpu_features():
            return b.bitcast(b.fptrunc(values, vector(ir.HalfType(), self.lanes)), self.shorts)
        moved = b.bitcast(b.fmul(values, self.floats(2.0**-112)), self.ints)
        size = self.bits(b.add(moved, self.ints(0x1000)), 13, 0x3FFFF)
        size = self.call(f"llvm.umin.v{self.lanes}i32", self.ints, size, self.ints(0x7C00))
        return b.trunc(b.or_(size, self.bits(moved, 16, 0x8000)), self.shorts)

    def to_bfloat(self, values: Value) -> Value:
        """Round to the nearest, ties to even."""
        words = self.b.bitcast(values, self.ints)
        rounded = self.b.add(self.b.add(words, self.ints(0x7FFF)), self.bits(words, 16, 1))
        return self.b.trunc(self.b.lshr(rounded, self.ints(16)), self.shorts)


def _long(value: Value | int) -> Value:
    return I64(value) if isinstance(value, int) else value
