"""The operations that treat each row alone. One driver serves all, since drivers compile slowly."""

from typing import Any

import numpy as np
from numba import prange

from cake.kernels.cpu.jit import address_of, driver, exp, floats, inner, signed
from cake.kernels.formats import Array

SERIAL_ROWS = 8  # fewer rows than this are not worth waking the other threads for

SILU, GELU, CLAMPED, NORM, ADD_NORM, DAMP = range(6)
ACTIVATIONS = {"silu": SILU, "gelu": GELU, "clamped": CLAMPED}

_ONE = np.float32(1)
_GELU = np.float32(2 * np.sqrt(2 / np.pi)), np.float32(2 * np.sqrt(2 / np.pi) * 0.044715)


@inner
def norm_scale(x: Any, width: int, epsilon: float) -> Any:
    squares = np.float32(0)
    for index in range(width):
        squares += x[index] * x[index]
    return np.float32(1 / np.sqrt(squares / width + epsilon))


@inner
def activate(kind: int, alpha: Any, limit: Any, g: Any, u: Any, out: Any, width: int) -> None:
    if kind == SILU:
        for i in range(width):
            out[i] = g[i] * u[i] / (_ONE + exp(-g[i]))
    elif kind == GELU:
        for i in range(width):
            out[i] = g[i] * u[i] / (_ONE + exp(-g[i] * (_GELU[0] + _GELU[1] * g[i] * g[i])))
    else:
        for i in range(width):
            low, within = min(g[i], limit), min(max(u[i], -limit), limit)
            out[i] = low * (within + _ONE) / (_ONE + exp(-alpha * low))


@inner
def _row(kind: int, x: int, x_width: int, gain: int, a: Any, b: Any, y: int, width: int) -> None:
    source, gains, out = floats(x), floats(gain), floats(y)
    if kind == NORM:
        scale = norm_scale(source, width, a)
        for index in range(width):
            out[index] = source[index] * scale * gains[index]
    elif kind == ADD_NORM:
        scale = norm_scale(source, width, a)
        for index in range(width):
            out[index] += source[index] * scale * gains[index]
    elif kind == DAMP and x_width == 1:
        scale = _ONE / (_ONE + exp(-source[0]))
        for index in range(width):
            out[index] *= scale
    elif kind == DAMP:
        for index in range(width):
            out[index] /= _ONE + exp(-source[index])
    else:
        activate(kind, np.float32(a), np.float32(b), source, floats(x + 4 * width), out, width)


@driver
def apply(kind: int, x: Array, gain: Array, a: float, b: float, out: Array) -> None:
    """`a` is a norm's epsilon, or `a` and `b` are an activation's alpha and limit."""
    (rows, x_width), width = x.shape, out.shape[1]
    source, gains, target = address_of(x), address_of(gain), address_of(out)
    if rows < SERIAL_ROWS:
        for row in range(rows):
            _row(
                kind,
                source + 4 * row * x_width,
                x_width,
                gains,
                a,
                b,
                target + 4 * row * width,
                width,
            )
    else:
        for index in prange(rows):
            line = 4 * signed(index)
            _row(kind, source + line * x_width, x_width, gains, a, b, target + line * width, width)
