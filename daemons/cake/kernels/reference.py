"""Every operation in plain torch. It runs on any device and defines the right answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cake.kernels.backend import (
    PAGE,
    SILU,
    Activation,
    Delta,
    DeltaWeights,
    Heads,
    Mixture,
    Rows,
    Weight,
)
from cake.kernels.formats import LAYOUTS, Array, Blocks

DENSE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_UNPACKED_AT_ONCE = 1 << 24  # weights
_SCORES_AT_ONCE = 1 << 23


class Matrix:
    """Weights in their stored precision. Quantised ones stay packed between uses."""

    def __init__(self, weight: Weight, device: torch.device) -> None:
        self.layout = LAYOUTS.get(weight.kind)
        self.outputs, self.inputs = weight.outputs, weight.inputs
        if self.layout is None:
            dtype = DENSE_TYPES[weight.kind]
            self.dense = torch.empty(self.outputs, self.inputs, dtype=dtype, device=device)
            for first, end in weight.chunks():
                self.dense[first:end] = torch.tensor(weight.read(first, end)).view(dtype)
            return
        shape = (self.outputs, self.inputs // self.layout.block)
        scale_type = getattr(torch, self.layout.scale_type)
        self.blocks = Blocks(
            torch.empty(self.layout.words, *shape, dtype=torch.int32, device=device),
            torch.empty(self.layout.scales, *shape, dtype=scale_type, device=device),
        )
        for first, end in weight.chunks():
            packed = self.layout.pack(weight.read(first, end))
            for whole, part in zip(self.blocks, packed, strict=True):
                whole[:, first:end] = torch.tensor(part.reshape(len(part), end - first, -1).copy())

    def rows(self, index: slice | Tensor) -> Tensor:
        if self.layout is None:
            return self.dense[index]
        blocks = Blocks(*(part[:, index].flatten(1) for part in self.blocks))
        weights: Tensor = self.layout.unpack(torch, blocks)
        return weights.reshape(-1, self.inputs)

    def product(self, x: Tensor, first: int = 0, outputs: int | None = None) -> Tensor:
        """With all the rows, or with `outputs` of them from `first` on."""
        step, end = max(1, _UNPACKED_AT_ONCE // self.inputs), first + (outputs or self.outputs)
        parts = (self.rows(slice(row, min(row + step, end))) for row in range(first, end, step))
        return torch.cat([functional.linear(x, part.to(x.dtype)) for part in parts], dim=1)


class Linear(NamedTuple):
    parts: list[Matrix]
    bias: Tensor | None


class Experts(NamedTuple):
    mixture: Mixture
    gate: Matrix
    up: Matrix
    down: Matrix
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class States(NamedTuple):
    memories: Tensor  # [slot, value head, key_size, value_size]
    tails: Tensor  # [slot, tap - 1, channel]


@dataclass(frozen=True)
class Batch:
    heads: Heads
    turns: Tensor
    spans: list[tuple[slice, int, Tensor]]  # its rows, its start, the KV slots of what it can see


@dataclass(frozen=True)
class Sequences:
    delta: Delta
    spans: Sequence[Rows]


class Reference:
    def __init__(self, device: str, dtype: str) -> None:
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)

    def buffer(self, rows: int, width: int, operand: bool = False) -> Tensor:
        return torch.empty(rows, width, device=self.device)

    def write(self, values: Array, out: Tensor) -> None:
        out.copy_(torch.tensor(values))

    def read(self, x: Tensor) -> Array:
        return x.cpu().numpy()

    def gather(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None:
        out.copy_(x[list(rows)])

    def _bias(self, values: Array | None) -> Tensor | None:
        return None if values is None else torch.tensor(values, device=self.device)

    def matrix(self, weights: Sequence[Weight], bias: Array | None = None) -> Linear:
        return Linear([Matrix(weight, self.device) for weight in weights], self._bias(bias))

    def experts(self, mixture: Mixture) -> Experts:
        gate, up, down = (Matrix(w, self.device) for w in (mixture.gate, mixture.up, mixture.down))
        biases = self._bias(mixture.gate_up_bias), self._bias(mixture.down_bias)
        return Experts(mixture, gate, up, down, *biases)

    def caches(self, heads: Heads, layers: int, pages: int) -> list[Tensor]:
        shape = (layers, pages * PAGE, 2, heads.keys, heads.size)
        return list(torch.empty(shape, dtype=self.dtype, device=self.device))

    def states(self, delta: Delta, layers: int, slots: int) -> list[States]:
        shapes = (delta.values, delta.key_size, delta.value_size), (delta.taps - 1, delta.channels)
        return [
            States(*(torch.empty(slots, *shape, device=self.device) for shape in shapes))
            for _ in range(layers)
        ]

    def batch(self, heads: Heads, spans: Sequence[Rows], turns: Array) -> Batch:
        described, row = [], 0
        for span in spans:
            seen = np.arange(heads.first_seen(span.start), span.start + span.count)
            slots = np.array(heads.table(span))[seen // PAGE] * PAGE + seen % PAGE
            rows = slice(row, row + span.count)
            described.append((rows, span.start, torch.tensor(slots, device=self.device)))
            row += span.count
        return Batch(heads, torch.tensor(turns, device=self.device), described)

    def sequences(self, delta: Delta, spans: Sequence[Rows]) -> Sequences:
        return Sequences(delta, spans)

    def run(self, blocks: Callable[[int], None], rows: int, hidden: Tensor) -> None:
        blocks(rows)

    def embed(self, table: Linear, ids: Sequence[int], out: Tensor) -> None:
        out.copy_(table.parts[0].rows(torch.tensor(ids, device=self.device)))

    def norm(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, add: bool = False) -> None:
        normed = functional.rms_norm(x.float(), x.shape[1:], gain[0], epsilon)
        out.copy_(out + normed if add else normed)

    def linear(self, x: Tensor, matrix: Linear, out: Tensor, add: bool = False) -> None:
        product = torch.cat([part.product(x.to(self.dtype)) for part in matrix.parts], dim=1)
        if matrix.bias is not None:
            product = product + matrix.bias
        out.copy_(out + product if add else product)

    def gate(self, x: Tensor, out: Tensor, activation: Activation = SILU) -> None:
        out.copy_(_gated(x, activation))

    def damp(self, x: Tensor, logits: Tensor) -> None:
        x.mul_(logits.sigmoid())

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: Batch,
        out: Tensor,
        gains: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        heads = batch.heads
        widths = [heads.queries * heads.size, heads.keys * heads.size]
        q, k, v = torch.split(qkv, [*widths, widths[1]], dim=1)
        if gains is not None:
            q_gain, k_gain = torch.split(gains, widths, dim=1)
            q, k = _head_norm(q, heads) * q_gain, _head_norm(k, heads) * k_gain
        q, k, v = (x.reshape(len(x), -1, heads.size) for x in (q, k, v))
        q = _rotate(q, batch).to(self.dtype)
        new = torch.stack([_rotate(k, batch), v], dim=1).to(self.dtype)
        for rows, _, slots in batch.spans:
            cache[slots[rows.start - rows.stop :]] = new[rows]
            out[rows] = _attend(heads, q[rows], cache[slots], sinks)

    def mix(self, x: Tensor, scores: Tensor, experts: Experts, out: Tensor) -> None:
        mixture, inner, hidden = experts.mixture, experts.down.inputs, out.shape[1]
        best, chosen = scores.topk(mixture.active, dim=1)
        shares = best.softmax(1) if mixture.normalize else scores.softmax(1).gather(1, chosen)
        for expert in sorted(set(chosen.flatten().tolist())):
            rows, places = torch.where(chosen == expert)
            inputs = x[rows].to(self.dtype)
            halves = [m.product(inputs, expert * inner, inner) for m in (experts.gate, experts.up)]
            gate_up = torch.cat(halves, dim=1).float()
            if experts.gate_up_bias is not None:
                gate_up += experts.gate_up_bias[expert]
            gated = _gated(gate_up, mixture.activation).to(self.dtype)
            result = experts.down.product(gated, expert * hidden, hidden).float()
            if experts.down_bias is not None:
                result += experts.down_bias[expert]
            out[rows] += result * shares[rows, places, None]

    def recur(
        self, x: Tensor, weights: DeltaWeights, states: States, sequences: Sequences, out: Tensor
    ) -> None:
        row = 0
        for span in sequences.spans:
            before = (part[span.state_from] for part in states)
            memory, tail = (
                part.clone() if span.start else torch.zeros_like(part) for part in before
            )
            rows = slice(row, row + span.count)
            out[rows] = _recur(sequences.delta, x[rows], weights, memory, tail)
            states.memories[span.state], states.tails[span.state] = memory, tail
            row += span.count


def _gated(x: Tensor, activation: Activation) -> Tensor:
    gate, up = x.chunk(2, dim=1)
    if activation.name == "clamped":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * (activation.alpha * gate).sigmoid() * (up + 1)
    if activation.name == "gelu":
        return functional.gelu(gate, approximate="tanh") * up
    return functional.silu(gate) * up


def _head_norm(x: Tensor, heads: Heads) -> Tensor:
    size = heads.size if heads.norm == "head" else x.shape[1]
    return functional.rms_norm(x.reshape(len(x), -1, size), [size], eps=heads.epsilon).flatten(1)


def _rotate(x: Tensor, batch: Batch) -> Tensor:
    cos, sin = batch.turns[:, None].unbind(2)
    pairs, axis = batch.heads.pairs, -1 if batch.heads.interleaved else -2
    turning, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = turning.reshape(*x.shape[:2], *((pairs, 2) if axis == -1 else (2, pairs))).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=axis).flatten(2)
    return torch.cat([turned, rest], dim=2)


def _attend(heads: Heads, q: Tensor, seen: Tensor, sinks: Tensor | None) -> Tensor:
    """The queries [row, head, size] belong to the last tokens of `seen`."""
    places, step = torch.arange(len(seen), device=q.device), _SCORES_AT_ONCE // heads.queries
    keys, values = seen.float().unbind(1)  # each [position, key head, size]
    q = q.float().reshape(len(q), heads.keys, -1, heads.size) * heads.score_scale
    rows, mixed = max(1, step // len(seen)), []
    for part, own in zip(torch.split(q, rows), torch.split(places[-len(q) :], rows), strict=True):
        behind = own[:, None, None] - places
        hidden = (behind < 0) | (behind >= (heads.window or len(seen)))
        scores = torch.einsum("rkgd,pkd->rkgp", part, keys).flatten(1, 2)
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, :, None].expand(len(part), -1, -1)], dim=2)
        shares = scores.softmax(2)[..., : len(seen)].reshape(*part.shape[:3], -1)
        mixed.append(torch.einsum("rkgp,pkd->rkgd", shares, values).flatten(1))
    return torch.cat(mixed)


def _recur(delta: Delta, x: Tensor, weights: DeltaWeights, memory: Tensor, tail: Tensor) -> Tensor:
    """One sequence's rows. Updates `memory` and `tail`."""
    rows, keys, values = len(x), delta.keys * delta.key_size, delta.values * delta.value_size
    qkv, z, b, a = torch.split(x, [delta.channels, values, delta.values, delta.values], dim=1)
    history = torch.cat([tail, qkv])
    tail.copy_(history[rows:])
    convolved = (history.unfold(0, delta.taps, 1) * weights.convolution.T).sum(2)
    q, k, v = torch.split(functional.silu(convolved), [keys, keys, values], dim=1)
    heads = torch.arange(delta.values, device=x.device)
    owners = heads % delta.keys if delta.tiled else heads // (delta.values // delta.keys)
    q, k = (part.reshape(rows, delta.keys, -1)[:, owners] for part in (q, k))
    q, k = (part * (part.square().sum(2, keepdim=True) + 1e-6).rsqrt() for part in (q, k))
    v, beta = v.reshape(rows, delta.values, -1), b.sigmoid()
    decay = (weights.rate * functional.softplus(a + weights.step_bias)).exp()
    recalled = torch.empty_like(v)
    for row in range(rows):
        memory *= decay[row, :, None, None]
        change = (v[row, :, None] - k[row, :, None] @ memory) * beta[row, :, None, None]
        memory += k[row, :, :, None] * change
        recalled[row] = (q[row, :, None] @ memory)[:, 0] * delta.key_size**-0.5
    normed = functional.rms_norm(recalled, [delta.value_size], weights.gain[0], delta.epsilon)
    return normed.flatten(1) * functional.silu(z)
