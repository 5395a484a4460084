"""How kernels learn about a step: from integers at a fixed address, which a graph can keep.

An agenda is a header, a record for each row, and then the page tables. The header counts the
rows and the *tiles*: runs of one sequence's rows, of which the nth is described in record n.
Rows past the count are padding, and touch no page and no slot.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton.language as tl

from cake.kernels.backend import PAGE, Heads, Rows
from cake.kernels.cuda.card import Card
from cake.kernels.formats import Array

HEADER = tl.constexpr(8)
ROW_COUNT, TILE_COUNT = tl.constexpr(0), tl.constexpr(1)

# A record: a tile's first row, its number of rows, and its first position.
ROW, COUNT, START = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# For attention: where the tile's page table would begin, then the row's own KV slot and turns.
TABLE, SLOT, TURNS = tl.constexpr(3), tl.constexpr(4), tl.constexpr(8)
# For a recurrence, whose tiles are whole spans: the slots of the state before and after.
BEFORE, AFTER, SPAN_RECORD = tl.constexpr(3), tl.constexpr(4), tl.constexpr(5)


class Agenda:
    def __init__(self, card: Card, size: int) -> None:
        self._card = card
        self.numbers = torch.zeros(size, dtype=torch.int32, device=card.device)

    def _write(self, rows: int, tiles: int, *parts: Array) -> None:
        header = np.zeros(HEADER.value, np.int32)
        header[ROW_COUNT.value], header[TILE_COUNT.value] = rows, tiles
        numbers = np.concatenate([header, *parts], axis=None)
        self._card.upload(numbers, self.numbers[: len(numbers)])


class PagedAgenda(Agenda):
    def __init__(self, card: Card, heads: Heads) -> None:
        super().__init__(card, 1 << 22)  # contexts of 100 million tokens in one step
        self.heads = heads

    def fill(self, spans: Sequence[Rows], turns: Array, tile_rows: int) -> None:
        rows = len(turns)
        records = np.zeros((rows, TURNS.value + 2 * self.heads.pairs), np.int32)
        records[:, TURNS.value :] = turns.reshape(rows, -1).astype(np.float32).view(np.int32)
        tiles: list[tuple[int, ...]] = []
        slots: list[int] = []
        pages: list[int] = []
        for span in spans:
            table, end = self.heads.table(span), span.start + span.count
            first = self.heads.first_seen(span.start) // PAGE
            offset = HEADER.value + records.size + len(pages) - first
            pages += table[first : -(-end // PAGE)]
            for done in range(0, span.count, tile_rows):
                count = min(tile_rows, span.count - done)
                tiles.append((len(slots) + done, count, span.start + done, offset))
            slots += [table[at // PAGE] * PAGE + at % PAGE for at in range(span.start, end)]
        records[: len(tiles), : SLOT.value] = tiles
        records[:, SLOT.value] = slots
        self._write(rows, len(tiles), records, np.array(pages, np.int32))


class SpanAgenda(Agenda):
    def __init__(self, card: Card) -> None:
        super().__init__(card, 1 << 16)  # 13,000 sequences in one step

    def fill(self, spans: Sequence[Rows]) -> None:
        records, rows = [], 0
        for span in spans:
            records.append((rows, span.count, span.start, span.state_from, span.state))
            rows += span.count
        self._write(rows, len(spans), np.array(records, np.int32))
