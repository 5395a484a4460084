"""A model described without reference to its family.

Tensors go by our own names: "embedding", "norm", "head", and "N.slot" for layer N. A model with
tied embeddings lists the same stored tensor under both "embedding" and "head". A matrix that is
made of several stored tensors has companions, such as "NAME:scales".
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

DENSE_KINDS = ("F32", "F16", "BF16")
MOST_TENSORS = 500_000  # so that a stage's list of them fits in one frame
# Slots that a checkpoint may store as one matrix, each one's rows after the last one's.
JOINS = {
    "qkv": ("query", "key", "value"),
    "gate_up": ("gate", "up"),
    "experts.gate_up": ("experts.gate", "experts.up"),
    "delta.qkv_z": ("delta.qkv", "delta.z"),
    "delta.beta_step": ("delta.beta", "delta.step"),
}

Shape = tuple[int, ...]
LayerKind = Literal["full", "window", "recurrent"]
Progress = Callable[[str, int, int], None]  # what is happening, bytes done, bytes in all


class CheckpointError(Exception):
    """The model cannot be served. The message says why, for the user."""


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...] = ()  # one for each pair that turns
    scale: float = 1


@dataclass(frozen=True)
class Experts:
    layers: tuple[int, ...]  # the others have a plain MLP
    count: int
    active: int
    intermediate: int
    normalize: bool
    shared: int = 0  # the width of an expert that every token uses


@dataclass(frozen=True)
class Recurrence:
    """Gated DeltaNet."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.values

    @property
    def state_bytes(self) -> int:
        """One slot of one layer."""
        return 4 * (self.values * self.key_size + (self.taps - 1) * self.channels)


@dataclass(frozen=True)
class Storage:
    """How a checkpoint arranges what the block needs. Loading undoes or follows it."""

    joined: tuple[str, ...] = ()  # keys of JOINS
    experts_apart: bool = False  # slots "experts.gate.0" and so on, not one with an expert axis
    experts_alternate: bool = False  # joined, gate and up take turns row by row
    experts_transposed: bool = False  # unquantised, they lie [expert, input, output]
    gain_offset: float = 0  # added to the stored gains of norms
    rope_interleaved: bool = False
    values_tiled: bool = False  # the order of DeltaNet's value heads
    rate_is_log: bool = True  # DeltaNet's rate is stored as log(-rate)

    def transposes(self, name: str, shape: Shape, kind: str) -> bool:
        stack = is_expert(name) and len(shape) == 3
        return self.experts_transposed and stack and kind in DENSE_KINDS


@dataclass(frozen=True)
class Spec:
    kinds: tuple[LayerKind, ...]  # of each layer
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_epsilon: float
    rope: Rope
    window_rope: Rope | None = None  # if windowed layers have their own
    short_rope: tuple[int, Rope] | None = None  # longrope's table for a context up to that length
    without_rope: tuple[int, ...] = ()  # layers
    window: int = 0
    attention_scale: float | None = None
    qk_norm: Literal["", "head", "whole"] = ""
    sinks: bool = False
    attention_gate: bool = False  # each head's rows in "query" are followed by its gate's
    norms_before: bool = True  # each sublayer
    norms_after: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False  # of the router and the experts too
    activation: Literal["silu", "gelu", "clamped"] = "silu"
    activation_alpha: float = 1
    activation_limit: float = 0
    embedding_scale: float = 1
    experts: Experts | None = None
    recurrence: Recurrence | None = None
    storage: Storage = field(default_factory=Storage)

    @property
    def layers(self) -> int:
        return len(self.kinds)

    def within(self, context: int) -> "Spec":
        """The model as loaded for that context. Its rope never depends on a request."""
        if self.short_rope and context <= self.short_rope[0]:
            return replace(self, rope=self.short_rope[1])
        return self

    def rope_of(self, layer: int) -> Rope:
        if layer in self.without_rope:
            return Rope()
        return (self.kinds[layer] == "window" and self.window_rope) or self.rope

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None

    def share_used(self, name: str) -> float:
        """How much of a tensor one token computes with."""
        return self.experts.active / self.experts.count if self.experts and is_expert(name) else 1

    def widths(self) -> dict[str, int]:
        """The float32 numbers that each of a stage's buffers holds for a row. Some hold none."""
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        experts, net = self.experts, self.recurrence
        dense = not experts or len(experts.layers) < self.layers
        shared = experts.shared if experts else 0
        return {
            "hidden": self.hidden,
            "normed": self.hidden,
            "qkv": queries + 2 * keys,
            "mixed": queries,
            "mixed_gate": queries * self.attention_gate,
            "gate_up": 2 * self.intermediate * dense,
            "gated": self.intermediate * dense,
            "result": self.hidden * self.norms_after,
            "scores": experts.count if experts else 0,
            "shared_gate_up": 2 * shared,
            "shared_gated": shared,
            "shared_score": min(shared, 1),
            "projected": net.channels + net.values + 2 * net.value_heads if net else 0,
            "recalled": net.values if net else 0,
        }

    def parts(self, layer: int) -> dict[str, Shape]:
        """What the block needs for one layer."""
        mixer = _recurrence(self) if self.kinds[layer] == "recurrent" else _attention(self)
        places = ["before"] * self.norms_before + ["after"] * self.norms_after
        norms = {f"{p}_{part}": (self.hidden,) for p in places for part in ("attention", "mlp")}
        return mixer | _mlp(self, self.experts_of(layer)) | norms

    def slots(self, layer: int) -> dict[str, Shape]:
        """The same as the checkpoint stores it."""
        slots = self.parts(layer)
        for name, suffix in product(self.storage.joined, ("", ".bias")):
            if JOINS[name][0] + suffix in slots:
                shapes = [list(slots.pop(part + suffix)) for part in JOINS[name]]
                axis = -1 if suffix else -2
                shapes[0][axis] = sum(shape[axis] for shape in shapes)
                slots[name + suffix] = tuple(shapes[0])
        if self.storage.experts_apart:
            for name in [name for name in slots if name.startswith("experts.")]:
                shape = slots.pop(name)
                slots |= {f"{name}.{expert}": shape[1:] for expert in range(shape[0])}
        return slots

    def shapes(self, layers: range) -> dict[str, Shape]:
        """The tensors that a stage holding `layers` needs, but for companions."""
        shapes = {f"{n}.{slot}": shape for n in layers for slot, shape in self.slots(n).items()}
        if layers.start == 0:
            shapes["embedding"] = (self.vocabulary, self.hidden)
        if layers.stop == self.layers:
            shapes |= {"norm": (self.hidden,), "head": (self.vocabulary, self.hidden)}
        return shapes


