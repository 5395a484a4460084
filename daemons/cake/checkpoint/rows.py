"""Reads any stored matrix, a few rows at a time, as blocks of the kind that a back end holds."""

import os
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cake.checkpoint.compressed import RARE_KINDS, block_of
from cake.checkpoint.spec import Tensor

Array = NDArray[Any]

_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)
_AWQ_SHIFTS = _SHIFTS[[0, 4, 1, 5, 2, 6, 3, 7]]


def reader(
    tensor: Tensor, scales: Tensor | None = None, zeros: Tensor | None = None
) -> Callable[[int, int], Array]:
    """Maps (first, end) to those rows as uint8 [row, byte]. Rows run over all leading axes."""
    packed, _, how = tensor.kind.partition("/")
    if scales is None:
        assert not how
        if tensor.kind in RARE_KINDS:
            return partial(_decoded, tensor)
        return partial(_columns if tensor.transposed else _stored, tensor)
    if packed.startswith("INT4"):
        return partial(_int4, tensor, scales, zeros)
    return partial(_mxfp4 if packed == "MXFP4" else _fp8, tensor, scales)


def _stored(tensor: Tensor, first: int, end: int) -> Array:
    # Not a lasting mapping, whose pages would count as resident beside their repacked copy.
    row = tensor.size // prod(tensor.shape[:-1])
    with Path(tensor.path).open("rb") as file:
        data = os.pread(file.fileno(), (end - first) * row, tensor.offset + first * row)
    return np.frombuffer(data, np.uint8).reshape(end - first, row)


def _mapped(tensor: Tensor, element: str, *shape: int) -> Array:
    """For reading across the stored order. The pages are let go with the array."""
    data = np.memmap(tensor.path, np.uint8, "r", tensor.offset, tensor.size)
    return np.asarray(data).view(element).reshape(shape)


def _decoded(tensor: Tensor, first: int, end: int) -> Array:
    import gguf

    values = gguf.dequantize(_stored(tensor, first, end), gguf.GGMLQuantizationType[tensor.kind])
    return values.astype(np.float32, copy=False).view(np.uint8)


def _columns(tensor: Tensor, first: int, end: int) -> Array:
    outputs, inputs = tensor.shape[-2:]
    stored = _mapped(tensor, f"V{tensor.size // prod(tensor.shape)}", -1, inputs, outputs)
    parts = [
        stored[matrix, :, max(first - matrix * outputs, 0) : end - matrix * outputs].T
        for matrix in range(first // outputs, -(-end // outputs))
    ]
    return np.ascontiguousarray(np.concatenate(parts)).view(np.uint8)


def _scales(tensor: Tensor, index: Any, *shape: int) -> Array:
    stored: Array = _mapped(tensor, "<f4" if tensor.kind == "F32" else "<f2", *shape)[index]
    if tensor.kind == "BF16":
        return (stored.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return stored


def _blocks(scales: Array, values: Array) -> Array:
    """Put each block's scales before its values. Both are [row, block, ...]."""
    parts = [np.ascontiguousarray(scales).view(np.uint8), values.reshape(*scales.shape[:2], -1)]
    return np.concatenate(parts, axis=2).reshape(len(values), -1)


def _paired(values: Array) -> Array:
    """4-bit values in GGUF's order: in each 32, the first half is low and the second high."""
    halves = values.reshape(len(values), -1, 2, 16)
    paired: Array = halves[:, :, 0] | halves[:, :, 1] << 4
    return paired


def _nibbles(octets: Array) -> Array:
    return np.stack([octets & 0xF, octets >> 4], axis=-1).reshape(len(octets), -1)


def _across(words: Array, shifts: Array, first: int, end: int) -> Array:
    """The values [output, n] in words [n, output / 8]."""
    turned = np.ascontiguousarray(words[:, first // 8 : -(-end // 8)].T)
    values: Array = (turned[:, None] >> shifts[:, None]).astype(np.uint8) & 0xF
    return values.reshape(-1, len(words))[first % 8 :][: end - first]


def _int4(tensor: Tensor, scales: Tensor, zeros: Tensor | None, first: int, end: int) -> Array:
    (outputs, inputs), (packed, how) = tensor.shape, tensor.kind.split("/")
    groups, rows = prod(scales.shape) // outputs, slice(first, end)
    shifts = _AWQ_SHIFTS if how == "gemm" else _SHIFTS
    if how == "rows":
        values = _nibbles(_stored(tensor, first, end))
        factors = _scales(scales, rows, outputs, groups)
    else:
        factors = _scales(scales, (slice(None), rows), groups, outputs).T
        if how == "gemm":
            values = _across(_mapped(tensor, "<u4", inputs, -1), shifts, first, end)
        else:
            words = _mapped(tensor, "<u4", -1, outputs)[:, rows]
            values = _nibbles(np.ascontiguousarray(words.T).view(np.uint8))
    points: Array = np.full(factors.shape, 8, np.uint8)
    if zeros is not None:
        words = _mapped(zeros, "<u4", *zeros.shape)
        points = _across(words.T if how == "rows" else words, shifts, first, end)
        points = (points + int(how == "gptq")) & 0xF  # GPTQ's first format stores one less
    pairs = np.stack([factors, points.astype(factors.dtype)], axis=2)
    return _blocks(pairs.repeat(inputs // groups // block_of(packed), axis=1), _paired(values))


def _mxfp4(tensor: Tensor, scales: Tensor, first: int, end: int) -> Array:
    values = _paired(_nibbles(_stored(tensor, first, end)))
    return _blocks(_stored(scales, first, end)[..., None], values)


def _fp8(tensor: Tensor, scales: Tensor, first: int, end: int) -> Array:
    (outputs, inputs), (packed, how) = tensor.shape[-2:], tensor.kind.split("/")
    height, width = map(int, how.split("x"))
    matrix, row = np.divmod(np.arange(first, end)[:, None], outputs)
    index = matrix, row // height, np.arange(0, inputs, block_of(packed)) // width
    factors = _scales(scales, index, -1, -(-outputs // height), -(-inputs // width))
    return _blocks(factors.astype(np.float32)[..., None], _stored(tensor, first, end))
