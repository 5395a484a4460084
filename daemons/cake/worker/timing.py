"""Timing a real back end, for placement's predictions."""

import resource
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from statistics import median

import numpy as np

from cake.cluster.costs import ATTENTION
from cake.kernels.backend import PAGE, Backend, Heads, Weight
from cake.kernels.formats import DENSE_BITS, LAYOUTS
from cake.wire.messages import Measure, Speeds
from cake.wire.stages import Span
from cake.worker.backends import open_backend


def measure(job: Measure) -> Speeds:
    found = {}
    for kind in job.kinds:
        ops, name = open_backend(job.target, job.dtype)  # anew, which frees the last one's weights
        found[job.key(kind)] = rates(ops, kind, on_cpu=job.target == "cpu")
    return Speeds(name, found)


def rates(ops: Backend, kind: str, on_cpu: bool) -> tuple[float, float]:
    """Multiply-adds per second for one token and for a prompt."""
    # One token is bound by memory, so its weights must outgrow the caches.
    memory, rows = (160 << 20, 64) if on_cpu else (512 << 20, 512)
    return _attention(ops, memory, rows) if kind == ATTENTION else _linear(ops, kind, memory, rows)


def _seconds(work: Callable[[], object]) -> float:
    """The median of the runs that kept their cores, or on a machine too busy for any, the best."""
    work()  # which may compile
    clean: list[float] = []
    disturbed: list[float] = []
    while (len(clean) < 3 or sum(clean) < 0.1) and sum(disturbed) < 3:
        preempted, start = _preemptions(), time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        (clean if _preemptions() == preempted else disturbed).append(seconds)
    return median(clean) if clean else min(disturbed)


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _linear(ops: Backend, kind: str, memory: int, rows: int) -> tuple[float, float]:
    size, layout = 64 * rows, LAYOUTS.get(kind)
    bits = DENSE_BITS[kind] if layout is None else 8 * layout.record.itemsize / layout.block
    zeros = np.zeros((size, int(2048 * bits / 8)), np.uint8)
    weight = Weight(kind, size, 2048, lambda first, end: zeros[first:end])
    matrices = [ops.matrix([weight]) for _ in range(-(-memory // zeros.size))]
    x, out = ops.buffer(rows, 2048), ops.buffer(rows, size)
    ops.write(np.ones((rows, 2048), np.float32), x)

    gated, turns = ops.buffer(rows, size // 2), cycle(matrices)

    def run(count: int, used: int) -> None:
        """As in a layer, the weights come from memory and the product feeds another operation."""
        for matrix in islice(turns, used):
            ops.linear(x[:count], matrix, out[:count])
            ops.gate(out[:count], gated[:count])
        ops.read(gated[:1])

    token, prompt = _seconds(partial(run, 1, len(matrices))), _seconds(partial(run, rows, 1))
    return len(matrices) * size * 2048 / token, rows * size * 2048 / prompt


def _attention(ops: Backend, memory: int, rows: int) -> tuple[float, float]:
    heads, context = Heads(16, 16, 64, interleaved=False), 1024
    width, table = heads.keys * heads.size, tuple(range(context // PAGE))
    numbers = 2 * width * context
    caches = ops.caches(heads, memory // (2 * numbers), len(table))
    qkv, out = ops.buffer(rows, 3 * width), ops.buffer(rows, width)
    ops.write(np.ones((rows, 3 * width), np.float32), qkv)

    def run(spans: list[Span], used: int) -> None:
        count = sum(span.count for span in spans)
        batch = ops.batch(heads, spans, np.ones((count, 2, heads.size // 2), np.float32))
        for cache in caches[:used]:
            ops.attend(qkv[:count], cache, batch, out[:count])
        ops.read(out[:1])

    run([Span(0, 1, (page,)) for page in table], len(caches))  # so that the pages exist
    token = _seconds(partial(run, [Span(context - 1, 1, table)], len(caches)))
    prompt = _seconds(partial(run, [Span(context - rows, rows, table)], 1))
    return len(caches) * numbers / token, rows * numbers / prompt
