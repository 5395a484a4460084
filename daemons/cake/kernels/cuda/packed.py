"""How quantised weights lie on a card, and the kernel functions that decode them.

The numbers are those of `formats`, in the same number of bits. A *panel* is PANEL outputs, and
each of its rows holds one 32-bit word for each of them, so neighbouring threads read neighbouring
words. Down a panel run the *planes*, each a bit field of every number in the order of the inputs:

    low bits of the values, their high bits, the same two for the sub-scales, then the scales

A minimum follows its scale, and a sub-minimum its sub-scale.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from cake.kernels.formats import Array, Layout, expand

PANEL = tl.constexpr(16)


@dataclass(frozen=True)
class Form:
    """A layout as a kernel sees it, which is compiled once for each."""

    low: int  # bits of a value in its first plane
    high: int
    zero: int
    block: int
    group: int
    sub_low: int
    sub_high: int
    sub_zero: int
    scales: int
    scale_bits: int
    relative: bool
    fp8: bool
    table: bool
    first_eight: int  # of the table's bytes
    last_eight: int

    @classmethod
    def of(cls, layout: Layout) -> "Form":
        low = 4 if layout.bits >= 4 else 2  # so that eight values' fields fit one word
        sub_low = 4 if layout.sub_bits == 6 else layout.sub_bits
        table = bytes(layout.table)
        return cls(
            low=low,
            high=layout.bits - low,
            zero=layout.zero,
            block=layout.block,
            group=layout.group,
            sub_low=sub_low,
            sub_high=layout.sub_bits - sub_low,
            sub_zero=layout.sub_zero,
            scales=layout.scales,
            scale_bits=8 * layout.scale_bytes,
            relative=layout.relative,
            fp8=layout.fp8,
            table=bool(table),
            first_eight=int.from_bytes(table[:8], "little", signed=True),
            last_eight=int.from_bytes(table[8:], "little", signed=True),
        )

    def height(self, inputs: int) -> int:
        """The rows of a panel."""
        bits = inputs * (self.low + self.high)
        bits += inputs // self.group * self.scales * (self.sub_low + self.sub_high)
        return -(-(bits + inputs // self.block * self.scales * self.scale_bits) // 32)


def repack(layout: Layout, data: Array, device: torch.device) -> Tensor:
    """Stored rows as int32 [output, row of its panel]."""
    form, outputs, blocks = Form.of(layout), len(data), layout.pack(data)
    words = torch.tensor(blocks.words, device=device)
    values = expand(torch, words[: layout.value_words], layout.bits).int().T.reshape(outputs, -1)
    planes = [_plane(values, form.low), _plane(values >> form.low, form.high)]
    if layout.sub_bits:
        subs = expand(torch, words[layout.value_words :], layout.sub_bits).int()
        subs = subs.reshape(layout.scales, layout.groups, -1).permute(2, 1, 0).reshape(outputs, -1)
        planes += [_plane(subs, form.sub_low), _plane(subs >> form.sub_low, form.sub_high)]
    scales = torch.tensor(blocks.scales.T.copy().reshape(outputs, -1).view("u1"), device=device)
    planes.append(functional.pad(scales, (0, -scales.shape[1] % 4)))
    return torch.cat(planes, dim=1).view(torch.int32)


def _plane(numbers: Tensor, width: int) -> Tensor:
    """The low `width` bits of each number, as bytes."""
    if not width:
        return numbers[:, :0].to(torch.uint8)
    shifts = torch.arange(0, 8, width, dtype=torch.int32, device=numbers.device)
    fields = (numbers & (2**width - 1)).reshape(len(numbers), -1, len(shifts))
    return torch.sum(fields << shifts, dim=2, dtype=torch.uint8)


@triton.jit
def _from(plane: tl.tensor, index: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A plane's word, shifted so that the field `index` is lowest."""
    word = tl.load(plane + (index * WIDTH >> 5) * PANEL, valid, 0)
    return word >> (index * WIDTH & 31)


