"""Rope and paged attention.

A page holds [head, (keys, values)], and both parts are stored as dense panels, so the product
that serves weights serves them too. Keys are one panel whose outputs are the page's 32 tokens.
Values are one panel for each 32 of the head's numbers, whose inputs are the tokens.

A task is up to TILE queries that share a key head. It walks the context in stretches and keeps
a running softmax, so its scratch memory does not grow with the context. While it reads a
stretch's keys it prefetches the values, and while it reads those, the keys that come next.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from cake.kernels.backend import PAGE, Heads, Rows
from cake.kernels.cpu.blocks import PANEL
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
from cake.kernels.cpu.panel import multiplier
from cake.kernels.formats import DENSE_BITS, Array

TILE = 32
STRETCH = 8 * PAGE
_SCORES = 4 * STRETCH + LINE  # bytes from one query's scores to the next's

# What the compiled code knows about a step.
_SIZES = ("queries", "key_heads", "head_size", "padded", "interleaved", "span_count", "tile_count")
_BYTES = ("stored_bytes", "operand_bytes", "thread_bytes")
_ROUTINES = ("store", "prepare", "multiply")
_TABLES = ("spans", "tiles", "pages", "turns")
_LAYER = ("qkv", "out", "cache", "page_stride")
_STEP = np.dtype([(name, np.int64) for name in _SIZES + _BYTES + _ROUTINES + _TABLES + _LAYER])


class Batch(NamedTuple):
    step: Array
    tables: tuple[Array, ...]  # kept alive, because `step` holds their addresses
    shapes: tuple[tuple[int, int], tuple[int, int]]  # of the input and the output
    highest_page: int
    scratch_bytes: int


class Cache(NamedTuple):
    """One layer's view of memory that is [page, layer], so that unused pages stay untouched."""

    pages: Array
    address: int


