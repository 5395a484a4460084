"""The operations that treat each row alone."""

import numpy as np
from numba import prange

from cake.kernels.cpu.jit import address_of, driver, exp, floats, inner, signed
from cake.kernels.cpu.linear import SERIAL_ROWS
from cake.kernels.formats import Array


@inner
def _norm_row(x: int, gain: int, epsilon: float, out: int, width: int, row: int) -> None:
    source, gains, target = floats(x + 4 * row * width), floats(gain), floats(out + 4 * row * width)
    squares = np.float32(0)
    for index in range(width):
        squares += source[index] * source[index]
    scale = np.float32(1 / np.sqrt(squares / width + epsilon))
    for index in range(width):
        target[index] = source[index] * scale * gains[index]


@driver
def norm(x: Array, gain: Array, epsilon: float, out: Array) -> None:
    rows, width = x.shape
    source, gains, target = address_of(x), address_of(gain), address_of(out)
    if rows < SERIAL_ROWS:
        for row in range(rows):
            _norm_row(source, gains, epsilon, target, width, row)
    else:
        for index in prange(rows):
            _norm_row(source, gains, epsilon, target, width, signed(index))


@inner
def _gate_row(x: int, out: int, width: int, row: int) -> None:
    source, target = floats(x + 8 * row * width), floats(out + 4 * row * width)
    for index in range(width):
        target[index] = (
            source[index] * source[width + index] / (np.float32(1) + exp(-source[index]))
        )


@driver
def gate(x: Array, out: Array) -> None:
    rows, width = out.shape
    source, target = address_of(x), address_of(out)
    if rows < SERIAL_ROWS:
        for row in range(rows):
            _gate_row(source, target, width, row)
    else:
        for index in prange(rows):
            _gate_row(source, target, width, signed(index))
