"""A model described without reference to its file format.

Tensors go by our own names: "embedding", "norm", "head", and "N.slot" for layer N. A model with
tied embeddings lists the same stored tensor under both "embedding" and "head".
"""

from dataclasses import dataclass

DENSE_KINDS = ("F32", "F16", "BF16")
KINDS = (*DENSE_KINDS, "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q6_K")

Shape = tuple[int, ...]


class CheckpointError(Exception):
    """The model cannot be served. The message says why, for the user."""


@dataclass(frozen=True)
class Spec:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_epsilon: float
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    rope_interleaved: bool
    attention_bias: bool
    mlp_bias: bool

    def slots(self) -> dict[str, Shape]:
        """The tensors of one layer."""
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        attention = {
            "query": (queries, self.hidden),
            "key": (keys, self.hidden),
            "value": (keys, self.hidden),
            "output": (self.hidden, queries),
        }
        mlp = {
            "gate": (self.intermediate, self.hidden),
            "up": (self.intermediate, self.hidden),
            "down": (self.hidden, self.intermediate),
        }
        biased = (attention if self.attention_bias else {}) | (mlp if self.mlp_bias else {})
        biases = {f"{slot}.bias": shape[:1] for slot, shape in biased.items()}
        norms = {"before_attention": (self.hidden,), "before_mlp": (self.hidden,)}
        return {**attention, **mlp, **biases, **norms}

    def shapes(self, layers: range) -> dict[str, Shape]:
        """The tensors that a stage holding `layers` needs."""
        slots = self.slots()
        shapes = {f"{layer}.{slot}": shape for layer in layers for slot, shape in slots.items()}
        if layers.start == 0:
            shapes["embedding"] = (self.vocabulary, self.hidden)
        if layers.stop == self.layers:
            shapes |= {"norm": (self.hidden,), "head": (self.vocabulary, self.hidden)}
        return shapes


@dataclass(frozen=True)
class Tensor:
    """Where a tensor's bytes lie."""

    kind: str
    shape: Shape
    path: str
    offset: int
    size: int


@dataclass(frozen=True)
class Contents:
    """What a format's reader finds, with the tensors under that format's own names."""

    spec: Spec
    tensors: dict[str, Tensor]
    names: dict[str, str]  # ours to theirs
    stop_ids: tuple[int, ...]
    sampling: dict[str, float]  # the model's own defaults
