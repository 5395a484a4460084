"""Rope and paged attention.

A layer's cache is [page, head, (keys, values)], and both parts are stored as dense panels, so
the product that serves weights serves them too. Keys are one panel whose outputs are the page's
32 tokens. Values are one panel for each 32 of the head's numbers, whose inputs are the tokens.

A task is up to TILE queries that share a key head. It walks the context in stretches and keeps
a running softmax, so its scratch memory does not grow with the context.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from cake.kernels.backend import PAGE, Heads, Rows
from cake.kernels.cpu.jit import (
    LINE,
    address_of,
    driver,
    exp,
    floats,
    inner,
    invoke,
    pointer,
    signed,
    take,
)
from cake.kernels.cpu.operands import form_for, preparer
from cake.kernels.cpu.panel import PANEL, multiplier
from cake.kernels.formats import DENSE_BITS, Array

TILE = 32
STRETCH = 8 * PAGE
_SCORE_STRIDE = 4 * STRETCH + LINE

# What the compiled code knows about a step. Sizes are in numbers, and the rest are addresses.
_STEP = np.dtype(
    [
        (name, np.int64)
        for name in (
            *(
                "queries",
                "key_heads",
                "head_size",
                "padded",
                "interleaved",
                "stored_bytes",
                "operand_bytes",
            ),
            *(
                "thread_bytes",
                "store",
                "prepare",
                "multiply",
                "turns",
                "pages",
                "qkv",
                "cache",
                "out",
            ),
        )
    ]
)


class Batch(NamedTuple):
    step: Array
    spans: Array  # [span, (row, start, count, index of its first page)]
    tiles: Array  # [tile, (span, first query)], where a span's queries are [row, head in group]
    turns: Array  # kept alive, like `pages`, because `step` holds its address
    pages: Array
    shapes: tuple[tuple[int, int], tuple[int, int]]  # of the input and the output
    highest_page: int
    scratch_bytes: int


def padded_size(heads: Heads) -> int:
    return -(-heads.size // PANEL) * PANEL


def page_bytes(heads: Heads, kind: str) -> int:
    return heads.keys * 2 * PAGE * padded_size(heads) * DENSE_BITS[kind] // 8


def describe(heads: Heads, spans: Sequence[Rows], turns: Array, kind: str, threads: int) -> Batch:
    described, tiles, row = [], [], 0
    table: list[int] = []
    for index, span in enumerate(spans):
        assert 0 <= span.start < span.start + span.count <= len(span.pages) * PAGE
        described.append((row, span.start, span.count, len(table)))
        firsts = range(0, span.count * heads.queries // heads.keys, TILE)
        tiles += [(index, first) for first in reversed(firsts)]  # the longest first
        table += span.pages
        row += span.count
    assert min(table) >= 0
    assert turns.shape == (row, 2, heads.size // 2)
    turns, pages = np.ascontiguousarray(turns, np.float32), np.array(table, np.int64)
    form = form_for(kind, exact=False)
    sizes = heads.queries, heads.keys, heads.size, padded_size(heads), heads.interleaved
    widths = DENSE_BITS[kind] // 8, DENSE_BITS[form] // 8
    routines = preparer(kind).address, preparer(form).address, multiplier(kind, form).address
    addresses = turns.ctypes.data, pages.ctypes.data, 0, 0, 0
    own = TILE * (3 * 4 * padded_size(heads) + 2 * _SCORE_STRIDE + 8)  # as `_attend` divides it
    step = np.array([(*sizes, *widths, own, *routines, *addresses)], _STEP)
    shapes = (row, (heads.queries + 2 * heads.keys) * heads.size), (row, heads.queries * heads.size)
    scratch = LINE + threads * own
    return Batch(
        step, np.array(described), np.array(tiles), turns, pages, shapes, max(table), scratch
    )


@driver
def attend(
    qkv: Array,
    cache: Array,
    out: Array,
    steps: Array,
    spans: Array,
    tiles: Array,
    scratch: Array,
    threads: int,
) -> None:
    steps[0].qkv, steps[0].cache, steps[0].out = address_of(qkv), address_of(cache), address_of(out)
    keys, counter = steps[0].key_heads, address_of(scratch)
    own = steps[0].thread_bytes
    table, tile_table, span_count, tile_count = (
        address_of(spans),
        address_of(tiles),
        len(spans),
        len(tiles),
    )
    pointer(counter, np.int64)[0] = pointer(counter, np.int64)[1] = 0
    for thread in prange(threads):
        task = take(counter)
        while task < span_count * keys:
            span = pointer(table + 32 * (task // keys), np.int64)
            _store(steps[0], span, task % keys, counter + LINE + signed(thread) * own)
            task = take(counter)
    for thread in prange(threads):
        task = take(counter + 8)
        while task < tile_count * keys:
            tile = pointer(tile_table + 16 * (task % tile_count), np.int64)
            span = pointer(table + 32 * tile[0], np.int64)
            _attend(
                steps[0], span, tile[1], task // tile_count, counter + LINE + signed(thread) * own
            )
            task = take(counter + 8)


@inner
def _head(step: Any, row: int, head: int) -> Any:
    return floats(
        step.qkv + 4 * (row * (step.queries + 2 * step.key_heads) + head) * step.head_size
    )


@inner
def _keys(step: Any, span: Any, position: int, head: int) -> Any:
    """The address of the keys of the page that holds `position`. Its values follow them."""
    page = pointer(step.pages, np.int64)[span[3] + position // PAGE]
    return step.cache + (page * step.key_heads + head) * 2 * PAGE * step.padded * step.stored_bytes


@inner
def _rotate(step: Any, row: int, head: int, scale: Any, out: Any) -> None:
    """Write the pairs' first halves and then their second: any order serves a dot product."""
    half, x = step.head_size // 2, _head(step, row, head)
    turns = floats(step.turns + 8 * row * half)
    stride, gap = (2, 1) if step.interleaved else (1, half)
    for i in range(half):
        a, b = x[i * stride] * scale, x[i * stride + gap] * scale
        out[i] = a * turns[i] - b * turns[half + i]
        out[half + i] = b * turns[i] + a * turns[half + i]
    _fill(out, 2 * half, step.padded, 0)


