"""The rate of each CPU kernel alone: `python -m benchmarks.kernels [NAME ...]`.

One token's weights, pages and states are spread over more memory than the caches hold.
NUMBA_NUM_THREADS sets the threads, and NUMBA_CPU_FEATURES selects a lesser instruction set.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from statistics import median
from typing import Any

import numpy as np

from cake.host.heap import reuse_large_buffers
from cake.kernels.backend import PAGE, SILU, Delta, DeltaWeights, Heads, Mixture, Weight
from cake.kernels.cpu.backend import Cpu
from cake.kernels.cpu.isa import best_isa
from cake.kernels.formats import DENSE_BITS, LAYOUTS, Array
from cake.wire.stages import Span

ROWS = (1, 3, 8, 256)


@dataclass(frozen=True)
class Case:
    """A call that takes the next layer each time, with the work that one call does."""

    call: Callable[[], None]
    products: int
    read: float  # bytes


def _random(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _bytes(kind: str) -> float:
    layout = LAYOUTS.get(kind)
    return layout.record.itemsize / layout.block if layout else DENSE_BITS[kind] / 8


def _weight(kind: str, outputs: int, inputs: int) -> Weight:
    row = np.full(int(inputs * _bytes(kind)), 0x34, np.uint8)  # an ordinary number in every type
    return Weight(kind, outputs, inputs, lambda first, end: np.tile(row, (end - first, 1)))


def _layers(memory: int, size: float, make: Callable[[], Any]) -> Iterator[Any]:
    return cycle([make() for _ in range(int(memory // size) + 1)])


def _linear(kind: str, ops: Cpu, memory: int) -> Iterator[Case]:
    weights = 4096 * 2048
    size = weights * _bytes(kind)
    layers = _layers(memory, size, lambda: ops.matrix([_weight(kind, 4096, 2048)]))

    def call(x: Array, out: Array) -> None:
        ops.linear(x, next(layers), out)

    for rows in ROWS:
        yield Case(partial(call, _random(rows, 2048), ops.buffer(rows, 4096)), rows * weights, size)


def _experts(kind: str, ops: Cpu, memory: int) -> Iterator[Case]:
    count, active, hidden, inner = 64, 8, 1024, 512
    wide, narrow = _weight(kind, count * inner, hidden), _weight(kind, count * hidden, inner)
    mixture, weights = Mixture(count, active, True, SILU, wide, wide, narrow), 3 * hidden * inner
    layers = _layers(memory, count * weights * _bytes(kind), lambda: ops.experts(mixture))

    def call(x: Array, choices: Iterator[Array], out: Array) -> None:
        ops.mix(x, next(choices), next(layers), out)

    for rows in ROWS:
        scores, used = _random(37, rows, count), count * (1 - (1 - active / count) ** rows)
        step = partial(call, _random(rows, hidden), cycle(scores), ops.buffer(rows, hidden))
        yield Case(step, rows * active * weights, used * weights * _bytes(kind))


def _spans(rows: int, context: int) -> Sequence[Span]:
    """A few rows are as many sequences, and many are one prompt."""
    count, pages = (rows if rows > 8 else 1), context // PAGE
    return [
        Span(
            context - count, count, tuple(range(n * pages, (n + 1) * pages)), state_from=n, state=n
        )
        for n in range(rows // count)
    ]


def _attention(heads: Heads, ops: Cpu, memory: int) -> Iterator[Case]:
    context = 2048
    size = 4 * context * heads.keys * heads.size

    def call(qkv: Array, layers: Iterator[Any], batch: Any, out: Array) -> None:
        ops.attend(qkv, next(layers), batch, out)

    for rows in ROWS:
        spans = _spans(rows, context)
        caches = ops.caches(heads, memory // (len(spans) * size) + 1, len(spans) * context // PAGE)
        for cache in caches:
            cache.pages[:] = 0x34
        qkv = _random(rows, (heads.queries + 2 * heads.keys) * heads.size)
        batch = ops.batch(heads, spans, _random(rows, 2, heads.pairs))
        step = partial(
            call, qkv, cycle(caches), batch, ops.buffer(rows, heads.queries * heads.size)
        )
        yield Case(step, 2 * rows * context * heads.queries * heads.size, len(spans) * size)


def _delta_net(ops: Cpu, memory: int) -> Iterator[Case]:
    delta, numbers = Delta(16, 16, 128, 128, 4, False, 1e-6), 16 * 128 * 128
    rate = -np.abs(_random(1, 16))
    weights = DeltaWeights(_random(4, delta.channels), rate, _random(1, 16), _random(1, 128))

    def call(x: Array, layers: Iterator[Any], sequences: Any, out: Array) -> None:
        ops.recur(x, weights, next(layers), sequences, out)

    for rows in ROWS:
        spans = _spans(rows, 2048)
        states = ops.states(delta, memory // (4 * numbers * len(spans)) + 1, len(spans))
        for layer in states:
            layer.pages[:] = 0
        x, out = _random(rows, delta.width), ops.buffer(rows, 16 * 128)
        step = partial(call, x, cycle(states), ops.sequences(delta, spans), out)
        yield Case(step, 4 * rows * numbers, 4 * numbers * len(spans))


KERNELS: dict[str, Callable[[Cpu, int], Iterator[Case]]] = {
    **{kind: partial(_linear, kind) for kind in (*DENSE_BITS, *LAYOUTS)},
    **{f"experts-{kind}": partial(_experts, kind) for kind in ("Q4_K", "MXFP4")},
    "attention": partial(_attention, Heads(32, 32, 64, False)),
    "attention-grouped": partial(_attention, Heads(32, 4, 128, False)),
    "delta-net": _delta_net,
}


def _seconds(call: Callable[[], None], duration: float) -> float:
    call()  # which may compile
    times, end = list[float](), time.perf_counter() + duration
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"all if none is given: {' '.join(KERNELS)}")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    options = parser.parse_args()
    if unknown := set(options.names) - KERNELS.keys():
        parser.error(f"no kernel is named {unknown.pop()}")
    reuse_large_buffers()
    print(f"{best_isa().name}, in GMAC/s (GB/s)\n")
    print("| Kernel |", " | ".join(f"{rows} rows" for rows in ROWS), "|")
    print("|---" * (1 + len(ROWS)) + "|")
    for name in options.names or KERNELS:
        cells = []
        for case in KERNELS[name](Cpu(options.dtype), options.megabytes << 20):
            nanoseconds = 1e9 * _seconds(case.call, options.seconds)
            cells.append(f"{case.products / nanoseconds:.0f} ({case.read / nanoseconds:.0f})")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