@triton.jit
def octets(
    panel: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    valid: tl.tensor,
    place: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """The eight numbers from each input `first` on, along axis 1, shifted left by `place`.

    FP8 stays a byte. `place` is zero where there is a table.
    """
    field = tl.arange(0, 8)[None, :, None]
    low = _from(panel, first, valid, FORM.low)
    number = (low >> (field * FORM.low - place)) & ((2**FORM.low - 1) << place)
    if FORM.high > 0:
        high = _from(panel + inputs // 32 * (FORM.low * PANEL), first, valid, FORM.high)
        number |= ((high >> (field * FORM.high)) & (2**FORM.high - 1)) << (place + FORM.low)
    if FORM.table:
        lower = tl.full((), FORM.first_eight, tl.int64)
        upper = tl.full((), FORM.last_eight, tl.int64)
        number = (tl.where(number < 8, lower, upper) >> ((number & 7) * 8)).to(tl.int32) & 255
    return number


@triton.jit
def whole(number: tl.tensor, ZERO: tl.constexpr) -> tl.tensor:
    """float(number - ZERO), without the conversion unit, which is a quarter as fast or less."""
    return (number | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + ZERO)


@triton.jit
def small_fp8(byte: tl.tensor) -> tl.tensor:
    """What a float8_e4m3fn stands for, times 2 ** -120. Older cards have no such type."""
    return ((byte >> 7 << 31) | ((byte & 127) << 20)).to(tl.float32, bitcast=True)


@triton.jit
def _scale(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    if BITS == 32:
        return word.to(tl.float32, bitcast=True)
    if BITS == 16:
        return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    exponent = word & 255  # of 2 ** (exponent - 128), whose two lowest are subnormal
    bits = tl.where(exponent < 2, 0x200000 << (exponent & 1), (exponent - 1) << 23)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def factors(
    panel: tl.tensor, inputs: tl.tensor, group: tl.tensor, valid: tl.tensor, FORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each group's weights are scale * (number - zero) - minimum."""
    subs = panel + inputs // 32 * ((FORM.low + FORM.high) * PANEL)
    count = inputs // FORM.group * FORM.scales
    scales = subs + count * (FORM.sub_low + FORM.sub_high) // 32 * PANEL
    index = group // (FORM.block // FORM.group) * FORM.scales
    word = _from(scales, index, valid, FORM.scale_bits)
    scale = _scale(word, FORM.scale_bits)
    if FORM.scales == 1:
        minimum = tl.zeros_like(scale)
    elif FORM.scale_bits == 32:
        minimum = _scale(_from(scales, index + 1, valid, 32), 32)
    else:
        minimum = _scale(word >> FORM.scale_bits, FORM.scale_bits)
    if FORM.relative:
        minimum *= scale
    if FORM.sub_low > 0:
        low = _from(subs, group * FORM.scales, valid, FORM.sub_low)
        high = 0
        if FORM.sub_high > 0:
            rest = subs + count * FORM.sub_low // 32 * PANEL
            high = _from(rest, group * FORM.scales, valid, FORM.sub_high)
        scale *= _sub(low, high, FORM)
        if FORM.scales == 2:
            minimum *= _sub(low >> FORM.sub_low, high >> FORM.sub_high, FORM)
    return scale, minimum


@triton.jit
def _sub(low: tl.tensor, high: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    number = (low & (2**FORM.sub_low - 1)) | ((high & (2**FORM.sub_high - 1)) << FORM.sub_low)
    return whole(number, FORM.sub_zero)


@triton.jit
def tile(
    panel: tl.tensor,
    present: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """float32 [input, output] from input `first` on. `panel` points at each output's first word.

    Weights past the last input, or of outputs that are not `present`, are zero.
    """
    WIDTH: tl.constexpr = panel.shape[0]
    GROUPS: tl.constexpr = DEPTH // FORM.group
    panel, present = panel[None, None, :], present[None, None, :]
    octet = first + 8 * tl.arange(0, DEPTH // 8)[:, None, None]
    number = octets(panel, inputs, octet, present & (octet < inputs), 0, FORM)
    value = small_fp8(number) * 2.0**120 if FORM.fp8 else whole(number, FORM.zero)
    group = first // FORM.group + tl.arange(0, GROUPS)[:, None, None]
    scale, minimum = factors(panel, inputs, group, present & (group * FORM.group < inputs), FORM)
    weights = tl.reshape(value, (GROUPS, FORM.group, WIDTH)) * scale - minimum
    return tl.reshape(weights, (DEPTH, WIDTH))
