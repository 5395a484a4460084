"""Gated DeltaNet: the convolution, the recurrence with its state in registers, and the norm.

A slot is [value head, value_size, key_size], and the last taps - 1 rows of q, k and v.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from cake.kernels.backend import Delta, DeltaWeights
from cake.kernels.cuda.agenda import (
    AFTER,
    BEFORE,
    COUNT,
    HEADER,
    ROW,
    ROW_COUNT,
    SPAN_RECORD,
    START,
    TILE_COUNT,
    Agenda,
)

_AT_ONCE = 32  # sequences. With more, programs take turns.


class States(NamedTuple):
    delta: Delta
    matrices: Tensor
    history: Tensor


@triton.jit
def _tokens(
    x: tl.tensor,
    history: tl.tensor,
    token: tl.tensor,
    valid: tl.tensor,
    begun: tl.tensor,
    DELTA: tl.constexpr,
) -> tl.tensor:
    """Rows of a span, where a negative `token` reaches back into the state."""
    past = history + (token + DELTA.taps - 1) * DELTA.channels
    earlier = tl.load(past, valid & (token < 0) & begun, 0)
    return earlier + tl.load(x + token * DELTA.width, valid & (token >= 0), 0)


@triton.jit
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    agenda: tl.tensor,
    DELTA: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = DELTA.channels
    KEPT: tl.constexpr = DELTA.taps - 1
    n, m = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :], tl.arange(0, ROWS)[:, None]
    for span in range(tl.program_id(1), tl.load(agenda + TILE_COUNT), tl.num_programs(1)):
        record = agenda + HEADER + span * SPAN_RECORD
        row, count = tl.load(record + ROW), tl.load(record + COUNT)
        begun = tl.load(record + START) > 0
        rows = x + row * DELTA.width + n
        before = history + tl.load(record + BEFORE).to(tl.int64) * (KEPT * CHANNELS) + n
        for first in range(0, count, ROWS):
            token = first + m
            valid = (token < count) & (n < CHANNELS)
            total = tl.zeros((ROWS, WIDTH), tl.float32)
            for tap in tl.static_range(KEPT + 1):
                weight = tl.load(taps + tap * CHANNELS + n, n < CHANNELS)
                total += weight * _tokens(rows, before, token - KEPT + tap, valid, begun, DELTA)
            tl.store(out + (row + token) * CHANNELS + n, total * tl.sigmoid(total), valid)
        keep = (m < KEPT) & (n < CHANNELS)
        last = _tokens(rows, before, count - KEPT + m, keep, begun, DELTA)
        tl.debug_barrier()  # the slot that is written may be the one that other threads read
        after = tl.load(record + AFTER).to(tl.int64)
        tl.store(history + (after * KEPT + m) * CHANNELS + n, last, keep)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit
def _recur(
    qkv: tl.tensor,
    x: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    agenda: tl.tensor,
    DELTA: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each line of a state belongs to one number of v, and changes apart from all the others."""
    SIZE: tl.constexpr = DELTA.key_size
    KEYS: tl.constexpr = DELTA.keys * SIZE
    VALUES: tl.constexpr = DELTA.values * DELTA.value_size
    line, d = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None], tl.arange(0, WIDTH)[None, :]
    live, valid = line < VALUES, (line < VALUES) & (d < SIZE)
    head = tl.minimum(line // DELTA.value_size, DELTA.values - 1)
    key_head = head % DELTA.keys if DELTA.tiled else head // (DELTA.values // DELTA.keys)
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    for span in range(tl.program_id(1), tl.load(agenda + TILE_COUNT), tl.num_programs(1)):
        record = agenda + HEADER + span * SPAN_RECORD
        before = tl.load(record + BEFORE).to(tl.int64) * VALUES + line
        state = tl.load(matrices + before * SIZE + d, valid & (tl.load(record + START) > 0), 0)
        first = tl.load(record + ROW)
        for row in range(first, first + tl.load(record + COUNT)):
            mixed = qkv + row * DELTA.channels
            q = _unit(tl.load(mixed + key_head * SIZE + d, valid, 0))
            k = _unit(tl.load(mixed + KEYS + key_head * SIZE + d, valid, 0))
            v = tl.load(mixed + 2 * KEYS + line, live, 0)
            gates = x + row * DELTA.width + DELTA.channels + VALUES + head
            state *= tl.exp(rate * _softplus(tl.load(gates + DELTA.values) + step_bias))
            state += k * (tl.sigmoid(tl.load(gates)) * (v - tl.sum(state * k, 1, keep_dims=True)))
            result = tl.sum(state * q, 1, keep_dims=True) * SIZE**-0.5
            tl.store(out + row * VALUES + line, result, live)
        after = tl.load(record + AFTER).to(tl.int64) * VALUES + line
        tl.store(matrices + after * SIZE + d, state, valid)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))  # where 1 + small would lose its digits
    return tl.where(x < 0, 0, x) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit
def _gated_norm(
    results: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    agenda: tl.tensor,
    DELTA: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = DELTA.value_size
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head, d = vector // DELTA.values, vector % DELTA.values, tl.arange(0, WIDTH)[None, :]
    valid = (row < tl.load(agenda + ROW_COUNT)) & (d < SIZE)
    values = tl.load(results + vector * SIZE + d, valid, 0)
    z = tl.load(x + row * DELTA.width + DELTA.channels + head * SIZE + d, valid, 0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + DELTA.epsilon)
    values *= tl.load(gain + d, d < SIZE) * z * tl.sigmoid(z)
    tl.store(out + vector * SIZE + d, values, valid)


def recur(x: Tensor, weights: DeltaWeights, states: States, agenda: Agenda, out: Tensor) -> None:
    delta, rows, spans = states.delta, len(x), min(len(x), _AT_ONCE)
    step = (agenda.numbers, delta)
    qkv, results = x.new_empty(rows, delta.channels), x.new_empty(out.shape)
    tokens = max(16, triton.next_power_of_2(delta.taps))
    _convolve[triton.cdiv(delta.channels, 64), spans](
        x, weights.convolution, states.history, qkv, *step, tokens, 64
    )
    width = triton.next_power_of_2(delta.key_size)
    lines, gates = max(1, 512 // width), (weights.rate, weights.step_bias)
    _recur[triton.cdiv(out.shape[1], lines), spans](
        qkv, x, *gates, states.matrices, results, *step, lines, width, num_warps=1
    )
    width = triton.next_power_of_2(delta.value_size)
    each = max(1, 1024 // width)
    _gated_norm[(triton.cdiv(rows * delta.values, each),)](
        results, x, weights.gain, out, *step, each, width
    )