def _biases(matrices: dict[str, Shape], present: bool) -> dict[str, Shape]:
    return {f"{slot}.bias": shape[:-1] for slot, shape in matrices.items() if present}


def _attention(spec: Spec) -> dict[str, Shape]:
    queries, keys = spec.heads * spec.head_size, spec.key_heads * spec.head_size
    rows = {"query": queries * (1 + spec.attention_gate), "key": keys, "value": keys}
    qkv: dict[str, Shape] = {slot: (count, spec.hidden) for slot, count in rows.items()}
    output: dict[str, Shape] = {"output": (spec.hidden, queries)}
    slots = qkv | output | _biases(qkv, spec.qkv_bias) | _biases(output, spec.output_bias)
    if spec.qk_norm:
        sizes = (queries, keys) if spec.qk_norm == "whole" else (spec.head_size,) * 2
        slots |= {"query_norm": sizes[:1], "key_norm": sizes[1:]}
    return slots | ({"sinks": (spec.heads,)} if spec.sinks else {})


def _recurrence(spec: Spec) -> dict[str, Shape]:
    net = spec.recurrence
    assert net
    return {
        "delta.qkv": (net.channels, spec.hidden),
        "delta.z": (net.values, spec.hidden),
        "delta.beta": (net.value_heads, spec.hidden),
        "delta.step": (net.value_heads, spec.hidden),
        "delta.convolution": (net.channels, net.taps),
        "delta.rate": (net.value_heads,),
        "delta.step_bias": (net.value_heads,),
        "delta.norm": (net.value_size,),
        "delta.output": (spec.hidden, net.values),
    }


def _mlp(spec: Spec, experts: Experts | None) -> dict[str, Shape]:
    def three(prefix: str, width: int, *count: int) -> dict[str, Shape]:
        wide, narrow = (*count, width, spec.hidden), (*count, spec.hidden, width)
        return {f"{prefix}gate": wide, f"{prefix}up": wide, f"{prefix}down": narrow}

    if experts:
        slots = three("experts.", experts.intermediate, experts.count)
        slots["router"] = (experts.count, spec.hidden)
        if experts.shared:
            slots |= three("shared.", experts.shared) | {"shared.score": (1, spec.hidden)}
    else:
        slots = three("", spec.intermediate)
    return slots | _biases(slots, spec.mlp_bias)


def is_expert(name: str) -> bool:
    return ".experts." in name


def is_matrix(name: str, shape: Shape) -> bool:
    """Whether a back end loads it as packed weights. The rest is small, and becomes float32."""
    return len(shape) > 1 and not name.endswith((".bias", ".convolution"))


def layer_of(name: str) -> int | None:
    head = name.partition(".")[0]
    return int(head) if head.isdigit() else None


@dataclass(frozen=True)
class Tensor:
    """Where a tensor's bytes lie."""

    kind: str
    shape: Shape
    path: str
    offset: int
    size: int
    transposed: bool = False  # the bytes lie with the last two axes of `shape` swapped


@dataclass(frozen=True)
class Contents:
    """What a format's reader finds."""

    spec: Spec
    tensors: dict[str, Tensor]
    stop_ids: tuple[int, ...]
    sampling: dict[str, float]  # the model's own defaults