@inner
def _fill(out: Any, first: int, end: int, value: float) -> None:
    for index in range(first, end):
        out[index] = value


@inner
def _store(step: Any, span: Any, head: int, scratch: int) -> None:
    size, width = step.padded, step.stored_bytes
    line, stored = floats(scratch), scratch + 4 * size
    for row in range(span[0], span[0] + span[2]):
        position = span[1] + row - span[0]
        keys, slot = _keys(step, span, position, head), position % PAGE
        values = keys + PAGE * size * width
        _rotate(step, row, step.queries + head, np.float32(1), line)
        invoke(step.store, (scratch, stored, size))
        for word in range(size * width // 4):
            pointer(keys, np.int32)[word * PANEL + slot] = pointer(stored, np.int32)[word]
        if slot == 0:  # unused slots get no weight, but zero times a stale infinity is not zero
            _fill(floats(values), 0, PAGE * size * width // 4, 0)
        source = _head(step, row, step.queries + step.key_heads + head)
        for index in range(step.head_size):
            line[index] = source[index]
        invoke(step.store, (scratch, stored, size))
        for first in range(0, size, PANEL):
            panel = values + first * PAGE * width
            if width == 4:
                for lane in range(PANEL):
                    floats(panel)[slot * PANEL + lane] = floats(stored)[first + lane]
            else:
                pairs = pointer(panel + 4 * PANEL * (slot // 2) + 2 * (slot % 2), np.int16)
                for lane in range(PANEL):
                    pairs[2 * lane] = pointer(stored, np.int16)[first + lane]


@inner
def _soften(scores: Any, visible: int, width: int, running: Any, mixed: Any, size: int) -> None:
    """Turn one query's scores into weights. `running` is its highest score and weight so far."""
    peak = running[0]
    for index in range(visible):
        peak = max(peak, scores[index])
    total = np.float32(0)
    for index in range(visible):
        scores[index] = exp(scores[index] - peak)
        total += scores[index]
    _fill(scores, max(visible, 0), width, 0)
    if peak > running[0]:
        fade = exp(running[0] - peak)
        running[0], running[1] = peak, running[1] * fade
        for index in range(size):
            mixed[index] *= fade
    running[1] += total


@inner
def _attend(step: Any, span: Any, first: int, head: int, scratch: int) -> None:
    group, size = step.queries // step.key_heads, step.padded
    count, stride = min(TILE, span[2] * group - first), 4 * size
    queries, mixed = scratch + TILE * stride, scratch + 2 * TILE * stride
    scores = mixed + TILE * stride
    weights = scores + TILE * _SCORE_STRIDE
    running = weights + TILE * _SCORE_STRIDE
    scale = np.float32(1 / np.sqrt(step.head_size))
    for query in range(count):
        row, member = divmod(first + query, group)
        _rotate(step, span[0] + row, head * group + member, scale, floats(scratch))
        invoke(step.prepare, (scratch, queries + query * stride, size))
        floats(running)[2 * query], floats(running)[2 * query + 1] = -1e30, 0
    _fill(floats(mixed), 0, count * size, 0)
    end, half = span[1] + (first + count - 1) // group + 1, PAGE * size * step.stored_bytes
    for base in range(0, end, STRETCH):
        width = min(STRETCH, (end - base + PAGE - 1) // PAGE * PAGE)
        for token in range(0, width, PAGE):
            keys = _keys(step, span, base + token, head)
            ahead = (
                _keys(step, span, base + token + PAGE, head)
                if token + PAGE < width
                else _keys(step, span, base, head) + half
            )
            invoke(
                step.multiply,
                (
                    keys,
                    size,
                    queries,
                    stride,
                    scores + 4 * token,
                    _SCORE_STRIDE,
                    count,
                    False,
                    ahead,
                ),
            )
        for query in range(count):
            line = query * _SCORE_STRIDE
            visible = min(width, span[1] + (first + query) // group + 1 - base)
            _soften(
                floats(scores + line),
                visible,
                width,
                floats(running + 8 * query),
                floats(mixed + query * stride),
                size,
            )
            invoke(step.prepare, (scores + line, weights + line, width))
        for token in range(0, width, PAGE):
            values = _keys(step, span, base + token, head) + half
            ahead = _keys(step, span, min(base + token + PAGE, end - 1), head) + (
                half if token + PAGE < width else 0
            )
            x = weights + token * step.operand_bytes
            for lane in range(0, size, PANEL):
                offset = lane * PAGE * step.stored_bytes
                invoke(
                    step.multiply,
                    (
                        values + offset,
                        PAGE,
                        x,
                        _SCORE_STRIDE,
                        mixed + 4 * lane,
                        stride,
                        count,
                        True,
                        ahead + offset,
                    ),
                )
    for query in range(count):
        row, member = divmod(first + query, group)
        out = floats(
            step.out + 4 * ((span[0] + row) * step.queries + head * group + member) * step.head_size
        )
        share = np.float32(1) / floats(running)[2 * query + 1]
        for index in range(step.head_size):
            out[index] = floats(mixed)[query * size + index] * share
