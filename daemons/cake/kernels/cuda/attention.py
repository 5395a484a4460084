"""Paged attention. A layer's cache is [page, key head, (keys, values), PAGE, size].

A program takes one tile of tokens and all the query heads of one key head, so a key is read once
for them all. Short steps also split the context over programs, and then merge their results.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cake.kernels import backend
from cake.kernels.backend import Heads
from cake.kernels.cuda import rowwise
from cake.kernels.cuda.agenda import (
    COUNT,
    HEADER,
    ROW,
    ROW_COUNT,
    SLOT,
    START,
    TABLE,
    TILE_COUNT,
    TURNS,
    PagedAgenda,
)
from cake.kernels.cuda.card import Card

SHORT = 64  # rows. It is a bucket, so padding never changes a step's tiles.
NO_SINK = -1e30

_PAGE, _LOG2_E = tl.constexpr(backend.PAGE), tl.constexpr(1.4426950408889634)
_LOWEST, _MOST_SPLITS = tl.constexpr(NO_SINK), tl.constexpr(32)


@triton.jit
def _rotate(
    qkv: tl.tensor,
    gains: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    agenda: tl.tensor,
    HEADS: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Norm and turn some heads of q and k, and put q into `queries` and k and v into the cache."""
    Q: tl.constexpr = HEADS.queries
    K: tl.constexpr = HEADS.keys
    SIZE: tl.constexpr = HEADS.size
    PAIRS: tl.constexpr = HEADS.pairs
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head, d = vector // (Q + K), vector % (Q + K), tl.arange(0, WIDTH)[None, :]
    live = row < tl.load(agenda + ROW_COUNT)
    valid, turned = live & (d < SIZE), live & (d < 2 * PAIRS)
    record = agenda + HEADER + row * (TURNS + 2 * PAIRS)
    qkv += (row * (Q + 2 * K) + head) * SIZE
    leads = d % 2 == 0 if HEADS.interleaved else d < PAIRS
    other = d ^ 1 if HEADS.interleaved else tl.where(leads, d + PAIRS, d - PAIRS)
    pair = d // 2 if HEADS.interleaved else tl.minimum(d, other)
    x, y = tl.load(qkv + d, valid, 0), tl.load(qkv + other, turned, 0)
    if HEADS.norm == "head":
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + HEADS.epsilon)
        x *= scale * tl.load(gains + head * SIZE + d, valid, 0)
        y *= scale * tl.load(gains + head * SIZE + other, turned, 0)
    cos = tl.load(record + TURNS + pair, turned, 0).to(tl.float32, bitcast=True)
    sin = tl.load(record + TURNS + PAIRS + pair, turned, 0).to(tl.float32, bitcast=True)
    x = tl.where(turned, x * cos + tl.where(leads, -y, y) * sin, x)
    tl.store(queries + (row * Q + head) * SIZE + d, x, valid & (head < Q))
    slot = tl.load(record + SLOT, live, 0).to(tl.int64)
    cache += ((slot // _PAGE * K + head - Q) * 2 * _PAGE + slot % _PAGE) * SIZE + d
    key = valid & (head >= Q)
    tl.store(cache, x, key)
    tl.store(cache + _PAGE * SIZE, tl.load(qkv + K * SIZE + d, key), key)


@triton.jit
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    agenda: tl.tensor,
    HEADS: tl.constexpr,
    VECTORS: tl.constexpr,
    REACH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`out` is [row, head, split, size]. `masses` gets log2 of each split's softmax sum."""
    SIZE: tl.constexpr = HEADS.size
    GROUP: tl.constexpr = HEADS.queries // HEADS.keys
    key_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    tiles = tl.load(agenda + TILE_COUNT)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        record = agenda + HEADER + tile * (TURNS + 2 * HEADS.pairs)
        start, count = tl.load(record + START), tl.load(record + COUNT)
        table = agenda + tl.load(record + TABLE)
        m, d = tl.arange(0, VECTORS), tl.arange(0, WIDTH)[None, :]
        token, head = m // GROUP, key_head * GROUP + m % GROUP
        vector = (tl.load(record + ROW) + token) * HEADS.queries + head
        valid = (token < count)[:, None] & (d < SIZE)
        q = tl.load(queries + vector[:, None] * SIZE + d, valid, 0)
        low = tl.maximum(start - HEADS.window + 1, 0) if HEADS.window > 0 else 0
        share = tl.cdiv(tl.cdiv(start + count - low, REACH), splits) * REACH
        begin = low + split * share
        end = tl.minimum(begin + share, start + count)
        # A sink starts the softmax off. At _LOWEST, the first real score wipes it out.
        best = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, _LOWEST)
        mass = tl.full((VECTORS,), 1, tl.float32)
        total = tl.zeros((VECTORS, WIDTH), tl.float32)
        for first in range(begin, end, REACH):
            at = first + tl.arange(0, REACH)
            page = tl.load(table + at // _PAGE, at < end, 0).to(tl.int64)
            slot = (page * HEADS.keys + key_head) * 2 * _PAGE + at % _PAGE
            keys, known = cache + slot[:, None] * SIZE + d, (at < end)[:, None] & (d < SIZE)
            scores = tl.dot(q, tl.trans(tl.load(keys, known, 0)), input_precision="ieee")
            behind = (start + token)[:, None] - at[None, :]
            seen = (behind >= 0) & (at < end)[None, :]
            if HEADS.window > 0:
                seen &= behind < HEADS.window
            scores = tl.where(seen, scores * (HEADS.score_scale * _LOG2_E), -float("inf"))
            higher = tl.maximum(best, tl.max(scores, 1))
            weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(best - higher)
            best, mass = higher, mass * kept + tl.sum(weights, 1)
            values = tl.load(keys + _PAGE * SIZE, known, 0)
            total *= kept[:, None]
            total = tl.dot(weights.to(values.dtype), values, total, input_precision="ieee")
        vector = vector * splits + split
        tl.store(out + vector[:, None] * SIZE + d, total / mass[:, None], valid)
        if masses is not None:
            tl.store(masses + vector, best + tl.log2(mass), token < count)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    agenda: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None, None]
    split, d = tl.arange(0, _MOST_SPLITS)[None, :, None], tl.arange(0, WIDTH)[None, None, :]
    live = vector < tl.load(agenda + ROW_COUNT) * HEADS.queries
    part, known = vector * splits + split, live & (split < splits)
    mass = tl.load(masses + part, known, _LOWEST)
    weights = tl.exp2(mass - tl.max(mass, 1, keep_dims=True))
    values = tl.load(parts + part * HEADS.size + d, known & (d < HEADS.size), 0)
    total = tl.sum(values * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    tl.store(out + vector * HEADS.size + d, total, live & (d < HEADS.size))


class Tiles(NamedTuple):
    tokens: int
    vectors: int  # tokens times the query heads of a key head, and some to spare
    reach: int  # keys at a time
    width: int


def tiles(card: Card, dtype: torch.dtype, heads: Heads, rows: int) -> Tiles:
    group, width = heads.queries // heads.keys, max(16, triton.next_power_of_2(heads.size))
    fast = card.has_tensor_cores(dtype)
    vectors = max(64 if rows > SHORT and fast else 16, triton.next_power_of_2(group))
    reach = max(16, min(64, (8192 if fast else 1024) // width))
    return Tiles(vectors // group, vectors, reach, width)


def attend(
    card: Card,
    qkv: Tensor,
    cache: Tensor,
    agenda: PagedAgenda,
    out: Tensor,
    gains: Tensor | None,
    sinks: Tensor,
) -> None:
    heads, rows, numbers = agenda.heads, len(qkv), agenda.numbers
    tokens, vectors, reach, width = tiles(card, cache.dtype, heads, rows)
    if heads.norm == "whole":
        assert gains is not None
        split = heads.queries * heads.size
        for part in (slice(split), slice(split, gains.shape[1])):
            rowwise.norm(qkv[:, part], gains[:, part], heads.epsilon, qkv[:, part])
    queries, each = cache.new_empty(rows, heads.queries, heads.size), max(1, 1024 // width)
    _rotate[(triton.cdiv(rows * (heads.queries + heads.keys), each),)](
        qkv, gains, queries, cache, numbers, heads, each, width
    )
    shapes = (numbers, heads, vectors, reach, width)
    options = {"num_warps": 4 if vectors * width <= 8192 else 8, "num_stages": 3}
    if rows > SHORT:
        # Enough for one prompt beside some decoding sequences. With more, programs take turns.
        grid = (triton.cdiv(rows, tokens) + SHORT // 2, heads.keys)
        _attend[grid](queries, cache, sinks, out, None, *shapes, **options)
        return
    splits = min(_MOST_SPLITS.value, triton.cdiv(4 * card.processors, rows * heads.keys))
    parts = qkv.new_empty(rows, heads.queries, splits, heads.size)
    masses = qkv.new_empty(rows, heads.queries, splits)
    _attend[rows, heads.keys, splits](queries, cache, sinks, parts, masses, *shapes, **options)
    each = max(1, 128 // width)
    _merge[(triton.cdiv(rows * heads.queries, each),)](
        parts, masses, out, numbers, splits, heads, each, width
    )
