"""The one decoder block, written in a back end's operations.

A block is two sublayers. Each maps its input to a result that it adds to `out` or leaves there.
A forward only calls the back end, on buffers made at load, so that a back end may replay it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from cake.checkpoint.spec import Experts, Spec
from cake.kernels.backend import Activation, Backend, Buffer, Delta, DeltaWeights, Heads, Mixture
from cake.model.weights import Layer, every

Work = Mapping[str, Buffer]  # the buffers that a stage's blocks share, named as in Spec.widths

OPERANDS = ("normed", "mixed", "gated", "shared_gated", "recalled")  # which only feed products


def mixer_of(spec: Spec, layer: int) -> Heads | Delta:
    """Layers with equal descriptions share one prepared step."""
    if spec.kinds[layer] == "recurrent":
        assert spec.recurrence
        net, tiled = spec.recurrence, spec.storage.values_tiled
        sizes = net.key_heads, net.value_heads, net.key_size, net.value_size
        return Delta(*sizes, net.taps, tiled, spec.norm_epsilon)
    return Heads(
        spec.heads,
        spec.key_heads,
        spec.head_size,
        spec.storage.rope_interleaved,
        unturned=spec.head_size - 2 * len(spec.rope_of(layer).frequencies),
        window=spec.window if spec.kinds[layer] == "window" else 0,
        scale=spec.attention_scale,
        norm=spec.qk_norm,
        epsilon=spec.norm_epsilon if spec.qk_norm else 0,
    )


def _activation(spec: Spec) -> Activation:
    return Activation(spec.activation, spec.activation_alpha, spec.activation_limit)


class Sublayer(Protocol):
    def forward(self, x: Buffer, work: Work, step: Any, out: Buffer, add: bool) -> None: ...


class Attention:
    def __init__(self, ops: Backend, spec: Spec, layer: Layer, cache: Any) -> None:
        self._ops, self._cache, self._gate = ops, cache, None
        query, size = layer.pair("query"), spec.head_size
        if spec.attention_gate:
            matrix, bias = query
            query, gate = (
                (every(matrix, 2 * size, first, size), bias and every(bias, 2 * size, first, size))
                for first in (0, size)
            )
            self._gate = layer.matrix(gate)
        self._qkv, self._output = layer.matrix(query, "key", "value"), layer.matrix("output")
        self._extras = {"sinks": layer.buffer(layer.numbers("sinks"))} if spec.sinks else {}
        if spec.qk_norm:
            heads = {"query_norm": spec.heads, "key_norm": spec.key_heads}
            gains = [np.resize(layer.gain(part), count * size) for part, count in heads.items()]
            self._extras["gains"] = layer.buffer(np.concatenate(gains))

    def forward(self, x: Buffer, work: Work, step: Any, out: Buffer, add: bool) -> None:
        ops, qkv, mixed = self._ops, work["qkv"], work["mixed"]
        ops.linear(x, self._qkv, qkv)
        ops.attend(qkv, self._cache, step, mixed, **self._extras)
        if self._gate is not None:
            ops.linear(x, self._gate, work["mixed_gate"])
            ops.damp(mixed, work["mixed_gate"])
        ops.linear(mixed, self._output, out, add)


class DeltaNet:
    def __init__(self, ops: Backend, spec: Spec, layer: Layer, states: Any) -> None:
        self._ops, self._states = ops, states
        self._input = layer.matrix("delta.qkv", "delta.z", "delta.beta", "delta.step")
        self._output = layer.matrix("delta.output")
        rate = layer.numbers("delta.rate")
        self._weights = DeltaWeights(
            layer.buffer(layer.numbers("delta.convolution").T.copy()),
            layer.buffer(-np.exp(rate) if spec.storage.rate_is_log else rate),
            layer.buffer(layer.numbers("delta.step_bias")),
            layer.buffer(layer.numbers("delta.norm")),
        )

    def forward(self, x: Buffer, work: Work, step: Any, out: Buffer, add: bool) -> None:
        ops, projected, recalled = self._ops, work["projected"], work["recalled"]
        ops.linear(x, self._input, projected)
        ops.recur(projected, self._weights, self._states, step, recalled)
        ops.linear(recalled, self._output, out, add)


class Mlp:
    def __init__(self, ops: Backend, spec: Spec, layer: Layer) -> None:
        self._ops, self._activation = ops, _activation(spec)
        self._gate_up, self._down = layer.matrix("gate", "up"), layer.matrix("down")

    def forward(self, x: Buffer, work: Work, step: Any, out: Buffer, add: bool) -> None:
        ops, gate_up, gated = self._ops, work["gate_up"], work["gated"]
        ops.linear(x, self._gate_up, gate_up)
        ops.gate(gate_up, gated, self._activation)
        ops.linear(gated, self._down, out, add)


class RoutedMlp:
    def __init__(self, ops: Backend, spec: Spec, layer: Layer, experts: Experts) -> None:
        assert spec.norms_before, "mix reads its input while it adds to the residual"
        self._ops, self._activation = ops, _activation(spec)
        self._router = layer.matrix("router")
        routing = experts.count, experts.active, experts.normalize, self._activation
        gate, up, down = (layer.weight(f"experts.{part}") for part in ("gate", "up", "down"))
        gate_up_bias = down_bias = None
        if spec.mlp_bias:
            gate_up_bias = np.hstack([layer.numbers(f"experts.{p}.bias") for p in ("gate", "up")])
            down_bias = layer.numbers("experts.down.bias")
        self._experts = ops.experts(Mixture(*routing, gate, up, down, gate_up_bias, down_bias))
        shared = (("shared.gate", "shared.up"), ("shared.score",), ("shared.down",))
        self._shared = [layer.matrix(*parts) for parts in shared if experts.shared]

    def forward(self, x: Buffer, work: Work, step: Any, out: Buffer, add: bool) -> None:
        assert add
        ops = self._ops
        ops.linear(x, self._router, work["scores"])
        ops.mix(x, work["scores"], self._experts, out)
        if self._shared:
            (gate_up, score, down), gated = self._shared, work["shared_gated"]
            ops.linear(x, gate_up, work["shared_gate_up"])
            ops.gate(work["shared_gate_up"], gated, self._activation)
            ops.linear(x, score, work["shared_score"])
            ops.damp(gated, work["shared_score"])
            ops.linear(gated, down, out, add=True)


class _Normed(NamedTuple):
    before: Buffer | None
    sublayer: Sublayer
    after: Buffer | None


class Block:
    def __init__(self, ops: Backend, spec: Spec, layer: Layer, index: int, memory: Any) -> None:
        """`memory` is the layer's KV pages or its recurrent states."""

        def gain(part: str) -> Buffer | None:
            return layer.buffer(layer.gain(part)) if part in layer else None

        self._ops, self._epsilon = ops, spec.norm_epsilon
        mixer = DeltaNet if spec.kinds[index] == "recurrent" else Attention
        experts = spec.experts_of(index)
        mlp = RoutedMlp(ops, spec, layer, experts) if experts else Mlp(ops, spec, layer)
        sublayers: dict[str, Sublayer] = {"attention": mixer(ops, spec, layer, memory), "mlp": mlp}
        self._sublayers = [
            _Normed(gain(f"before_{name}"), sublayer, gain(f"after_{name}"))
            for name, sublayer in sublayers.items()
        ]

    def forward(self, work: Work, step: Any) -> None:
        """Update `work["hidden"]` in place."""
        ops, hidden = self._ops, work["hidden"]
        for before, sublayer, after in self._sublayers:
            x = hidden if before is None else work["normed"]
            if before is not None:
                ops.norm(hidden, before, self._epsilon, x)
            if after is None:
                sublayer.forward(x, work, step, hidden, True)
            else:
                sublayer.forward(x, work, step, work["result"], False)
                ops.norm(work["result"], after, self._epsilon, hidden, add=True)