def padded_size(heads: Heads) -> int:
    return -(-heads.size // PANEL) * PANEL


def page_bytes(heads: Heads, kind: str) -> int:
    return heads.keys * 2 * PAGE * padded_size(heads) * DENSE_BITS[kind] // 8


def describe(heads: Heads, spans: Sequence[Rows], turns: Array, kind: str, threads: int) -> Batch:
    described = []  # row, start, count, index of its first page
    tiles = []  # span, first query, where a span's queries are [row, head in group]
    pages: list[int] = []
    row = 0
    for index, span in enumerate(spans):
        assert 0 <= span.start < span.start + span.count <= len(span.pages) * PAGE
        described.append((row, span.start, span.count, len(pages)))
        firsts = range(0, span.count * heads.queries // heads.keys, TILE)
        tiles += [(index, first) for first in reversed(firsts)]  # the longest first
        pages += span.pages
        row += span.count
    assert min(pages) >= 0
    assert turns.shape == (row, 2, heads.size // 2)
    tables = *map(np.array, (described, tiles, pages)), np.ascontiguousarray(turns, np.float32)
    form, size = form_for(kind, exact=False), padded_size(heads)
    own = TILE * (3 * 4 * size + 2 * _SCORES + 8)  # as `_attend` divides it
    fields = (
        *(heads.queries, heads.keys, heads.size, size, heads.interleaved, len(spans), len(tiles)),
        *(DENSE_BITS[kind] // 8, DENSE_BITS[form] // 8, own),
        *(preparer(kind).address, preparer(form).address, multiplier(kind, form).address),
        *(table.ctypes.data for table in tables),
        *(0 for _ in _LAYER),
    )
    shapes = (row, (heads.queries + 2 * heads.keys) * heads.size), (row, heads.queries * heads.size)
    return Batch(np.array([fields], _STEP), tables, shapes, max(pages), LINE + threads * own)


@driver
def attend(
    qkv: Array, out: Array, cache: int, page_stride: int, steps: Array, scratch: Array, threads: int
) -> None:
    steps[0].qkv, steps[0].out = address_of(qkv), address_of(out)
    steps[0].cache, steps[0].page_stride = cache, page_stride
    counters, own = address_of(scratch), steps[0].thread_bytes
    pointer(counters, np.int64)[0] = pointer(counters, np.int64)[1] = 0
    for thread in prange(threads):
        _store_share(steps[0], counters, counters + LINE + signed(thread) * own)
    for thread in prange(threads):
        _attend_share(steps[0], counters + 8, counters + LINE + signed(thread) * own, threads)


@inner
def _store_share(step: Any, counter: int, scratch: int) -> None:
    task = take(counter)
    while task < step.span_count * step.key_heads:
        span, head = divmod(task, step.key_heads)
        _store(step, pointer(step.spans + 32 * span, np.int64), head, scratch)
        task = take(counter)


@inner
def _attend_share(step: Any, counter: int, scratch: int, threads: int) -> None:
    """Claims each task one early, to prefetch for it, while there are plenty to go round."""
    total, task = step.tile_count * step.key_heads, take(counter)
    while task < total:
        early = task + 2 * threads < total
        following = take(counter) if early else task
        _attend(step, task, min(following, total - 1), scratch)
        task = following if early else take(counter)


@inner
def _task(step: Any, task: int) -> tuple[Any, int, int]:
    """Its span, its first query and its key head."""
    head, index = divmod(task, step.tile_count)
    tile = pointer(step.tiles + 16 * index, np.int64)
    return pointer(step.spans + 32 * tile[0], np.int64), tile[1], head


@inner
def _head(step: Any, row: int, head: int) -> Any:
    return floats(
        step.qkv + 4 * (row * (step.queries + 2 * step.key_heads) + head) * step.head_size
    )


@inner
def _keys(step: Any, span: Any, position: int, head: int) -> Any:
    """The address of the keys of the page that holds `position`. Its values follow them."""
    page = pointer(step.pages, np.int64)[span[3] + min(position, span[1] + span[2] - 1) // PAGE]
    return step.cache + page * step.page_stride + head * 2 * PAGE * step.padded * step.stored_bytes


@inner
def _rotate(step: Any, row: int, head: int, scale: Any, out: Any) -> None:
    """Write the pairs' first halves and then their second: any order serves a dot product."""
    half, x = step.head_size // 2, _head(step, row, head)
    turns = floats(step.turns + 8 * row * half)
    if step.interleaved:
        for i in range(half):
            out[i], out[half + i] = x[2 * i], x[2 * i + 1]
    else:
        for i in range(2 * half):
            out[i] = x[i]
    for i in range(half):
        a, b = out[i] * scale, out[half + i] * scale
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
            _store_values(values + first * PAGE * width, slot, stored + first * width, width)


@inner
def _store_values(panel: int, slot: int, stored: int, width: int) -> None:
    if width == 4:
        for lane in range(PANEL):
            floats(panel)[slot * PANEL + lane] = floats(stored)[lane]
    else:  # a word holds two tokens
        pairs = pointer(panel + 4 * PANEL * (slot // 2) + 2 * (slot % 2), np.int16)
        for lane in range(PANEL):
            pairs[2 * lane] = pointer(stored, np.int16)[lane]


@inner
def _ordered(bits: Any) -> Any:
    """Turns a float's bits into an integer that sorts as it does, and back."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inner
def _soften(address: int, visible: int, width: int, running: Any, mixed: Any, size: int) -> None:
    """Turn one query's scores into weights. `running` is its highest score and weight so far."""
    scores, highest = floats(address), _ordered(np.float32(running[0]).view(np.int32))
    _fill(scores, visible, width, -1e30)
    for index in range(width):  # LLVM vectorises an integer maximum, but not a float one
        highest = max(highest, _ordered(pointer(address, np.int32)[index]))
    peak, total = np.int32(_ordered(highest)).view(np.float32), np.float32(0)
    for index in range(width):
        scores[index] = exp(scores[index] - peak)
        total += scores[index]
    _fill(scores, visible, width, 0)
    if peak > running[0]:
        fade = exp(running[0] - peak)
        running[0], running[1] = peak, running[1] * fade
        for index in range(size):
            mixed[index] *= fade
    running[1] += total


@inner
def _attend(step: Any, task: int, following: int, scratch: int) -> None:
    (span, first, head), (next_span, _, next_head) = _task(step, task), _task(step, following)
    group, size = step.queries // step.key_heads, step.padded
    count, stride = min(TILE, span[2] * group - first), 4 * size
    queries, mixed, scores = (
        scratch + TILE * stride,
        scratch + 2 * TILE * stride,
        scratch + 3 * TILE * stride,
    )
    weights, running = scores + TILE * _SCORES, scores + 2 * TILE * _SCORES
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
            keys, y = _keys(step, span, base + token, head), scores + 4 * token
            invoke(step.multiply, (keys, size, queries, stride, y, _SCORES, count, 0, keys + half))
        for query in range(count):
            line, own = scores + query * _SCORES, floats(mixed + query * stride)
            visible = max(0, span[1] + (first + query) // group + 1 - base)
            _soften(line, visible, width, floats(running + 8 * query), own, size)
            invoke(step.prepare, (line, weights + query * _SCORES, width))
        for token in range(0, width, PAGE):
            if base + STRETCH + token < end:
                ahead = _keys(step, span, base + STRETCH + token, head)
            else:
                ahead = _keys(step, next_span, token, next_head)
            values, x = (
                _keys(step, span, base + token, head) + half,
                weights + token * step.operand_bytes,
            )
            for lane in range(0, size, PANEL):
                skip, y = lane * PAGE * step.stored_bytes, mixed + 4 * lane
                invoke(
                    step.multiply,
                    (values + skip, PAGE, x, _SCORES, y, stride, count, 1, ahead + skip),
                )

    for query in range(count):
        row, member = divmod(first + query, group)
        place = (span[0] + row) * step.queries + head * group + member
        out, share = (
            floats(step.out + 4 * place * step.head_size),
            1 / floats(running)[2 * query + 1],
        )
        for index in range(step.head_size):
            out[index] = floats(mixed)[query * size + index] * np.float32(share)
