"""Kernels that multiply by a matrix, packed (FORM) or dense [output, input] (no FORM).

With a `chosen` or an `order`, the matrix is a stack of experts, and a row of the result belongs
to a *pair*: one of a token's active experts. No sum uses atomics, so results repeat exactly.
"""

import triton
import triton.language as tl

from cake.kernels.cuda.packed import PANEL, factors, octets, small_fp8, tile


@triton.jit
def _start(
    weights: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    height: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Where output `first` begins. `height` is a panel's rows, or a dense matrix's inputs."""
    padded = outputs if FORM is None else tl.cdiv(outputs, PANEL) * PANEL
    return weights + (expert * padded + first).to(tl.int64) * height


@triton.jit
def _eight(x: tl.tensor, first: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """x[first : first + 8] along axis 1. Loading it as whole words keeps it in one thread."""
    KIND: tl.constexpr = x.dtype.element_ty
    BITS: tl.constexpr = KIND.primitive_bitwidth
    words = x.to(tl.pointer_type(tl.int64)) + first // (64 // BITS)
    offset = tl.arange(0, 8)[None, :, None] * BITS
    word = tl.load(words, valid, 0)
    for index in tl.static_range(1, BITS // 8):
        word = tl.where(offset // 64 == index, tl.load(words + index, valid, 0), word)
    bits = (word >> (offset % 64)).to(tl.int16 if BITS == 16 else tl.int32)
    return bits.to(KIND, bitcast=True).to(tl.float32)


@triton.jit
def _packed_row(
    x: tl.tensor, panel: tl.tensor, inputs: tl.tensor, FORM: tl.constexpr, SLICES: tl.constexpr
) -> tl.tensor:
    """A panel times x, with the inputs split over SLICES threads in runs of 32.

    A value is masked where it lies, and read as the subnormal float value * 2 ** (place - 149).
    Scaling x by 2 ** (85 - place) then costs a weight one AND and one multiply-add, exactly.
    """
    panel += tl.arange(0, PANEL)[None, None, :]
    field = tl.arange(0, 8)[None, :, None]
    place = field * 0 if FORM.table or FORM.fp8 else field * FORM.low % 16
    lift = ((127 + (56 if FORM.fp8 else 85) - place) << 23).to(tl.float32, bitcast=True)
    total = tl.zeros((SLICES, 1, PANEL), tl.float32)
    for start in range(0, inputs // 32, SLICES):
        run = start + tl.arange(0, SLICES)[:, None, None]
        valid = run < inputs // 32
        for part in tl.static_range(32 // FORM.group):
            group = run * (32 // FORM.group) + part
            scale, minimum = factors(panel, inputs, group, valid, FORM)
            products = tl.zeros((SLICES, 8, PANEL), tl.float32)
            sums = tl.zeros((SLICES, 8, 1), tl.float32)
            for octet in tl.static_range(FORM.group // 8):
                first = group * FORM.group + octet * 8
                number = octets(panel, inputs, first, valid, place, FORM)
                small = small_fp8(number) if FORM.fp8 else number.to(tl.float32, bitcast=True)
                xs = _eight(x, first, valid)
                products += small * (xs * lift)
                sums += xs
            total += scale * (tl.sum(products, 1, keep_dims=True) * 2.0**64)
            total -= (scale * FORM.zero + minimum) * tl.sum(sums, 1, keep_dims=True)
    return tl.sum(tl.sum(total, 1), 0)


@triton.jit
def _dense_row(
    x: tl.tensor, weights: tl.tensor, present: tl.tensor, inputs: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    weights += tl.arange(0, PANEL)[:, None] * inputs
    total = tl.zeros((PANEL, DEPTH), tl.float32)
    for start in range(0, inputs, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        w = tl.load(weights + k, present[:, None] & (k < inputs), 0).to(tl.float32)
        total += w * tl.load(x + k, k < inputs, 0).to(tl.float32)
    return tl.sum(total, 1)


@triton.jit(do_not_specialize=["sharing", "add"])
def one_row(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    sharing: tl.tensor,
    add: tl.tensor,
    FORM: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """A program for each panel and pair. `sharing` pairs take the same row of x.

    `width` is the length of a row of `out` and of `bias`.
    """
    first, pair = tl.program_id(0) * PANEL, tl.program_id(1)
    expert = 0 if chosen is None else tl.load(chosen + pair)
    n = first + tl.arange(0, PANEL)
    weights = _start(weights, expert, first, outputs, height, FORM)
    x += pair // sharing * inputs
    if FORM is None:
        total = _dense_row(x, weights, n < outputs, inputs, 8 * SLICES)
    else:
        total = _packed_row(x, weights, inputs, FORM, SLICES)
    if bias is not None:
        total += tl.load(bias + expert * width + n, n < outputs)
    out += pair * width + n
    tl.store(out, total + tl.load(out, (n < outputs) & (add != 0), 0), n < outputs)


@triton.jit(do_not_specialize=["rows", "sharing", "add"])
def many_rows(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    sharing: tl.tensor,
    add: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program for each tile of rows (or expert), tile of outputs, and split of the inputs.

    `order` is [expert, 1 + rows]: how many pairs it has, then those. `out` is [row, split, width].
    """
    first, split, splits = tl.program_id(1) * WIDTH, tl.program_id(2), tl.num_programs(2)
    if order is None:
        expert, begin = 0, tl.program_id(0) * ROWS
        end = tl.minimum(begin + ROWS, rows)
    else:
        expert, begin = tl.program_id(0), 0
        order += expert * (rows + 1)
        end = tl.load(order)
    weights = _start(weights, expert, first, outputs, height, FORM)
    column = tl.arange(0, WIDTH)
    n = first + column
    reach = tl.cdiv(tl.cdiv(inputs, DEPTH), splits) * DEPTH
    for top in tl.range(begin, end, ROWS, disable_licm=True):  # hoisting costs registers
        m = top + tl.arange(0, ROWS)
        pair = m if order is None else tl.load(order + 1 + m, m < end, 0)
        source = x + (pair // sharing * inputs)[None, :]
        total = tl.zeros((WIDTH, ROWS), tl.float32)
        for start in range(split * reach, tl.minimum((split + 1) * reach, inputs), DEPTH):
            k = tl.multiple_of(start, DEPTH) + tl.arange(0, DEPTH)
            xs = tl.load(source + k[:, None], (k < inputs)[:, None] & (m < end)[None, :], 0)
            if FORM is None:
                valid = (n < outputs)[:, None] & (k < inputs)[None, :]
                w = tl.load(weights + column[:, None] * inputs + k[None, :], valid, 0)
            else:
                panel = weights + column // PANEL * (height * PANEL) + column % PANEL
                present = n // PANEL < tl.cdiv(outputs, PANEL)
                w = tl.trans(tile(panel, present, inputs, start, FORM, DEPTH))
            total = tl.dot(w.to(xs.dtype), xs, total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + expert * width + n, (n < outputs) & (split == 0), 0)[:, None]
        target = out + ((pair * splits + split).to(tl.int64) * width)[None, :] + n[:, None]
        wanted = (n < outputs)[:, None] & (m < end)[None, :]
        if add != 0:
            total += tl.load(target, wanted)
        tl.store(target, total, wanted)


@triton.jit(do_not_specialize=["rows", "count", "add"])
def sum_parts(
    parts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    add: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Sum [row, count, width] over its middle axis, weighted by `shares` if there are any."""
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    row, valid = at // width, at // width < rows
    total = tl.load(out + at, valid & (add != 0), 0)
    for index in range(count):
        part = tl.load(parts + (row * count + index).to(tl.int64) * width + at % width, valid)
        total += part if shares is None else part * tl.load(shares + row * count + index, valid)
    tl.store(out + at, total, valid)


@triton.jit
def take_rows(
    weights: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    inputs: tl.tensor,
    height: tl.tensor,
    FORM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Decode the packed rows `ids`."""
    row, first = tl.program_id(0), tl.program_id(1) * DEPTH
    n = tl.load(ids + row + tl.arange(0, 1)).to(tl.int64)
    panel = weights + n // PANEL * PANEL * height + n % PANEL
    k = first + tl.arange(0, DEPTH)[:, None]
    tl.store(out + row * inputs + k, tile(panel, n >= 0, inputs, first, FORM, DEPTH), k < inputs)
