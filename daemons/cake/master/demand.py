"""From a checkpoint to what placement needs to know about it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import prod

from cake.checkpoint.compressed import held
from cake.checkpoint.spec import Spec, Tensor, is_matrix
from cake.cluster.costs import Demand, Part
from cake.wire.stages import PAGE_TOKENS

_SPARSE = 4  # experts for each active one


def _part(spec: Spec, tensors: Mapping[str, Tensor], names: Iterable[str], kind: str) -> Part:
    """Every expert takes memory, but a token is multiplied only by the active ones."""
    size, weights = 0, Counter[str]()
    for name in names:
        tensor = held(tensors[name])
        if is_matrix(name, tensor.shape):
            size += tensor.size
            weights[tensor.kind] += round(prod(tensor.shape) * spec.share_used(name))
        else:
            size += 4 * prod(tensor.shape)
    return Part(size, weights, kind)


def _scratch_numbers(spec: Spec) -> int:
    """The stage's buffers, then the products' operands and the copies on their way to the wire."""
    widths = spec.widths()
    count = sum(widths.values()) + widths["gated"] + 9 * spec.hidden
    if experts := spec.experts:
        count += experts.active * (4 * experts.intermediate + 2 * spec.hidden)
    return count


def demand_of(spec: Spec, tensors: Mapping[str, Tensor], dtype: str) -> Demand:
    padded = -(-spec.head_size // 32) * 32  # as the CPU's pages store a head
    layers = (
        _part(spec, tensors, (f"{layer}.{slot}" for slot in spec.slots(layer)), kind)
        for layer, kind in enumerate(spec.kinds)
    )
    return Demand(
        layers=tuple(layers),
        head=_part(spec, tensors, ["head", "norm"], "full"),
        embedding=held(tensors["embedding"]).size,
        tied=tensors["embedding"] == tensors["head"],
        context=spec.context,
        kv_numbers=2 * spec.key_heads * spec.head_size,
        kv_bytes=2 * spec.key_heads * padded * (4 if dtype == "float32" else 2),
        queries_per_key=spec.heads // spec.key_heads,
        hidden_row=4 * spec.hidden,
        scratch_row=4 * _scratch_numbers(spec),
        logits_row=4 * spec.vocabulary,
        page=PAGE_TOKENS,
        window=spec.window if "window" in spec.kinds else 0,
        state_bytes=spec.recurrence.state_bytes if spec.recurrence else 0,
        sparse=bool(spec.experts and spec.experts.count >= _SPARSE * spec.experts.active),
    )
