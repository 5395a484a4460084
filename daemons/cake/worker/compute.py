"""A stage process's work: choosing a back end, timing it, loading layers and running steps."""

import os
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import TypeAdapter

from cake.checkpoint.spec import Spec, Tensor
from cake.kernels.backend import PAGE, Backend
from cake.kernels.formats import Array
from cake.model.sampling import penalize, sample
from cake.model.stage import Stage
from cake.model.weights import Weights
from cake.wire.messages import PAGE_TOKENS, Assign, Measure, Progress, Sampled, Span, Speeds, Step
from cake.worker.timing import rates


def open_backend(target: str, dtype: str) -> tuple[Backend, str]:
    """`target` is "cpu" or a card's UUID. Returns the back end and its name."""
    if target == "cpu":
        from cake.kernels.cpu.backend import Cpu
        from cake.kernels.cpu.isa import best_isa

        return Cpu(dtype), f"numba, {best_isa().name}"
    from cake.kernels.reference import Reference

    os.environ["CUDA_VISIBLE_DEVICES"] = target  # read when CUDA starts, which it has not yet
    return Reference("cuda", dtype), "torch"


def measure(job: Measure) -> Speeds:
    found = {}
    for kind in job.kinds:
        ops, name = open_backend(job.target, job.dtype)  # anew, which frees the last one's weights
        found[job.key(kind)] = rates(ops, kind, on_cpu=job.target == "cpu")
    return Speeds(name, found)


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
        wanted, rows, end = [], [], 0
        for span in step.spans:
            end += span.count
            for back in range(span.samples, 0, -1):
                rows.append(end - back)
                wanted.append((span, span.start + span.count - back + 1))
        out = self._forward(step.inputs, step.spans, rows)
        if not self._stage.is_last:
            return Step(step.spans, out.tobytes())
        return Sampled(tuple(_choose(row, *place) for row, place in zip(out, wanted, strict=True)))

    def _forward(self, data: bytes, spans: Sequence[Span], rows: list[int]) -> Array:
        if self._stage.is_first:
            return self._stage.forward(np.frombuffer(data, "<i4"), spans, rows)
        return self._stage.forward(
            np.frombuffer(data, "<f4").reshape(-1, self._hidden), spans, rows
        )


def _choose(logits: Array, span: Span, position: int) -> int | None:
    assert span.sampling
    if span.history:
        logits = penalize(logits, span.sampling, *span.history)
    return sample(logits, span.sampling, position)
