"""Routed experts, grouped by expert so that each one's weights are read once a step.

A *pair* is a row and one of its experts. Pairs are sorted by expert, and so an expert's operands
lie together. A thread owns columns of the output and adds the experts in the order of their
numbers: a row's result depends neither on the other rows nor on the threads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import prange

from cake.kernels.backend import Mixture, Weight
from cake.kernels.cpu.blocks import PANEL, WORD
from cake.kernels.cpu.jit import (
    LINE,
    address_of,
    driver,
    exp,
    floats,
    inner,
    integers,
    invoke,
    ordered,
    pointer,
    signed,
)
from cake.kernels.cpu.linear import LEAD, Panels, claim, deal
from cake.kernels.cpu.panel import add_line, copy_line
from cake.kernels.cpu.rowwise import ACTIVATIONS, SERIAL_ROWS, activate
from cake.kernels.formats import Array

_ROUTE, _GATHER, _WIDEN, _PREPARE, _NARROW = range(5)
_STRIP = 8  # the most panels of `down` that use an expert's operands while the cache has them

_MODEL = ("count", "active", "normalize", "activation", "hidden", "inputs", "inner")
_CALL = ("rows", "x", "scores", "out", "threads", "used")
# Where each table lies in the scratch memory: see `_lay_out`.
_PLACES = ("counters", "own", "choices", "shares", "slots", "order", "firsts", "ends")
_OPERANDS = ("for_gate", "for_up", "gated", "for_down")
_STEP = np.dtype(
    [(name, np.int64) for name in _MODEL + _CALL + _PLACES + _OPERANDS]
    + [("alpha", np.float32), ("limit", np.float32)]
)


class Experts:
    def __init__(
        self, mixture: Mixture, load: Callable[[Sequence[Weight], Array | None], Panels]
    ) -> None:
        def each(weight: Weight) -> list[Weight]:
            rows = weight.outputs // mixture.count
            return [weight.part(expert * rows, rows) for expert in range(mixture.count)]

        both = mixture.gate_up_bias
        biases = (*((None, None) if both is None else np.hsplit(both, 2)), mixture.down_bias)
        stored = zip((mixture.gate, mixture.up, mixture.down), biases, strict=True)
        self._parts = gate, up, down = [load(each(weight), bias) for weight, bias in stored]
        self.matrices = np.concatenate([part.description for part in self._parts])
        self.count, self.hidden, self.inputs = mixture.count, gate.inputs, gate.padded
        how, self.step = mixture.activation, np.zeros(1, _STEP)
        model = (mixture.count, mixture.active, mixture.normalize, ACTIVATIONS[how.name])
        self.step[list(_MODEL)] = (*model, gate.inputs, gate.padded, down.padded)
        self.step["alpha"], self.step["limit"] = how.alpha, how.limit
        pair = 28 + gate.stride + up.stride + 4 * down.padded + down.stride
        self._row_bytes = mixture.active * pair

    def scratch_bytes(self, rows: int, threads: int) -> int:
        tables = 24 * self.count + (threads + len(_PLACES + _OPERANDS)) * LINE
        return tables + rows * (self._row_bytes + threads * 3 * WORD)


@inner
def _after(address: int, size: int) -> int:
    return address + (size + LINE - 1) // LINE * LINE


@inner
def _lay_out(s: Any, gate: Any, up: Any, scratch: int) -> None:
    pairs = s.rows * s.active
    s.counters = scratch
    s.own = _after(s.counters, s.threads * LINE)  # [thread, (gate, up, gated), row, PANEL]
    s.choices = _after(s.own, s.threads * 3 * s.rows * WORD)  # [row, rank] -> expert
    s.shares = _after(s.choices, 8 * pairs)  # [row, rank], float32
    s.slots = _after(s.shares, 4 * pairs)  # [pair] -> row, row * active + rank
    s.order = _after(s.slots, 16 * pairs)  # the experts in use
    s.firsts = _after(s.order, 8 * s.count)  # [expert] -> its first pair
    s.ends = _after(s.firsts, 8 * s.count)
    s.for_gate = _after(s.ends, 8 * s.count)
    s.for_up = s.for_gate + (pairs * gate.stride if up.prepare != gate.prepare else 0)
    s.gated = s.for_up + pairs * up.stride
    s.for_down = s.gated + 4 * pairs * s.inner


@driver
def mix(
    x: Array, scores: Array, out: Array, steps: Array, matrices: Array, scratch: Array, threads: int
) -> None:
    s = steps[0]
    s.rows, s.threads = len(x), threads
    s.x, s.scores, s.out = address_of(x), address_of(scores), address_of(out)
    _lay_out(s, matrices[0], matrices[1], address_of(scratch))
    for phase in range(5):
        tasks = _tasks(steps[0], phase)
        team = threads if phase in (_WIDEN, _NARROW) or len(x) >= SERIAL_ROWS else 1
        deal(steps[0].counters, team, tasks)
        if team == 1:
            _work(steps[0], matrices[0], matrices[1], matrices[2], phase, 0, team, tasks)
        else:
            for thread in prange(team):
                _work(
                    steps[0],
                    matrices[0],
                    matrices[1],
                    matrices[2],
                    phase,
                    signed(thread),
                    team,
                    tasks,
                )


@inner
def _tasks(s: Any, phase: int) -> Any:
    if phase == _GATHER:
        _sort(s)
    if phase == _WIDEN:
        return s.used * (s.inner // PANEL)
    if phase == _NARROW:
        return (s.inputs // PANEL + _strip(s) - 1) // _strip(s)
    return s.rows


@inner
def _strip(s: Any) -> Any:
    return max(1, min(_STRIP, s.inputs // PANEL // (4 * s.threads)))


@inner
def _work(
    s: Any, gate: Any, up: Any, down: Any, phase: int, thread: int, team: int, tasks: int
) -> None:
    own = s.own + thread * 3 * s.rows * WORD
    for _ in range(tasks):
        task = claim(s.counters, thread, team, tasks)
        if task < 0:
            break
        if phase == _ROUTE:
            _route(s, task)
        elif phase == _GATHER:
            _gather(s, gate, s.for_gate, task)
            if s.for_up != s.for_gate:
                _gather(s, up, s.for_up, task)
        elif phase == _WIDEN:
            _widen(s, gate, up, task, own)
        elif phase == _PREPARE:
            for pair in range(task * s.active, (task + 1) * s.active):
                source, target = s.gated + 4 * pair * s.inner, s.for_down + pair * down.stride
                invoke(down.prepare, (source, target, s.inner))
        else:
            _narrow(s, down, task, own)


@inner
def _route(s: Any, row: int) -> None:
    """Compares bits, so that even NaN scores choose experts that exist."""
    address, chosen = s.scores + 4 * row * s.count, integers(s.choices + 8 * row * s.active)
    scores, bits = floats(address), pointer(address, np.int32)
    for expert in range(s.count):
        rank = min(expert, s.active)
        while rank and ordered(bits[chosen[rank - 1]]) < ordered(bits[expert]):
            if rank < s.active:
                chosen[rank] = chosen[rank - 1]
            rank -= 1
        if rank < s.active:
            chosen[rank] = expert
    shares, peak, total = floats(s.shares + 4 * row * s.active), scores[chosen[0]], np.float32(0)
    for rank in range(s.active):
        shares[rank] = exp(scores[chosen[rank]] - peak)
        total += shares[rank]
    if not s.normalize:
        total = np.float32(0)
        for expert in range(s.count):
            total += exp(scores[expert] - peak)
    for rank in range(s.active):
        shares[rank] /= total


@inner
def _sort(s: Any) -> None:
    """Number the pairs. From here on `choices` holds each one's number, and not its expert."""
    choices, firsts, ends = integers(s.choices), integers(s.firsts), integers(s.ends)
    for expert in range(s.count):
        ends[expert] = 0
    for slot in range(s.rows * s.active):
        ends[choices[slot]] += 1
    s.used = pairs = 0
    for expert in range(s.count):
        if ends[expert]:
            integers(s.order)[s.used] = expert
            s.used += 1
        firsts[expert], ends[expert], pairs = pairs, pairs, pairs + ends[expert]
    for slot in range(s.rows * s.active):
        expert = choices[slot]
        choices[slot], entry = ends[expert], integers(s.slots + 16 * ends[expert])
        entry[0], entry[1] = slot // s.active, slot
        ends[expert] += 1


