"""A step and a layer's pages, described for the attention kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cake.kernels.backend import PAGE, Heads, Rows
from cake.kernels.cpu.blocks import PANEL
from cake.kernels.cpu.jit import LINE
from cake.kernels.cpu.operands import form_for, preparer
from cake.kernels.cpu.panel import multiplier
from cake.kernels.formats import DENSE_BITS, Array

TILE = 32
STRETCH = 8 * PAGE
SCORES = 4 * STRETCH + LINE  # bytes from one query's scores to the next's

# What the compiled code knows about a step.
_SIZES = ("queries", "key_heads", "head_size", "padded", "pairs", "interleaved", "window")
_COUNTS = ("query_norm", "key_norm", "span_count", "tile_count", "tile")
_BYTES = ("stored_bytes", "paired", "operand_bytes", "thread_bytes")
_ROUTINES = ("store", "prepare", "multiply")
_TABLES = ("spans", "tiles", "pages", "turns")
_LAYER = ("qkv", "out", "cache", "page_stride", "gains", "sinks")
_STEP = np.dtype(
    [(name, np.int64) for name in _SIZES + _COUNTS + _BYTES + _ROUTINES + _TABLES + _LAYER]
    + [("scale", np.float32), ("epsilon", np.float32)]
)


class Batch(NamedTuple):
    step: Array
    tables: tuple[Array, ...]  # kept alive, because `step` holds their addresses
    shapes: tuple[tuple[int, int], tuple[int, int]]  # of the input and the output
    heads: Heads
    highest_page: int
    scratch_bytes: int
    threads: int


def padded_size(heads: Heads) -> int:
    return -(-heads.size // PANEL) * PANEL


def page_bytes(heads: Heads, kind: str) -> int:
    return heads.keys * 2 * PAGE * padded_size(heads) * DENSE_BITS[kind] // 8


def describe_batch(
    heads: Heads, spans: Sequence[Rows], turns: Array, kind: str, threads: int
) -> Batch:
    described = []  # row, start, count, index of its first page
    tiles = []  # span, first query, where a span's queries are [row, head in group]
    pages: list[int] = []
    row, group = 0, heads.queries // heads.keys
    # With few key heads, threads that would be idle share the queries of one.
    tile = max(1, min(TILE, sum(span.count for span in spans) * heads.queries // threads))
    for index, span in enumerate(spans):
        assert 0 <= span.start < span.start + span.count <= len(heads.table(span)) * PAGE
        described.append((row, span.start, span.count, len(pages)))
        firsts = range(0, span.count * group, tile)
        tiles += [(index, first) for first in reversed(firsts)]  # the longest first
        pages += heads.table(span)
        row += span.count
    assert min(pages) >= 0
    assert turns.shape == (row, 2, heads.pairs)
    tables = *map(np.array, (described, tiles, pages)), np.ascontiguousarray(turns, np.float32)
    form, size = form_for(kind, exact=False), padded_size(heads)
    own = TILE * (3 * 4 * size + 2 * SCORES + 8)  # as `_attend` divides it
    counts = (heads.queries, heads.keys) if heads.norm == "whole" else (1, 1)
    normed = [count * heads.size for count in counts]  # how many numbers share a norm
    fields = (
        *(
            heads.queries,
            heads.keys,
            heads.size,
            size,
            heads.pairs,
            heads.interleaved,
            heads.window,
        ),
        *(*normed, len(spans), len(tiles), tile),
        *(DENSE_BITS[kind] // 8, kind == "BF16", DENSE_BITS[form] // 8, own),
        *(preparer(kind).address, preparer(form).address, multiplier(kind, form).address),
        *(table.ctypes.data for table in tables),
        *(0 for _ in _LAYER),
        *(heads.score_scale, heads.epsilon),
    )
    shapes = (row, (heads.queries + 2 * heads.keys) * heads.size), (row, heads.queries * heads.size)
    return Batch(
        np.array([fields], _STEP), tables, shapes, heads, max(pages), LINE + threads * own, threads
    )
