"""A stage process's work: choosing a back end, timing it, loading layers and running steps."""

import os
import time
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
from pydantic import TypeAdapter

from cake.checkpoint.spec import Spec, Tensor
from cake.kernels.backend import PAGE, Backend, Weight
from cake.kernels.formats import Array
from cake.model.sampling import penalize, sample
from cake.model.stage import Stage
from cake.model.weights import Weights
from cake.wire.messages import PAGE_TOKENS, Assign, Progress, Sampled, Span, Speed, Step


def open_backend(target: str, dtype: str) -> tuple[Backend, str]:
    """`target` is "cpu" or a card's UUID. Returns the back end and its name."""
    if target == "cpu":
        from cake.kernels.cpu.backend import Cpu
        from cake.kernels.cpu.isa import best_isa

        return Cpu(dtype), f"numba, {best_isa().name}"
    from cake.kernels.reference import Reference

    os.environ["CUDA_VISIBLE_DEVICES"] = target  # read when CUDA starts, which it has not yet
    return Reference("cuda", dtype), "torch"


def measure(target: str) -> Speed:
    """The best of many bf16 products, so that other work on the machine hardly counts."""
    ops, name = open_backend(target, "bfloat16")
    rows, size = (64, 2048) if target == "cpu" else (2048, 8192)
    ones = np.full((size, size), 0x3F80, np.uint16).view(np.uint8)
    matrix = ops.matrix([Weight("BF16", size, size, lambda first, end: ones[first:end])])
    x, out = ops.buffer(rows, size), ops.buffer(rows, size)
    ops.write(np.ones((rows, size), np.float32), x)
    times: list[float] = []
    while sum(times[1:]) < 0.3:  # the first run may compile
        start = time.perf_counter()
        ops.linear(x, matrix, out)
        ops.read(out[:1])
        times.append(time.perf_counter() - start)
    return Speed(round(2 * rows * size * size / min(times) / 1e12, 4), name)


class Runner:
    def __init__(self, assign: Assign, tell: Callable[[Progress], None]) -> None:
        assert PAGE == PAGE_TOKENS
        ops, _ = open_backend(assign.device, assign.dtype)
        spec = TypeAdapter(Spec).validate_python(assign.spec)
        tensors = {
            name: Tensor(blob.kind, blob.shape, str(blob.path), blob.offset, blob.size)
            for name, blob in assign.tensors.items()
        }
        total, self._hidden = sum(tensor.size for tensor in tensors.values()), spec.hidden
        weights = Weights(ops, tensors, lambda done: tell(Progress("loading", done, total)))
        layers = range(assign.first_layer, assign.last_layer + 1)
        self._stage = Stage(ops, spec, layers, weights, assign.pages, assign.step_tokens)

    def warm_up(self) -> None:
        """Compile every kernel, so that ready means ready."""
        self._forward(
            bytes(4 if self._stage.is_first else 4 * self._hidden), [Span(0, 1, (0,))], [0]
        )

    def run(self, step: Step) -> Step | Sampled:
        ends = accumulate(span.count for span in step.spans)
        rows = [end - 1 for span, end in zip(step.spans, ends, strict=True) if span.sampling]
        out = self._forward(step.inputs, step.spans, rows)
        if not self._stage.is_last:
            return Step(step.spans, out.tobytes())
        spans = [span for span in step.spans if span.sampling]
        return Sampled(
            tuple(_choose(logits, span) for logits, span in zip(out, spans, strict=True))
        )

    def _forward(self, data: bytes, spans: Sequence[Span], rows: list[int]) -> Array:
        if self._stage.is_first:
            return self._stage.forward(np.frombuffer(data, "<i4"), spans, rows)
        return self._stage.forward(
            np.frombuffer(data, "<f4").reshape(-1, self._hidden), spans, rows
        )


def _choose(logits: Array, span: Span) -> int | None:
    assert span.sampling
    if span.history:
        logits = penalize(logits, span.sampling, *span.history)
    return sample(logits, span.sampling, span.start + span.count)
