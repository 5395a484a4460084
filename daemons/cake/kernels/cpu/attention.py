"""Rope and paged attention.

A page holds [head, (keys, values)], and both parts are stored as dense panels, so the product
that serves weights serves them too. Keys are one panel whose outputs are the page's 32 tokens.
Values are one panel for each 32 of the head's numbers, whose inputs are the tokens.

A task is up to TILE queries that share a key head. It walks the context in stretches and keeps
a running softmax, so its scratch memory does not grow with the context. It reads a stretch's
keys and then its values, and prefetches in that order, on into the next stretch or task.
"""

from typing import Any

import numpy as np
from numba import prange

from cake.kernels.backend import PAGE
from cake.kernels.cpu.batch import SCORES, STRETCH, TILE
from cake.kernels.cpu.blocks import PANEL
from cake.kernels.cpu.jit import (
    LINE,
    address_of,
    driver,
    exp,
    fill,
    floats,
    inner,
    integers,
    invoke,
    ordered,
    pointer,
    signed,
    take,
)
from cake.kernels.cpu.rowwise import SERIAL_ROWS, norm_scale
from cake.kernels.formats import Array

_NORM, _STORE, _ATTEND = range(3)
_LEAD = 2 * PAGE  # tokens by which prefetching leads


@driver
def attend(
    qkv: Array,
    out: Array,
    gains: Array,
    sinks: Array,
    cache: int,
    page_stride: int,
    steps: Array,
    scratch: Array,
    threads: int,
) -> None:
    """`gains` and `sinks` are empty if there are none."""
    step = steps[0]
    step.qkv, step.out, step.cache, step.page_stride = (
        address_of(qkv),
        address_of(out),
        cache,
        page_stride,
    )
    step.gains, step.sinks = address_of(gains), address_of(sinks) if sinks.size else 0
    counter, rows = address_of(scratch), len(qkv)
    for phase in range(_NORM if gains.size else _STORE, _ATTEND + 1):
        integers(counter)[0] = 0
        if phase == _NORM and rows < SERIAL_ROWS:
            _norm_share(steps[0], counter, rows)
        else:
            for thread in prange(threads):
                _share(steps[0], phase, counter, rows, signed(thread), threads)


@inner
def _share(step: Any, phase: int, counter: int, rows: int, thread: int, threads: int) -> None:
    scratch = counter + LINE + thread * step.thread_bytes
    if phase == _NORM:
        _norm_share(step, counter, rows)
    elif phase == _STORE:
        _store_share(step, counter, scratch)
    else:
        _attend_share(step, counter, scratch, threads)


@inner
def _norm_share(step: Any, counter: int, rows: int) -> None:
    row = take(counter)
    while row < rows:
        head = 0
        while head < step.queries + step.key_heads:
            width = step.query_norm if head < step.queries else step.key_norm
            x, gains = _head(step, row, head), floats(step.gains + 4 * head * step.head_size)
            scale = norm_scale(x, width, step.epsilon)
            for index in range(width):
                x[index] *= scale * gains[index]
            head += width // step.head_size
        row = take(counter)


@inner
def _store_share(step: Any, counter: int, scratch: int) -> None:
    task = take(counter)
    while task < step.span_count * step.key_heads:
        span, head = divmod(task, step.key_heads)
        _store(step, integers(step.spans + 32 * span), head, scratch)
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
    tile = integers(step.tiles + 16 * index)
    return integers(step.spans + 32 * tile[0]), tile[1], head