@inner
def _gather(s: Any, matrix: Any, operands: int, row: int) -> None:
    pairs = integers(s.choices + 8 * row * s.active)
    first = operands + pairs[0] * matrix.stride
    invoke(matrix.prepare, (s.x + 4 * row * s.inputs, first, s.inputs))
    for rank in range(1, s.active):
        source, target = integers(first), integers(operands + pairs[rank] * matrix.stride)
        for word in range(matrix.stride // 8):
            target[word] = source[word]


@inner
def _multiply(
    s: Any, matrix: Any, expert: int, panel: int, following: int, operands: int, y: int
) -> None:
    """One panel times an expert's operands, as [pair, PANEL]. `following` is prefetched."""
    first = integers(s.firsts)[expert]
    count, w = integers(s.ends)[expert] - first, matrix.data + panel * matrix.size
    ahead = matrix.data + following * matrix.size
    if following == panel + 1 and count <= matrix.at_once and matrix.size > 2 * LEAD:
        ahead = w + LEAD
    if matrix.bias:
        for pair in range(count):
            copy_line(y + pair * WORD, matrix.bias + panel * WORD)
    x = operands + first * matrix.stride
    invoke(
        matrix.multiply, (w, matrix.inputs, x, matrix.stride, y, WORD, count, matrix.bias, ahead)
    )


@inner
def _widen(s: Any, gate: Any, up: Any, task: int, own: int) -> None:
    panels, order = s.inner // PANEL, integers(s.order)
    index, part = divmod(task, panels)
    expert, ups, gated = order[index], own + s.rows * WORD, own + 2 * s.rows * WORD
    panel = expert * panels + part
    following = panel + 1 if part + 1 < panels else order[min(index + 1, s.used - 1)] * panels
    _multiply(s, gate, expert, panel, following, s.for_gate, own)
    _multiply(s, up, expert, panel, following, s.for_up, ups)
    first = integers(s.firsts)[expert]
    count = integers(s.ends)[expert] - first
    activate(s.activation, s.alpha, s.limit, floats(own), floats(ups), floats(gated), count * PANEL)
    for pair in range(count):
        copy_line(s.gated + 4 * (first + pair) * s.inner + part * WORD, gated + pair * WORD)


@inner
def _narrow(s: Any, down: Any, task: int, own: int) -> None:
    panels, order, start = s.inputs // PANEL, integers(s.order), task * _strip(s)
    stop = min(start + _strip(s), panels)
    for index in range(s.used):
        expert = order[index]
        then = order[index + 1] * panels + start if index + 1 < s.used else order[0] * panels + stop
        first = integers(s.firsts)[expert]
        for part in range(start, stop):
            panel = expert * panels + part
            _multiply(
                s, down, expert, panel, panel + 1 if part + 1 < stop else then, s.for_down, own
            )
            valid = s.hidden - part * PANEL
            for pair in range(first, integers(s.ends)[expert]):
                slot, result = integers(s.slots + 16 * pair), own + (pair - first) * WORD
                out, share = s.out + 4 * slot[0] * s.hidden + part * WORD, floats(s.shares)[slot[1]]
                if valid >= PANEL:
                    add_line(out, result, share)
                else:
                    for lane in range(valid):
                        floats(out)[lane] += share * floats(result)[lane]
