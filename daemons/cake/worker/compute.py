"""A stage process's work: loading layers and running steps."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from pydantic import TypeAdapter

from cake.checkpoint.spec import Spec, Tensor
from cake.kernels.backend import PAGE, Buffer
from cake.kernels.draws import Draw
from cake.model.sampling import describe, sample, score
from cake.model.stage import Stage
from cake.model.weights import Weights
from cake.wire.messages import Progress
from cake.wire.stages import PAGE_TOKENS, Assign, Loaded, Sampling, Score, Span, Step
from cake.worker.backends import chooser, notes, open_backend


class Runner:
    def __init__(self, assign: Assign, tell: Callable[[Progress], None]) -> None:
        assert PAGE == PAGE_TOKENS
        self._ops, self._backend = open_backend(assign.device, assign.dtype)
        spec = TypeAdapter(Spec).validate_python(assign.spec)
        tensors = {
            name: Tensor(blob.kind, blob.shape, str(blob.path), blob.offset, blob.size)
            for name, blob in assign.tensors.items()
        }
        total, self._hidden = sum(tensor.size for tensor in tensors.values()), spec.hidden
        weights = Weights(self._ops, tensors, lambda done: tell(Progress("loading", done, total)))
        layers = range(assign.first_layer, assign.last_layer + 1)
        sizes = assign.pages, assign.step_tokens, assign.window_pages, assign.states
        self._stage = Stage(self._ops, spec, layers, weights, *sizes)
        self.is_last = self._stage.is_last

    def warm_up(self) -> Loaded:
        """Compile every kernel, so that ready means ready."""
        spans = (Span(0, 1, (0,), 1, Sampling(), window_pages=(0,)),)
        out = self.compute(Step(spans, bytes(4 if self._stage.is_first else 4 * self._hidden)))
        if self.is_last:
            self.choose(spans, out, ())
        return Loaded(self._backend, tuple(notes(self._ops)))

    def compute(self, step: Step) -> Buffer:
        """Hidden rows, or from the last stage, the logits of the given and sampled rows."""
        rows, first = list[int](), 0
        for span in step.spans if self.is_last else ():
            end = first + span.count
            rows += [*range(first, first + len(span.given)), *range(end - span.samples, end)]
            first = end
        if self._stage.is_first:
            inputs = np.frombuffer(step.inputs, "<i4")
        else:
            inputs = np.frombuffer(step.inputs, "<f4").reshape(-1, self._hidden)
        return self._stage.compute(inputs, step.spans, rows)

    def pass_on(self, step: Step, hidden: Buffer, times: tuple[float, float]) -> Step:
        """The next stage's step, which notes the spans that first overflowed here."""
        rows, spoiled = self._ops.read(hidden), step.spoiled
        if not (finite := np.isfinite(rows)).all():
            owners = np.repeat(range(len(step.spans)), [span.count for span in step.spans])
            here = dict.fromkeys(owners[~finite.all(axis=1)].tolist(), len(step.times) // 2)
            spoiled = tuple((here | dict(spoiled)).items())
        return Step(step.spans, rows.tobytes(), step.times + times, spoiled)

    def choose(
        self, spans: Sequence[Span], logits: Buffer, masks: Sequence[bytes]
    ) -> tuple[tuple[int | None, ...], tuple[Score, ...]]:
        draws, allowed, row = list[Draw](), iter(masks), 0
        scored = []  # a copy of a span's logits, the span, and its first draw
        for span in spans:
            end = row + len(span.given) + span.samples
            if span.sampling and span.sampling.logprobs is not None:
                scored.append((self._ops.read(logits[row:end]).copy(), span, len(draws)))
            draws += _draws(span, end - span.samples, allowed)
            row = end
        tokens = self._sample(logits, draws) if draws else []
        scores = [
            score(values, token or 0, span.sampling.logprobs or 0)
            for rows, span, first in scored
            if span.sampling
            for values, token in zip(rows, [*span.given, *tokens[first:]], strict=False)
        ]
        return tuple(tokens), tuple(scores)

    def _sample(self, logits: Buffer, draws: list[Draw]) -> list[int | None]:
        if on_device := chooser(self._ops):
            return on_device(logits, draws)
        rows = self._ops.read(logits)
        return [sample(rows[draw.row], draw) for draw in draws]


def _draws(span: Span, row: int, masks: Iterator[bytes]) -> Iterator[Draw]:
    history, first = np.frombuffer(span.history, "<i4"), span.start + span.count - span.samples + 1
    for index in range(span.samples):
        assert span.sampling
        seen = history[: len(history) - (span.samples - 1 - index)]
        draw = describe(row + index, span.sampling, first + index, seen, span.prompt)
        yield draw._replace(mask=next(masks)) if span.masked else draw
