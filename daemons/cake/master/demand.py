"""From a checkpoint to what placement needs to know about it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from math import prod

from cake.checkpoint.spec import Spec, Tensor
from cake.cluster.costs import Demand, Part
from cake.wire.stages import PAGE_TOKENS


def _part(tensors: Iterable[Tensor]) -> Part:
    size, weights = 0, Counter[str]()
    for tensor in tensors:
        size += tensor.size
        if len(tensor.shape) == 2:
            weights[tensor.kind] += prod(tensor.shape)
    return Part(size, weights)


def demand_of(spec: Spec, tensors: Mapping[str, Tensor], dtype: str) -> Demand:
    slots, queries = spec.slots(), spec.heads * spec.head_size
    padded = -(-spec.head_size // 32) * 32  # as the CPU's pages store a head
    kv_numbers = 2 * spec.key_heads * spec.head_size
    # The stage's buffers, then the products' operands and the copies on their way to the wire.
    widths = 2 * spec.hidden + 2 * queries + kv_numbers + 3 * spec.intermediate
    widths += spec.intermediate + 8 * spec.hidden
    return Demand(
        layers=tuple(_part(tensors[f"{n}.{slot}"] for slot in slots) for n in range(spec.layers)),
        head=_part([tensors["head"], tensors["norm"]]),
        embedding=tensors["embedding"].size,
        tied=tensors["embedding"] == tensors["head"],
        context=spec.context,
        kv_numbers=kv_numbers,
        kv_bytes=2 * spec.key_heads * padded * (4 if dtype == "float32" else 2),
        queries_per_key=spec.heads // spec.key_heads,
        hidden_row=4 * spec.hidden,
        scratch_row=4 * widths,
        logits_row=4 * spec.vocabulary,
        page=PAGE_TOKENS,
    )
