"""A stage process's work: loading layers and running steps."""

from collections.abc import Callable, Sequence

import numpy as np
from pydantic import TypeAdapter

from cake.checkpoint.spec import Spec, Tensor
from cake.kernels.backend import PAGE
from cake.kernels.formats import Array
from cake.model.sampling import penalize, sample
from cake.model.stage import Stage
from cake.model.weights import Weights
from cake.wire.messages import Progress
from cake.wire.stages import PAGE_TOKENS, Assign, Sampled, Span, Step
from cake.worker.backends import open_backend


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
        seen = np.frombuffer(span.history, "<i4").tolist()
        logits = penalize(logits, span.sampling, seen[: span.prompt], seen[span.prompt :])
    return sample(logits, span.sampling, position)
