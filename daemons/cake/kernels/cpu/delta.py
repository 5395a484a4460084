"""Gated DeltaNet.

A task is one span and one key head with its value heads, from the convolution to the gated norm,
so a layer is one parallel region. The columns of a state are independent, and a slot keeps them
in strips, [value head, strip, key, lane], each of which stays in the first cache for a run of
tokens. The convolution's last rows follow, as [tap, channel].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import prange

from cake.kernels.backend import Delta, Rows
from cake.kernels.cpu.isa import best_isa
from cake.kernels.cpu.jit import (
    LINE,
    address_of,
    driver,
    exp,
    fill,
    floats,
    generated,
    inner,
    integers,
    signed,
)
from cake.kernels.cpu.linear import claim, deal
from cake.kernels.cpu.rowwise import norm_scale
from cake.kernels.cpu.simd import F32, I64, Simd, Value
from cake.kernels.formats import Array

_TOKENS = 16  # in a run

_SIZES = (
    "key_heads",
    "value_heads",
    "key_size",
    "value_size",
    "taps",
    "tiled",
    "channels",
    "width",
)
_DERIVED = ("padded", "history", "thread_bytes", "spans", "span_count")
_LAYER = ("x", "out", "convolution", "rate", "step_bias", "gain", "slots", "slot_stride")
_STEP = np.dtype([(name, np.int64) for name in _SIZES + _DERIVED + _LAYER] + [("epsilon", float)])


class Sequences(NamedTuple):
    step: Array
    spans: Array  # kept alive, because `step` holds its address
    shapes: tuple[tuple[int, int], tuple[int, int]]  # of the input and the output
    weight_sizes: tuple[int, int, int, int]
    highest_slot: int
    thread_bytes: int


def _lanes() -> int:
    return 32 if best_isa().wide else 16


def _padded(delta: Delta) -> int:
    return -(-delta.value_size // _lanes()) * _lanes()


def _matrix_bytes(delta: Delta) -> int:
    return 4 * delta.values * delta.key_size * _padded(delta)


def slot_bytes(delta: Delta) -> int:
    return _matrix_bytes(delta) + -(-4 * (delta.taps - 1) * delta.channels // LINE) * LINE


def describe_sequences(delta: Delta, spans: Sequence[Rows]) -> Sequences:
    described, row = [], 0  # row, count, the slot to start from or -1, the slot to leave
    for span in spans:
        assert span.count > 0
        assert min(span.state_from, span.state) >= 0
        described.append((row, span.count, span.state_from if span.start else -1, span.state))
        row += span.count
    table = np.array(described)
    own = 4 * _TOKENS * (_padded(delta) + 2 * delta.key_size + 2)  # as `_recur` divides it
    fields = (
        *(delta.keys, delta.values, delta.key_size, delta.value_size, delta.taps, delta.tiled),
        *(delta.channels, delta.width, _padded(delta), _matrix_bytes(delta), own),
        *(table.ctypes.data, len(spans), *(0 for _ in _LAYER), delta.epsilon),
    )
    shapes = (row, delta.width), (row, delta.values * delta.value_size)
    sizes = delta.taps * delta.channels, delta.values, delta.values, delta.value_size
    return Sequences(np.array([fields], _STEP), table, shapes, sizes, table[:, 2:].max(), own)


@driver
def recur(
    x: Array,
    out: Array,
    weights: Any,
    slots: int,
    stride: int,
    steps: Array,
    scratch: Array,
    threads: int,
) -> None:
    s = steps[0]
    s.x, s.out, s.slots, s.slot_stride = address_of(x), address_of(out), slots, stride
    s.convolution, s.rate = address_of(weights[0]), address_of(weights[1])
    s.step_bias, s.gain = address_of(weights[2]), address_of(weights[3])
    counters = address_of(scratch)
    deal(counters, threads, s.span_count * s.key_heads)
    for thread in prange(threads):
        _share(steps[0], counters, signed(thread), threads)


@inner
def _share(s: Any, counters: int, thread: int, threads: int) -> None:
    for _ in range(s.span_count * s.key_heads):
        task = claim(counters, thread, threads, s.span_count * s.key_heads)
        if task < 0:
            break
        span, head = divmod(task, s.key_heads)
        own = counters + threads * LINE + thread * s.thread_bytes
        _recur(s, integers(s.spans + 32 * span), head, own)


@inner
def _history(s: Any, slot: int, tap: int, channel: int) -> Any:
    return floats(s.slots + slot * s.slot_stride + s.history + 4 * (tap * s.channels + channel))


@inner
def _input(s: Any, span: Any, token: int, channel: int) -> Any:
    """A token before the span's first is in its slot."""
    if token < 0:
        return _history(s, span[2], token + s.taps - 1, channel)
    return floats(s.x + 4 * ((span[0] + token) * s.width + channel))


@inner
def _convolve(s: Any, span: Any, token: int, channel: int, size: int, out: Any) -> None:
    fill(out, 0, size, 0)
    for tap in range(0 if span[2] >= 0 else max(0, s.taps - 1 - token), s.taps):
        x = _input(s, span, token + tap + 1 - s.taps, channel)
        weights = floats(s.convolution + 4 * (tap * s.channels + channel))
        for index in range(size):
            out[index] += x[index] * weights[index]
    for index in range(size):
        out[index] /= np.float32(1) + exp(-out[index])


@inner
def _remember(s: Any, span: Any, channel: int, size: int) -> None:
    for tap in range(s.taps - 1):
        token, out = span[1] + tap + 1 - s.taps, _history(s, span[3], tap, channel)
        if token < 0 and span[2] < 0:
            fill(out, 0, size, 0)
        else:
            x = _input(s, span, token, channel)
            for index in range(size):
                out[index] = x[index]


