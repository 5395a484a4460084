"""The one packed form of quantised weights, and a decoder into it for each GGUF type.

Packing loses nothing. A weight is

    scale * sub_scale * (value - zero) - minimum * sub_minimum

with one half-precision scale per block and one integer sub-scale per group. A *word* is 32 bits,
and an unpacked word holds four consecutive values, a byte each. Arrays are [word, block], so
that every operation here runs over long contiguous rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DENSE_BITS = {"F32": 32, "F16": 16, "BF16": 16}


class Plane(NamedTuple):
    """`width` bits of every value, from bit `shift` up, stored from word `first` on."""

    width: int
    shift: int
    first: int

    @property
    def mask(self) -> int:
        return int(np.uint32(0x01010101 * ((1 << self.width) - 1)).view(np.int32))


def planes(bits: int, words: int) -> Iterator[Plane]:
    """Split `words` words of `bits`-bit values into planes whose widths divide a byte."""
    shift = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield Plane(width, shift, words * shift // 8)
            shift += width


class Blocks(NamedTuple):
    """Packed blocks, as numpy arrays or torch tensors."""

    words: Any  # int32 [value planes, then the planes of sub-scales and sub-minimums; block]
    halves: Any  # float16 [scale, then minimum; block]


@dataclass(frozen=True)
class Layout:
    fields: list[Any]  # the GGUF block, as a numpy record
    decode: Callable[[Array], tuple[Array, Array | None]]  # unpacked words: values, sub-scales
    bits: int
    zero: int = 0
    block: int = 32
    group: int = 32
    sub_bits: int = 0
    sub_zero: int = 0
    minimums: bool = False

    @property
    def groups(self) -> int:
        return self.block // self.group

    @property
    def halves(self) -> int:
        return 1 + self.minimums

    @property
    def value_words(self) -> int:
        return self.block * self.bits // 32

    @property
    def words(self) -> int:
        return self.value_words + self.groups * self.halves * self.sub_bits // 32

    def pack(self, data: Array) -> Blocks:
        """Repack whole GGUF blocks, given as bytes."""
        blocks = data.reshape(-1).view(np.dtype(self.fields))
        values, subs = self.decode(blocks)
        words = _squeeze(values, self.bits)
        if subs is not None:
            words += _squeeze(subs, self.sub_bits)
        return Blocks(np.concatenate(words), blocks["halves"].T)

    def unpack(self, xp: Any, blocks: Blocks) -> Any:
        """The exact weights as float32 [block, weight]. `xp` is numpy or torch."""
        values = _expand(xp, blocks.words[: self.value_words], self.bits) - self.zero
        halves = xp.asarray(blocks.halves, dtype=xp.float32)
        if not self.sub_bits:
            return (values * halves[0]).T
        subs = _expand(xp, blocks.words[self.value_words :], self.sub_bits) - self.sub_zero
        factors = subs.reshape(self.halves, self.groups, 1, -1) * halves[:, None, None]
        weights = values.reshape(self.groups, self.group, -1) * factors[0]
        return (weights - factors[1] if self.minimums else weights).reshape(self.block, -1).T


def _squeeze(words: Array, bits: int) -> list[Array]:
    squeezed = []
    for plane in planes(bits, len(words)):
        fields = ((words >> plane.shift) & plane.mask).reshape(-1, 8 // plane.width, words.shape[1])
        for index in range(1, 8 // plane.width):
            fields[:, 0] |= fields[:, index] << (index * plane.width)
        squeezed.append(fields[:, 0])
    return squeezed


def _fields(xp: Any, words: Any, width: int, count: int, mask: int) -> Any:
    """Each word's `count` fields, which lie `width` bits apart, in turn."""
    shifts = xp.arange(0, width * count, width, dtype=xp.int32, device=words.device)
    return ((words[:, None] >> shifts[:, None]) & mask).reshape(-1, words.shape[-1])


def _expand(xp: Any, squeezed: Any, bits: int) -> Any:
    count = len(squeezed) * 8 // bits
    words = 0
    for plane in planes(bits, count):
        stored = squeezed[plane.first : plane.first + count * plane.width // 8]
        words |= _fields(xp, stored, plane.width, 8 // plane.width, plane.mask) << plane.shift
    return xp.asarray(_fields(xp, words, 8, 4, 0xFF), dtype=xp.float32)


def _words(blocks: Array, field: str) -> Array:
    return np.ascontiguousarray(blocks[field].T)


def _split(blocks: Array, field: str, width: int, run: int) -> Array:
    """GGUF's order: the lowest `width` bits of each byte in `run` words, then the next bits."""
    runs = _words(blocks, field).reshape(-1, run * len(blocks))
    fields: Array = _fields(np, runs, width, 8 // width, Plane(width, 0, 0).mask)
    return fields.reshape(-1, len(blocks))


def _unsigned(blocks: Array, field: str) -> Array:
    """Signed bytes, plus 128."""
    return _words(blocks, field) ^ np.int32(-0x7F7F7F80)


def _q8_0(blocks: Array) -> tuple[Array, None]:
    return _unsigned(blocks, "low"), None


def _q4_0(blocks: Array) -> tuple[Array, None]:
    return _split(blocks, "low", 4, 4), None


def _q5_0(blocks: Array) -> tuple[Array, None]:
    nibbles = _fields(np, _words(blocks, "high"), 4, 8, 0xF)
    one_per_byte = (nibbles * 0x00204081) & 0x01010101
    return _split(blocks, "low", 4, 4) | one_per_byte << 4, None


def _q4_k(blocks: Array) -> tuple[Array, Array]:
    scales, minimums, rest = _words(blocks, "subs")
    subs = []
    for word, shift in ((scales, 0), (minimums, 4)):
        subs += [word & 0x3F3F3F3F, (rest >> shift) & 0x0F0F0F0F | (word >> 2) & 0x30303030]
    return _split(blocks, "low", 4, 8), np.stack(subs)


def _q6_k(blocks: Array) -> tuple[Array, Array]:
    values = _split(blocks, "low", 4, 16) | _split(blocks, "high", 2, 8) << 4
    return values, _unsigned(blocks, "subs")


def _record(**counts: int) -> list[Any]:
    return [(name, "<f2" if name == "halves" else "<i4", (n,)) for name, n in counts.items()]


LAYOUTS = {
    "Q8_0": Layout(_record(halves=1, low=8), _q8_0, bits=8, zero=128),
    "Q4_0": Layout(_record(halves=1, low=4), _q4_0, bits=4, zero=8),
    "Q5_0": Layout(_record(halves=1, high=1, low=4), _q5_0, bits=5, zero=16),
    "Q4_K": Layout(
        _record(halves=2, subs=3, low=32), _q4_k, bits=4, block=256, sub_bits=6, minimums=True
    ),
    "Q6_K": Layout(
        _record(low=32, high=16, subs=4, halves=1),
        _q6_k,
        bits=6,
        zero=32,
        block=256,
        group=16,
        sub_bits=8,
        sub_zero=128,
    ),
}


def dense_values(kind: str, data: Array) -> Array:
    """The bytes of F32, F16 or BF16 numbers as float32."""
    if kind == "BF16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view("<f4" if kind == "F32" else "<f2").astype(np.float32)
