"""The one decoder block, written in a back end's operations."""

from typing import Any, NamedTuple

from cake.checkpoint.spec import Spec
from cake.kernels.backend import Backend, Buffer
from cake.model.weights import Weights


class Work(NamedTuple):
    """The buffers that all of a stage's blocks share, each [row, width]."""

    hidden: Buffer
    normed: Buffer
    qkv: Buffer
    mixed: Buffer
    gate_up: Buffer
    gated: Buffer

    @classmethod
    def allocate(cls, ops: Backend, spec: Spec, rows: int) -> "Work":
        queries, keys = spec.heads * spec.head_size, spec.key_heads * spec.head_size
        attention, mlp = (queries + 2 * keys, queries), (2 * spec.intermediate, spec.intermediate)
        widths = (spec.hidden, spec.hidden, *attention, *mlp)
        return cls(*(ops.buffer(rows, width) for width in widths))

    def first(self, rows: int) -> "Work":
        return Work(*(buffer[:rows] for buffer in self))


class Linear:
    """Projections that share an input, with their biases if they have any."""

    def __init__(self, ops: Backend, weights: Weights, layer: int, *slots: str) -> None:
        names = [f"{layer}.{slot}" for slot in slots]
        biases = [f"{name}.bias" for name in names]
        self._ops, self._matrix = ops, weights.matrix(*names)
        self._bias = weights.vector(*biases) if biases[0] in weights else None

    def __call__(self, x: Buffer, out: Buffer, add: bool = False) -> None:
        self._ops.linear(x, self._matrix, out, add)
        if self._bias is not None:
            out += self._bias


class Block:
    def __init__(self, ops: Backend, spec: Spec, weights: Weights, layer: int, cache: Any) -> None:
        self._ops, self._epsilon, self._cache = ops, spec.norm_epsilon, cache
        self._before_attention = weights.vector(f"{layer}.before_attention")
        self._qkv = Linear(ops, weights, layer, "query", "key", "value")
        self._output = Linear(ops, weights, layer, "output")
        self._before_mlp = weights.vector(f"{layer}.before_mlp")
        self._gate_up = Linear(ops, weights, layer, "gate", "up")
        self._down = Linear(ops, weights, layer, "down")

    def forward(self, work: Work, batch: Any) -> None:
        """Update `work.hidden` in place."""
        ops, (hidden, normed, qkv, mixed, gate_up, gated) = self._ops, work
        ops.norm(hidden, self._before_attention, self._epsilon, normed)
        self._qkv(normed, qkv)
        ops.attend(qkv, self._cache, batch, mixed)
        self._output(mixed, hidden, add=True)

        ops.norm(hidden, self._before_mlp, self._epsilon, normed)
        self._gate_up(normed, gate_up)
        ops.gate(gate_up, gated)
        self._down(gated, hidden, add=True)