@inner
def _recur(s: Any, span: Any, head: int, values: int) -> None:
    size, group = s.key_size, s.value_heads // s.key_heads
    pairs = values + 4 * _TOKENS * s.padded  # [token, (q, k), key_size]
    gates = pairs + 8 * _TOKENS * size  # [token, (decay, beta)]
    for first in range(0, span[1], _TOKENS):
        count = min(_TOKENS, span[1] - first)
        for line in range(2 * count):
            out, channel = floats(pairs + 4 * line * size), (line % 2 * s.key_heads + head) * size
            _convolve(s, span, first + line // 2, channel, size, out)
            scale = norm_scale(out, size, 1e-6 / size) / np.float32(
                np.sqrt(size) if line % 2 else size
            )
            for index in range(size):
                out[index] *= scale
        for member in range(group):
            value_head = head + member * s.key_heads if s.tiled else head * group + member
            _value_head(s, span, value_head, first, count, values, pairs, gates)
    _remember(s, span, head * size, size)
    _remember(s, span, (s.key_heads + head) * size, size)


@inner
def _value_head(
    s: Any, span: Any, head: int, first: int, count: int, values: int, pairs: int, gates: int
) -> None:
    size, channel = s.value_size, 2 * s.key_heads * s.key_size + head * s.value_size
    rate, step_bias = floats(s.rate)[head], floats(s.step_bias)[head]
    for token in range(count):
        line = floats(values + 4 * token * s.padded)
        _convolve(s, span, first + token, channel, size, line)
        fill(line, size, s.padded, 0)
        b = _input(s, span, first + token, s.channels + s.value_heads * size + head)
        a = b[s.value_heads] + step_bias
        floats(gates)[2 * token] = exp(rate * (a if a > 20 else np.log1p(exp(a))))
        floats(gates)[2 * token + 1] = np.float32(1) / (np.float32(1) + exp(-b[0]))
    matrix = s.slots + 4 * head * s.key_size * s.padded
    source = target = matrix + span[3] * s.slot_stride
    if first == 0 and span[2] >= 0:
        source = matrix + span[2] * s.slot_stride
    elif first == 0:
        fill(floats(target), 0, s.key_size * s.padded, 0)
    _advance((source, target, pairs, gates, values, count, s.key_size, s.padded))
    for token in range(count):
        line, gain = floats(values + 4 * token * s.padded), floats(s.gain)
        z = _input(s, span, first + token, s.channels + head * size)
        out = floats(s.out + 4 * ((span[0] + first + token) * s.value_heads + head) * size)
        scale = norm_scale(line, size, s.epsilon)
        for i in range(size):
            out[i] = line[i] * scale * gain[i] * z[i] / (np.float32(1) + exp(-z[i]))
    if first + count == span[1]:
        _remember(s, span, channel, size)


def _emit_strip(v: Simd, source: Value, target: Value, values: Value, args: list[Value]) -> None:
    """One pass over the strip for each token: it updates, reads out, and recalls for the next."""
    b, line = v.b, 4 * v.lanes
    _, _, pairs, gates, _, count, size, padded = args
    recalled, state = v.variable(v.floats(None)), v.variable(source)

    def key(token: Value, part: int, index: Value) -> Value:
        return v.broadcast(
            v.at(v.at(pairs, v.at(I64(part), token, 2), b.shl(size, I64(2))), index, 4), F32
        )

    def fetch(half: int, index: Value) -> None:
        """A single token makes two passes, and each fetches half of the next strip."""
        v.prefetch(v.at(source, v.at(index, size, 2 + half), line // 2))

    with v.loop(size) as index:
        fetch(0, index)
        old = v.load(v.at(source, index, line), v.floats)
        b.store(v.fma(old, key(I64(0), 1, index), b.load(recalled)), recalled)
    with v.loop(count) as token:
        decay, beta = (v.broadcast(v.at(v.at(gates, token, 8), 4 * n), F32) for n in (0, 1))
        place = v.at(values, token, b.shl(padded, I64(2)))
        change = b.fmul(beta, v.fma(b.fneg(decay), b.load(recalled), v.load(place, v.floats)))
        following = b.add(token, b.zext(b.icmp_signed("<", v.at(token, 1), count), I64))
        out = v.variable(v.floats(None))
        b.store(v.floats(None), recalled)
        with v.loop(size) as index:
            fetch(1, index)
            old = v.load(v.at(b.load(state), index, line), v.floats)
            new = v.fma(change, key(token, 1, index), b.fmul(old, decay))
            v.store(new, v.at(target, index, line))
            b.store(v.fma(new, key(token, 0, index), b.load(out)), out)
            b.store(v.fma(new, key(following, 1, index), b.load(recalled)), recalled)
        v.store(b.load(out), place)
        b.store(target, state)


@generated
def _advance(typing: Any, arguments: Any) -> Any:
    """Take one head's state through a run of tokens. Each line of `values` becomes q @ S."""

    def emit(context: Any, b: Any, signature: Any, packed: Any) -> Any:
        v, args = Simd(b, _lanes()), [b.extract_value(packed[0], n) for n in range(len(arguments))]
        source, target, _, _, values, _, size, padded = args
        with v.loop(b.udiv(padded, I64(v.lanes))) as strip:
            column = b.mul(strip, I64(4 * v.lanes))
            states = v.at(source, column, size), v.at(target, column, size)
            _emit_strip(v, *states, v.at(values, column), args)
        return context.get_dummy_value()

    return numba.void(arguments), emit
