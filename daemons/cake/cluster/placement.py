"""Splitting a model's layers over devices. A plan is contiguous and covers every layer once."""

from collections.abc import Sequence
from dataclasses import dataclass

_LONGEST_DEFAULT_CONTEXT = 32_768
_CONTEXTS_IN_POOL = 8


class PlanError(Exception):
    """What was asked for cannot be done. The message says why, for the user."""


@dataclass(frozen=True)
class Slot:
    """A device that can hold a stage."""

    node: str
    device: str
    tflops: float
    memory: int


@dataclass(frozen=True)
class Placed:
    slot: Slot
    layers: range


def proportional(layers: int, slots: Sequence[Slot]) -> list[Placed]:
    """Layers in proportion to speed, and at least one for each device while they last.

    Stages keep the order of `slots`, so that a little noise in the speeds moves few weights.
    """
    counts = [0] * len(slots)
    for _ in range(layers):  # Sainte-Laguë's method, which favours neither large nor small
        best = max(
            range(len(slots)), key=lambda i: (not counts[i], slots[i].tflops / (2 * counts[i] + 1))
        )
        counts[best] += 1
    firsts = [sum(counts[:index]) for index in range(len(slots))]
    placed = zip(slots, firsts, counts, strict=True)
    return [Placed(slot, range(first, first + count)) for slot, first, count in placed if count]


def choose_context(limit: int, context: int | None, kv_tokens: int | None) -> int:
    """`limit` is the model's own. The others are what the user asked for, if anything."""
    if context is None:
        return min(limit, _LONGEST_DEFAULT_CONTEXT, kv_tokens or limit)
    if context > limit:
        raise PlanError(f"--context {context} is past the model's limit of {limit} tokens")
    if kv_tokens is not None and kv_tokens < context:
        raise PlanError(f"--kv-tokens {kv_tokens} cannot hold one --context of {context} tokens")
    return context


def default_pool(stages: Sequence[Placed], context: int, token_bytes: int) -> int:
    """KV tokens: eight contexts within a quarter of each device's memory, but one at least."""
    fits = min(stage.slot.memory // 4 // (token_bytes * len(stage.layers)) for stage in stages)
    return max(context, min(_CONTEXTS_IN_POOL * context, fits))