@inner
def _first_seen(step: Any, span: Any, query: int) -> Any:
    if not step.window:
        return 0
    return max(0, span[1] + query * step.key_heads // step.queries - step.window + 1)


@inner
def _head(step: Any, row: int, head: int) -> Any:
    return floats(
        step.qkv + 4 * (row * (step.queries + 2 * step.key_heads) + head) * step.head_size
    )


@inner
def _keys(step: Any, span: Any, position: int, head: int) -> Any:
    """The address of the keys of the page that holds `position`. Its values follow them."""
    page = integers(step.pages)[span[3] + min(position, span[1] + span[2] - 1) // PAGE]
    return step.cache + page * step.page_stride + head * 2 * PAGE * step.padded * step.stored_bytes


@inner
def _rotate(step: Any, row: int, head: int, scale: Any, out: Any) -> None:
    """Write the pairs' first halves and then their second: any order serves a dot product."""
    half, x = step.pairs, _head(step, row, head)
    turns = floats(step.turns + 8 * row * half)
    if step.interleaved:  # a loop with two stores would not be vectorised
        for i in range(half):
            out[i] = (x[2 * i] * turns[i] - x[2 * i + 1] * turns[half + i]) * scale
        for i in range(half):
            out[half + i] = (x[2 * i + 1] * turns[i] + x[2 * i] * turns[half + i]) * scale
    else:
        for i in range(half):
            out[i] = (x[i] * turns[i] - x[half + i] * turns[half + i]) * scale
        for i in range(half):
            out[half + i] = (x[half + i] * turns[i] + x[i] * turns[half + i]) * scale
    for i in range(2 * half, step.head_size):
        out[i] = x[i] * scale
    fill(out, step.head_size, step.padded, 0)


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
        if width == 4 or step.paired:
            for word in range(size * width // 4):
                pointer(keys, np.int32)[word * PANEL + slot] = pointer(stored, np.int32)[word]
        else:
            for half in range(size):
                pointer(keys, np.int16)[half * PANEL + slot] = pointer(stored, np.int16)[half]
        if slot == 0:  # unused slots get no weight, but zero times a stale infinity is not zero
            fill(floats(values), 0, PAGE * size * width // 4, 0)
        source = _head(step, row, step.queries + step.key_heads + head)
        for index in range(step.head_size):
            line[index] = source[index]
        invoke(step.store, (scratch, stored, size))
        for first in range(0, size, PANEL):
            _store_values(step, values + first * PAGE * width, slot, stored + first * width)


@inner
def _store_values(step: Any, panel: int, slot: int, stored: int) -> None:
    if not step.paired:
        words = PANEL * step.stored_bytes // 8
        for word in range(words):
            integers(panel)[slot * words + word] = integers(stored)[word]
    else:  # a word holds two tokens
        pairs = pointer(panel + 4 * PANEL * (slot // 2) + 2 * (slot % 2), np.int16)
        for lane in range(PANEL):
            pairs[2 * lane] = pointer(stored, np.int16)[lane]


@inner
def _soften(
    address: int, behind: int, visible: int, width: int, running: Any, mixed: Any, size: int
) -> None:
    """Turn one query's scores into weights. `running` is its highest score and weight so far."""
    scores, highest = floats(address), ordered(np.float32(running[0]).view(np.int32))
    fill(scores, 0, behind, -1e30)
    fill(scores, visible, width, -1e30)
    for index in range(width):  # LLVM vectorises an integer maximum, but not a float one
        highest = max(highest, ordered(pointer(address, np.int32)[index]))
    peak, total = np.int32(ordered(highest)).view(np.float32), np.float32(0)
    for index in range(width):
        scores[index] = exp(scores[index] - peak)
        total += scores[index]
    fill(scores, 0, behind, 0)
    fill(scores, visible, width, 0)
    if peak > running[0]:
        fade = exp(running[0] - peak)
        running[0], running[1] = peak, running[1] * fade
        for index in range(size):
            mixed[index] *= fade
    running[1] += total


@inner
def _attend(step: Any, task: int, following: int, scratch: int) -> None:
    (span, first, head), (next_span, next_first, next_head) = (
        _task(step, task),
        _task(step, following),
    )
    group, size = step.queries // step.key_heads, step.padded
    count, stride = min(step.tile, span[2] * group - first), 4 * size
    queries, mixed, scores = (
        scratch + TILE * stride,
        scratch + 2 * TILE * stride,
        scratch + 3 * TILE * stride,
    )
    weights, running = scores + TILE * SCORES, scores + 2 * TILE * SCORES
    for query in range(count):
        row, member = divmod(first + query, group)
        _rotate(step, span[0] + row, head * group + member, step.scale, floats(scratch))
        invoke(step.prepare, (scratch, queries + query * stride, size))
        floats(running)[2 * query], floats(running)[2 * query + 1] = -1e30, 0
        if step.sinks:
            floats(running)[2 * query] = floats(step.sinks)[head * group + member]
            floats(running)[2 * query + 1] = 1
    fill(floats(mixed), 0, count * size, 0)

    end, half = span[1] + (first + count - 1) // group + 1, PAGE * size * step.stored_bytes
    next_base = _first_seen(step, next_span, next_first)
    for base in range(_first_seen(step, span, first) // PAGE * PAGE, end, STRETCH):
        width = min(STRETCH, (end - base + PAGE - 1) // PAGE * PAGE)
        lead = min(width, _LEAD)
        for token in range(0, width, PAGE):
            keys, y = _keys(step, span, base + token, head), scores + 4 * token
            far = token + lead
            ahead = _keys(step, span, base + (far if far < width else far - width), head) + half * (
                far >= width
            )
            invoke(step.multiply, (keys, size, queries, stride, y, SCORES, count, 0, ahead))
        for query in range(count):
            line, own = scores + query * SCORES, floats(mixed + query * stride)
            visible = max(0, span[1] + (first + query) // group + 1 - base)
            behind = _first_seen(step, span, first + query) - base
            _soften(line, behind, visible, width, floats(running + 8 * query), own, size)
            invoke(step.prepare, (line, weights + query * SCORES, width))
        for token in range(0, width, PAGE):
            far = token + lead
            if far < width or base + far < end:
                ahead = _keys(step, span, base + far, head) + half * (far < width)
            else:
                ahead = _keys(step, next_span, next_base + far - width, next_head)
            values, x = (
                _keys(step, span, base + token, head) + half,
                weights + token * step.operand_bytes,
            )
            for lane in range(0, size, PANEL):
                skip, y = lane * PAGE * step.stored_bytes, mixed + 4 * lane
                invoke(
                    step.multiply,
                    (values + skip, PAGE, x, SCORES, y, stride, count, 1, ahead + skip),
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
