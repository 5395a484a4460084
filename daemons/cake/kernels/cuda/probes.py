"""Small runs of each operation on fixed random numbers, to compare a back end with the reference.

They have the shapes of the model in hand and cover every tiling, so they also compile all that
serving will use. `exact` is the float32 reference, and gets the same rounded operands.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cake.kernels.backend import (
    PAGE,
    Activation,
    Backend,
    Delta,
    DeltaWeights,
    Heads,
    Mixture,
    Weight,
)
from cake.kernels.cuda.attention import SHORT
from cake.kernels.cuda.matrices import EVERY_TILING
from cake.kernels.draws import Choose, Draw
from cake.kernels.formats import Array

_EDGE = 40  # outputs that are compared at each end of a matrix


class Span(NamedTuple):
    start: int
    count: int  # type: ignore[assignment]
    pages: Sequence[int] = ()
    window_pages: Sequence[int] = ()
    state_from: int = 0
    state: int = 0


def difference(found: Tensor, expected: Tensor) -> float:
    """The error of the worst row, relative to the size of a typical one. NaN is never small."""
    found, expected = found.double(), expected.double()
    typical = expected.square().sum(1).mean().sqrt().clamp(min=1e-30)
    return float((found - expected).norm(dim=1).max() / typical)


def _noise(rows: int, width: int, seed: int = 0) -> Array:
    """Multiples of 1/32 below 4, which every dtype holds exactly."""
    values = np.random.default_rng([rows, width, seed]).standard_normal((rows, width), np.float32)
    result: Array = (values * 32).round().clip(-127, 127) / 32
    return result


def _put(ops: Backend, values: Array, operand: bool = False) -> Tensor:
    buffer: Tensor = ops.buffer(len(values), values.shape[1], operand)
    ops.write(values, buffer)
    return buffer


def _both(run: Callable[[Backend], Tensor], ops: Backend, exact: Backend) -> float:
    return difference(run(ops), run(exact))


def norm(ops: Backend, exact: Backend, width: int, operand: bool, add: bool) -> float:
    def run(ops: Backend) -> Tensor:
        out = _put(ops, _noise(3, width, 1), operand)
        ops.norm(_put(ops, 3 * _noise(3, width)), _put(ops, _noise(1, width)), 0.5, out, add)
        return out

    return _both(run, ops, exact)


def gate(ops: Backend, exact: Backend, width: int, operand: bool, activation: Activation) -> float:
    def run(ops: Backend) -> Tensor:
        out: Tensor = ops.buffer(3, width, operand)
        ops.gate(_put(ops, 4 * _noise(3, 2 * width)), out, activation)
        return out

    return _both(run, ops, exact)


def _edges(weights: Sequence[Weight]) -> tuple[list[Weight], list[int]]:
    """The first and last rows of each weight, and where their outputs lie."""
    edges, columns, before = [], list[int](), 0
    for weight in weights:
        count = min(_EDGE, weight.outputs)
        for first in (0, weight.outputs - count):
            edges.append(weight.part(first, count))
            columns += range(before + first, before + first + count)
        before += weight.outputs
    return edges, columns


def _twice(ops: Backend, x: Array, matrix: Any, outputs: int) -> Tensor:
    """Set a buffer that holds no numbers to one product, and add another."""
    out: Tensor = ops.buffer(len(x), outputs).fill_(torch.nan)
    ops.linear(_put(ops, x, True), matrix, out)
    ops.linear(_put(ops, np.roll(x, 1), True), matrix, out, True)
    return out


def linear(
    ops: Backend, exact: Backend, matrix: Any, weights: Sequence[Weight], bias: Array | None
) -> float:
    """`matrix` is `weights` as `ops` loaded them. The reference holds only a few of their rows."""
    (edges, columns), outputs = _edges(weights), sum(weight.outputs for weight in weights)
    known = exact.matrix(edges, None if bias is None else bias[columns])
    xs = [_noise(rows, weights[0].inputs) for rows in EVERY_TILING]
    found = torch.cat([_twice(ops, x, matrix, outputs)[:, columns] for x in xs])
    return difference(found, torch.cat([_twice(exact, x, known, len(columns)) for x in xs]))


def embed(ops: Backend, exact: Backend, matrix: Any, weight: Weight) -> float:
    """Not the last rows alone, which are often untrained, and too small for float16."""
    ids = [0, weight.outputs // 2, weight.outputs - 1]
    found, expected = ops.buffer(3, weight.inputs), exact.buffer(3, weight.inputs)
    ops.embed(matrix, ids, found)
    for row, id in enumerate(ids):
        exact.embed(exact.matrix([weight.part(id, 1)]), [0], expected[row : row + 1])
    return difference(found, expected)


def _last(mixture: Mixture, count: int) -> Mixture:
    def weight(whole: Weight) -> Weight:
        rows = whole.outputs // mixture.count * count
        return whole.part(whole.outputs - rows, rows)

    gate_up_bias, down_bias = mixture.gate_up_bias, mixture.down_bias
    return replace(
        mixture,
        count=count,
        gate=weight(mixture.gate),
        up=weight(mixture.up),
        down=weight(mixture.down),
        gate_up_bias=None if gate_up_bias is None else gate_up_bias[-count:],
        down_bias=None if down_bias is None else down_bias[-count:],
    )


def mix(ops: Backend, exact: Backend, load: Callable[[], Any], mixture: Mixture) -> float:
    """Only the last few experts get real scores, so that the reference need not hold the rest.

    It lets go of those before `load` gives `ops` its own, since the plan has room for only one.
    """
    few, hidden = _last(mixture, min(mixture.count, mixture.active + 1)), mixture.gate.inputs

    def step(ops: Backend, experts: Any, count: int, rows: int) -> Tensor:
        scores = np.full((rows, count), -200, np.float32)
        scores[:, -few.count :] = _noise(rows, few.count).argsort() / 4
        out: Tensor = ops.buffer(rows, hidden).zero_()
        ops.mix(_put(ops, _noise(rows, hidden), True), _put(ops, scores), experts, out)
        return out

    def run(ops: Backend, experts: Any, count: int) -> Tensor:
        return torch.cat([step(ops, experts, count, rows) for rows in (1, 3, EVERY_TILING[-1])])

    expected = run(exact, exact.experts(few), few.count)
    return difference(run(ops, load(), mixture.count), expected)


def attend(ops: Backend, exact: Backend, heads: Heads) -> float:
    """Two sequences on shuffled pages: a long step, a short one, and a single token."""
    a, b, long = (4, 0, 3, 1), (2,), SHORT + PAGE - 2
    steps = (
        [Span(0, 3, b, b), Span(0, long, a, a)],
        [Span(long, 5, a, a), Span(3, 1, b, b)],
        [Span(long + 5, 1, a, a)],
    )
    normed = (heads.queries + heads.keys) * heads.size

    def run(ops: Backend) -> Tensor:
        (cache,), outs = ops.caches(heads, 1, 5), []
        gains = _put(ops, 1 + _noise(1, normed) / 4) if heads.norm else None
        for index, spans in enumerate(steps):
            rows = sum(span.count for span in spans)
            angles = _noise(rows, heads.pairs)
            batch = ops.batch(heads, spans, np.stack([np.cos(angles), np.sin(angles)], axis=1))
            qkv = _put(ops, _noise(rows, normed + heads.keys * heads.size))
            sinks = _put(ops, _noise(1, heads.queries)) if index < 2 else None
            outs.append(ops.buffer(rows, heads.queries * heads.size, True))
            ops.attend(qkv, cache, batch, outs[-1], gains, sinks)
        return torch.cat(outs)

    return _both(run, ops, exact)


def recur(ops: Backend, exact: Backend, delta: Delta) -> float:
    """A sequence moves on from a snapshot, and another is restored from it."""
    steps = (
        [Span(0, 18, state=2), Span(0, 1, state=1)],
        [Span(18, 2, state_from=2, state=0), Span(1, 1, state_from=1, state=1)],
        [Span(18, 1, state_from=2, state=2), Span(20, 1, state_from=0, state=0)],
    )
    convolution, rates = _noise(delta.taps, delta.channels), _noise(1, delta.values)
    numbers = (
        convolution,
        -abs(rates) / 4,
        _noise(1, delta.values, 1),
        _noise(1, delta.value_size),
    )

    def run(ops: Backend) -> Tensor:
        (states,), outs = ops.states(delta, 1, 3), []
        weights = DeltaWeights(*(_put(ops, values) for values in numbers))
        for spans in steps:
            rows = sum(span.count for span in spans)
            x, sequences = _put(ops, _noise(rows, delta.width)), ops.sequences(delta, spans)
            outs.append(ops.buffer(rows, delta.values * delta.value_size, True))
            ops.recur(x, weights, states, sequences, outs[-1])
        return torch.cat(outs)

    return _both(run, ops, exact)


def sample(ops: Backend, choose: Choose, rule: Callable[[Array, Draw], int | None]) -> float:
    """The share of some draws that differ from the host's `rule`."""
    ids, ones = np.arange(0, 3000, 7), np.ones(429, np.float32)
    plain = Draw(0, 0, 1.0, 0, 1.0, 0.0)
    kinds = (
        plain,
        plain._replace(temperature=0),
        plain._replace(top_k=5),
        plain._replace(temperature=0.3, top_p=0.5),
        plain._replace(min_p=0.3),
        plain._replace(ids=ids, scales=2 * ones, shifts=5 * ones),
        plain._replace(mask=b"\x12" * 375),
    )
    draws = [draw._replace(row=row, key=(1 << 64) // (row + 2)) for row, draw in enumerate(kinds)]
    logits = np.random.default_rng(0).standard_normal((len(draws), 3000), np.float32)
    found = choose(_put(ops, logits), draws)
    return float(np.mean([found[draw.row] != rule(logits[draw.row], draw) for draw in draws]))
