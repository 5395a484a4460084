"""Compiling with numba, and the raw-memory primitives that the drivers share.

Drivers pass addresses and not arrays: a slice of an array costs an atomic reference count that
all threads would contend for. `Cpu` checks shapes before any address is taken.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

Function = TypeVar("Function", bound=Callable[..., Any])
Pointer = Any

LINE = 64  # bytes in a cache line

_OPTIONS = {"fastmath": True, "error_model": "numpy"}
_I64 = ir.IntType(64)


def _target() -> tuple[str, str, str]:
    return cast(tuple[str, str, str], cpu_target.target_context.codegen().magic_tuple())


@cache
def cpu_features() -> frozenset[str]:
    """What numba compiles for, which NUMBA_CPU_FEATURES can narrow."""
    found = {name[1:] for name in _target()[2].split(",") if name.startswith("+")}
    if numba.config.CPU_FEATURES is None and __cpu_features__.get("ASIMDDP"):
        found.add("dotprod")  # which LLVM does not look for
    return frozenset(found)


@cache
def fingerprint() -> str:
    """Names this CPU and this source. numba's own cache key sees only a function's own file."""
    here = Path(__file__).parent
    sources = [
        path.read_bytes() for path in [*sorted(here.glob("*.py")), here.parent / "formats.py"]
    ]
    return hashlib.sha256(repr((_target(), sorted(cpu_features()), sources)).encode()).hexdigest()[
        :12
    ]


def inner(function: Function) -> Function:
    """A function that only compiled code calls."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def driver(function: Function) -> Function:
    """An entry point whose `prange` loops use every thread. Its code is cached on disk."""
    function.__qualname__ += f"_{fingerprint()}"
    compiled = numba.njit(cache=True, nogil=True, parallel=True, **_OPTIONS)(function)
    return cast(Function, compiled)


def routine(function: Callable[..., None], variant: str) -> Any:
    """Compile a function of integers, for `invoke` to call by its `address`."""
    function.__qualname__ = f"{function.__name__}_{variant}_{fingerprint()}"
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, cache=True, **_OPTIONS)(function)


def generated(typer: Callable[..., Any]) -> Callable[..., Any]:
    """A numba intrinsic: `typer` returns a signature and a function that emits its LLVM code."""
    return cast(Callable[..., Any], intrinsic(prefer_literal=True)(typer))


@generated
def invoke(typing: Any, address: Any, arguments: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        values = [
            context.cast(b, b.extract_value(args[1], index), kind, numba.int64)
            for index, kind in enumerate(arguments)
        ]
        kind = ir.FunctionType(ir.VoidType(), [_I64] * len(values))
        b.call(b.inttoptr(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return numba.void(numba.int64, arguments), emit


@generated
def pointer(typing: Any, address: Any, element: Any) -> Any:
    result = numba.types.CPointer(element.instance_type)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.inttoptr(args[0], context.get_value_type(result))

    return result(numba.int64, element), emit


@generated
def address_of(typing: Any, array: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.ptrtoint(context.make_array(array)(context, b, args[0]).data, _I64)

    return numba.int64(array), emit


@generated
def take(typing: Any, counter: Any) -> Any:
    """Atomically count one up at an address, and return what was there."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.atomic_rmw("add", b.inttoptr(args[0], _I64.as_pointer()), _I64(1), "monotonic")

    return numba.int64(numba.int64), emit


@inner
def signed(index: int) -> Any:
    """A `prange` index is unsigned, and numba makes a float of that plus a signed integer."""
    return np.int64(index)


@inner
def floats(address: int) -> Pointer:
    return pointer(address, np.float32)


@inner
def integers(address: int) -> Pointer:
    return pointer(address, np.int64)


@inner
def fill(out: Pointer, first: int, end: int, value: float) -> None:
    for index in range(first, end):
        out[index] = value


@inner
def ordered(bits: Any) -> Any:
    """Turns a float's bits into an integer that sorts as it does, and back."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inner
def exp(x: Any) -> Any:
    """e**x to float32's precision for x in [-44, 87], clamped outside. Loops over it vectorise."""
    power = min(max(x * np.float32(1.4426950408889634), np.float32(-64)), np.float32(126))
    whole = np.rint(power)
    rest = (power - whole) * np.float32(0.6931471805599453)
    series = np.float32(1 / 120) + rest * np.float32(1 / 720)
    series = np.float32(1 / 6) + rest * (np.float32(1 / 24) + rest * series)
    series = np.float32(1) + rest * (np.float32(1) + rest * (np.float32(0.5) + rest * series))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
