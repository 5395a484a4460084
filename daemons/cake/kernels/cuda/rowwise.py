"""Norms and gated activations. They read float32, and write whatever the next product takes."""

import triton
import triton.language as tl
from torch import Tensor

from cake.kernels.backend import Activation

_NUMBERS = 1024  # for a program, unless one row has more


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    epsilon: tl.tensor,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    valid = (row < rows) & (n < width)
    values = tl.load(x + row * x_stride + n, valid, 0).to(tl.float32)
    gains = tl.load(gain + n, n < width)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + epsilon) * gains
    if ADD:
        values += tl.load(out + row * out_stride + n, valid)
    tl.store(out + row * out_stride + n, values, valid)


def norm(x: Tensor, gain: Tensor, epsilon: float, out: Tensor, add: bool = False) -> None:
    width = triton.next_power_of_2(x.shape[1])
    rows = max(1, _NUMBERS // width)
    sizes = (*x.shape, x.stride(0), out.stride(0))
    _norm[(triton.cdiv(len(x), rows),)](
        x, gain, out, *sizes, float(epsilon), add, rows, width, num_warps=4 if width < 4096 else 8
    )


@triton.jit(do_not_specialize=["rows"])
def _gate(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    NAME: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    valid = at // width < rows
    x += (at // width).to(tl.int64) * 2 * width + at % width
    g, u = tl.load(x, valid, 0), tl.load(x + width, valid, 0)
    if NAME == "clamped":
        # Comparisons, unlike a minimum, let an overflow that became NaN through.
        g = tl.where(g > limit, limit, g)
        u = tl.where(u > limit, limit, tl.where(u < -limit, -limit, u)) + 1
        logit = alpha * g
    elif NAME == "gelu":
        logit = 1.5957691216057308 * (g + 0.044715 * g * g * g)  # 1 + tanh(y) = 2 sigmoid(2y)
    else:
        logit = g
    tl.store(out + at, g * tl.sigmoid(logit) * u, valid)


def gate(x: Tensor, out: Tensor, activation: Activation) -> None:
    numbers = float(activation.alpha), float(activation.limit)
    _gate[(triton.cdiv(out.numel(), _NUMBERS),)](
        x, out, *out.shape, *numbers, activation.name, _NUMBERS
    )
