"""The one packed form of quantised weights, and a decoder into it for each stored kind.

Packing loses nothing. A weight is

    scale * sub_scale * (number - zero) - minimum * sub_minimum

with one scale and minimum per block, and integer sub-scales and sub-minimums per group. The
number is the stored value, or what that value stands for. A *word* is 32 bits, and an unpacked
word holds four consecutive values, a byte each. Arrays are [word, block], so that every operation
here runs over long contiguous rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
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
    scales: Any  # the layout's `scale_type` [scale, then minimum; block]


@dataclass(frozen=True)
class Layout:
    fields: list[Any]  # the stored block, as a numpy record
    decode: Callable[[Array], tuple[Array, Array | None]]  # unpacked words: values, sub-scales
    bits: int
    zero: int = 0
    block: int = 32
    group: int = 32
    sub_bits: int = 0  # with none, every sub-scale and sub-minimum is one
    sub_zero: int = 0
    table: tuple[int, ...] = ()  # the unsigned byte that each 4-bit value stands for
    fp8: bool = False  # a value stands for a float8_e4m3fn
    relative: bool = False  # the minimum is counted in scales: it is a zero point
    added: bool = False  # the stored block has the minimum's negative; `pack` turns it

    @property
    def groups(self) -> int:
        return self.block // self.group

    @cached_property
    def record(self) -> np.dtype[Any]:
        return np.dtype(self.fields)

    @property
    def scale_type(self) -> str:
        """float16, float32, or uint8, where e stands for 2 ** (e - 128)."""
        return str(self.record["scales"].base.name)

    @property
    def scale_bytes(self) -> int:
        return int(self.record["scales"].base.itemsize)

    @property
    def scales(self) -> int:
        return int(self.record["scales"].shape[0])

    @property
    def minimums(self) -> bool:
        return self.scales == 2

    @property
    def value_words(self) -> int:
        return self.block * self.bits // 32

    @property
    def words(self) -> int:
        return self.value_words + self.groups * self.scales * self.sub_bits // 32

    @property
    def packed_bytes(self) -> int:
        return 4 * self.words + self.scales * self.scale_bytes

    def pack(self, data: Array) -> Blocks:
        """Repack whole stored blocks, given as bytes."""
        blocks = data.reshape(-1).view(self.record)
        values, subs = self.decode(blocks)
        words = _squeeze(values, self.bits)
        if subs is not None:
            words += _squeeze(subs, self.sub_bits)
        scales = blocks["scales"].T
        if self.added:
            scales = np.stack([scales[0], -scales[1]])
        return Blocks(np.concatenate(words), scales)

    def unpack(self, xp: Any, blocks: Blocks) -> Any:
        """The exact weights as float32 [block, weight]. `xp` is numpy or torch."""
        values = expand(xp, blocks.words[: self.value_words], self.bits)
        numbers = _floats(xp, values, _e4m3() if self.fp8 else self.table) - self.zero
        factors = _floats(xp, blocks.scales, _powers() if self.scale_type == "uint8" else ())
        factors = factors[:, None, None]  # [scale or minimum, group, weight, block]
        if self.sub_bits:
            subs = _floats(xp, expand(xp, blocks.words[self.value_words :], self.sub_bits))
            factors = (subs - self.sub_zero).reshape(self.scales, self.groups, 1, -1) * factors
        numbers = numbers.reshape(self.groups, self.group, -1)
        weights = (numbers - factors[1] if self.relative else numbers) * factors[0]
        if self.minimums and not self.relative:
            weights -= factors[1]
        return weights.reshape(self.block, -1).T


def _floats(xp: Any, values: Any, meanings: Sequence[float] = ()) -> Any:
    if not meanings:
        return xp.asarray(values, dtype=xp.float32)
    table = xp.asarray(meanings, dtype=xp.float32, device=values.device)
    return table[xp.asarray(values, dtype=xp.int32)]


@cache
def _powers() -> list[float]:
    return [2.0 ** (exponent - 128) for exponent in range(256)]


@cache
def _e4m3() -> list[float]:
    sizes = [(8 * (code > 7) + code % 8) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
    return [sign * size for sign in (1, -1) for size in (*sizes, np.nan)]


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


def expand(xp: Any, squeezed: Any, bits: int) -> Any:
    count = len(squeezed) * 8 // bits
    words = 0
    for plane in planes(bits, count):
        stored = squeezed[plane.first : plane.first + count * plane.width // 8]
        words |= _fields(xp, stored, plane.width, 8 // plane.width, plane.mask) << plane.shift
    return _fields(xp, words, 8, 4, 0xFF)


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


def _q4(blocks: Array) -> tuple[Array, None]:
    return _split(blocks, "low", 4, 4), None


def _q5(blocks: Array) -> tuple[Array, None]:
    nibbles = _fields(np, _words(blocks, "high"), 4, 8, 0xF)
    one_per_byte = (nibbles * 0x00204081) & 0x01010101
    return _split(blocks, "low", 4, 4) | one_per_byte << 4, None


def _q2_k(blocks: Array) -> tuple[Array, Array]:
    return _split(blocks, "low", 2, 8), _split(blocks, "subs", 4, 4)


def _q3_k(blocks: Array) -> tuple[Array, Array]:
    values = _split(blocks, "low", 2, 8) | _split(blocks, "high", 1, 8) << 2
    return values, _split(blocks, "subs", 4, 2) | _split(blocks, "high_subs", 2, 1) << 4


def _q4_k(blocks: Array) -> tuple[Array, Array]:
    scales, minimums, rest = _words(blocks, "subs")
    subs = []
    for word, shift in ((scales, 0), (minimums, 4)):
        subs += [word & 0x3F3F3F3F, (rest >> shift) & 0x0F0F0F0F | (word >> 2) & 0x30303030]
    return _split(blocks, "low", 4, 8), np.stack(subs)


def _q5_k(blocks: Array) -> tuple[Array, Array]:
    values, subs = _q4_k(blocks)
    return values | _split(blocks, "high", 1, 8) << 4, subs


def _q6_k(blocks: Array) -> tuple[Array, Array]:
    values = _split(blocks, "low", 4, 16) | _split(blocks, "high", 2, 8) << 4
    return values, _unsigned(blocks, "subs")


def _iq4_xs(blocks: Array) -> tuple[Array, Array]:
    high = _fields(np, _words(blocks, "high_subs").astype(np.int32), 2, 8, 3)
    subs = _fields(np, _words(blocks, "subs"), 4, 8, 0xF) | high << 4
    words = sum(subs[byte::4] << 8 * byte for byte in range(4))
    return _split(blocks, "low", 4, 4), np.asarray(words)


def _fp8(blocks: Array) -> tuple[Array, None]:
    return _words(blocks, "low"), None


def _record(**types: str) -> list[Any]:
    """Each type is a count and a numpy code, such as "4i4"."""
    return [(name, f"<{code[-2:]}", (int(code[:-2]),)) for name, code in types.items()]


_IQ4 = (1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241)
_E2M1 = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
_k = partial(Layout, block=256)

LAYOUTS = {
    "Q8_0": Layout(_record(scales="1f2", low="8i4"), _q8_0, 8, zero=128),
    "Q4_0": Layout(_record(scales="1f2", low="4i4"), _q4, 4, zero=8),
    "Q4_1": Layout(_record(scales="2f2", low="4i4"), _q4, 4, added=True),
    "Q5_0": Layout(_record(scales="1f2", high="1i4", low="4i4"), _q5, 5, zero=16),
    "Q5_1": Layout(_record(scales="2f2", high="1i4", low="4i4"), _q5, 5, added=True),
    "Q2_K": _k(_record(subs="4i4", low="16i4", scales="2f2"), _q2_k, 2, group=16, sub_bits=4),
    "Q3_K": _k(
        _record(high="8i4", low="16i4", subs="2i4", high_subs="1i4", scales="1f2"),
        _q3_k, 3, zero=4, group=16, sub_bits=6, sub_zero=32,
    ),
    "Q4_K": _k(_record(scales="2f2", subs="3i4", low="32i4"), _q4_k, 4, sub_bits=6),
    "Q5_K": _k(_record(scales="2f2", subs="3i4", high="8i4", low="32i4"), _q5_k, 5, sub_bits=6),
    "Q6_K": _k(
        _record(low="32i4", high="16i4", subs="4i4", scales="1f2"),
        _q6_k, 6, zero=32, group=16, sub_bits=8, sub_zero=128,
    ),
    "IQ4_NL": Layout(_record(scales="1f2", low="4i4"), _q4, 4, zero=128, table=_IQ4),
    "IQ4_XS": _k(
        _record(scales="1f2", high_subs="1u2", subs="1i4", low="32i4"),
        _iq4_xs, 4, zero=128, table=_IQ4, sub_bits=8, sub_zero=32,
    ),
    "MXFP4": Layout(_record(scales="1u1", low="4i4"), _q4, 4, zero=12, table=_E2M1),
    # The rest are not GGUF's. Compressed safetensors are read as these blocks.
    **{
        f"FP8_{n}": Layout(_record(scales="1f4", low=f"{n // 4}i4"), _fp8, 8, block=n, fp8=True)
        for n in (32, 128)
    },
    **{
        f"INT4_{n}{name}": Layout(
            _record(scales=scales, low=f"{n // 8}i4"), _q4, 4, block=n, relative=True
        )
        for n in (32, 64, 128)
        for name, scales in (("", "2f2"), ("_F32", "2f4"))
    },
}  # fmt: skip


def dense_values(kind: str, data: Array) -> Array:
    """The bytes of F32, F16 or BF16 numbers as float32."""
    if kind == "BF16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view("<f4" if kind == "F32" else "<f2").astype(np.float32)
