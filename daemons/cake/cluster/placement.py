"""A whole plan: the stages, the context and the KV pool, or a refusal that says what would fit."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from cake.cluster.costs import Clock, Demand, Placed, Prediction, Slot, Stores, draft_rows, predict
from cake.cluster.strategies import STRATEGIES, Job, fits

_DEFAULT_CONTEXTS = (32_768, 16_384, 8192, 4096, 2048, 1024)  # the first that fits
_CONTEXTS_IN_POOL = 8
_SPILLING = 8192  # the default context that is worth moving layers from a card to its CPU for
_HEADROOM = 0.1  # of each device, which a default pool leaves free


class PlanError(Exception):
    """What was asked for cannot be done. The message says why, for the user."""


class ShortfallError(PlanError):
    """It could be done with more memory."""


@dataclass(frozen=True)
class Pin:
    """These layers go on these nodes, or with none named, on any."""

    layers: range
    nodes: frozenset[str] = frozenset()
    device: str | None = None


@dataclass(frozen=True)
class Wish:
    strategy: str
    page: int  # tokens
    context: int | None = None
    kv_tokens: int | None = None
    pins: tuple[Pin, ...] = ()  # which cover every layer once, if there are any
    smaller: Mapping[str, Demand] = field(default_factory=dict)  # by the option that gives it
    draft: Demand | None = None  # a model for which a default pool leaves room

    def pool(self, context: int) -> int:
        return -(-(self.kv_tokens or context) // self.page) * self.page


@dataclass(frozen=True)
class Plan:
    stages: tuple[Placed, ...]
    context: int
    kv_tokens: int
    prediction: Prediction
    rows: int  # the most tokens in a step
    stores: Stores
    draft_rows: int = 0  # of a lone stream's step, where that is more than usual

    @property
    def usual_rows(self) -> int:
        return min(stage.slot.rows for stage in self.stages)

    @property
    def nodes(self) -> set[str]:
        return {stage.slot.node for stage in self.stages}

    def beats(self, other: "Plan") -> bool:
        """Whether it is better by enough to be worth moving weights for."""
        ours, theirs = self.prediction, other.prediction
        if self.context != other.context:
            return self.context > other.context
        busier = ours.throughput > 1.25 * theirs.throughput and ours.seconds < 1.1 * theirs.seconds
        return busier or ours.seconds < 0.8 * theirs.seconds


def contexts(demand: Demand, wish: Wish) -> list[int]:
    """The contexts to try, longest first."""
    if wish.context is None:
        longest = min(demand.context, wish.kv_tokens or demand.context)
        return sorted({min(context, longest) for context in _DEFAULT_CONTEXTS}, reverse=True)
    if wish.context > demand.context:
        raise PlanError(
            f"--context {wish.context} is past the model's limit of {demand.context} tokens"
        )
    if wish.kv_tokens is not None and wish.kv_tokens < wish.context:
        raise PlanError(
            f"--kv-tokens {wish.kv_tokens} cannot hold one --context of {wish.context} tokens"
        )
    return [wish.context]


def remaining(slots: Sequence[Slot], stages: Iterable[Placed]) -> list[Slot]:
    """The devices, less the memory that `stages` take."""
    left = list(slots)
    for stage in stages:
        used, home = sum(stage.need), stage.slot
        for index, slot in enumerate(left):
            if slot.pool == home.pool:
                own = used if (slot.node, slot.device) == (home.node, home.device) else 0
                pool = slot.pool_memory - used - home.overhead
                left[index] = replace(slot, memory=slot.memory - own, pool_memory=pool)
    return left


def make_plan(demand: Demand, wish: Wish, slots: Sequence[Slot]) -> Plan:
    for context, usable in _attempts(demand, wish, slots):
        if stages := _place(demand, wish, usable, wish.pool(context)):
            pool = wish.pool(wish.kv_tokens or _default_pool(demand, wish, slots, stages, context))
            sized = [replace(s, need=demand.need(s.layers, pool, s.slot)) for s in stages]
            clocks = [Clock(demand, stage.slot) for stage in sized]
            prediction = predict(demand, sized, clocks)
            rows = min(demand.rows(stage.slot) for stage in sized)
            stores, guesses = demand.stores(pool, rows), draft_rows(demand, sized, clocks)
            return Plan(tuple(sized), context, pool, prediction, rows, stores, guesses)
    raise ShortfallError(_refusal(demand, wish, slots, context))


def _attempts(
    demand: Demand, wish: Wish, slots: Sequence[Slot]
) -> list[tuple[int, Sequence[Slot]]]:
    """The CPU beside a card takes part only if the model would not fit otherwise."""
    carded = {slot.node for slot in slots if slot.device != "cpu"}
    first = [slot for slot in slots if slot.device != "cpu" or slot.node not in carded]
    lengths = contexts(demand, wish)
    if len(first) == len(slots):
        return [(context, slots) for context in lengths]
    least = wish.context or min(_SPILLING, lengths[0])
    return [(c, first) for c in lengths if c >= least] + [(c, slots) for c in lengths if c <= least]


def _place(demand: Demand, wish: Wish, slots: Sequence[Slot], tokens: int) -> list[Placed] | None:
    stages: list[Placed] = []
    pins = wish.pins or (Pin(range(len(demand.layers))),)
    for pin in sorted(pins, key=lambda pin: len(pin.nodes) or len(slots) + 1):  # least choice first
        allowed = [
            slot
            for slot in remaining(slots, stages)
            if (not pin.nodes or slot.node in pin.nodes) and pin.device in (None, slot.device)
        ]
        if not (placed := STRATEGIES[wish.strategy](Job(demand, pin.layers, tokens), allowed)):
            return None
        stages += placed
    whole = {(slot.node, slot.device): slot for slot in slots}
    stages = [replace(stage, slot=whole[stage.slot.node, stage.slot.device]) for stage in stages]
    return sorted(stages, key=lambda stage: stage.layers.start)


def _default_pool(
    demand: Demand, wish: Wish, slots: Sequence[Slot], stages: list[Placed], context: int
) -> int:
    """Up to eight contexts, where that moves no layer. On a CPU, within a quarter of its memory."""

    def too_large(pages: int) -> bool:
        sized = [replace(s, need=demand.need(s.layers, pages * wish.page, s.slot)) for s in stages]
        for slot, left in zip(slots, remaining(slots, sized), strict=True):
            kv = sum(stage.need.kv for stage in sized if stage.slot is slot)
            tight = (
                left.memory < _HEADROOM * slot.memory
                or left.pool_memory < _HEADROOM * slot.pool_memory
            )
            if kv and (
                tight or (slot.device == "cpu" and kv > min(slot.memory, slot.pool_memory) / 4)
            ):
                return True
        return not has_room_for_draft(remaining([stage.slot for stage in stages], sized))

    def has_room_for_draft(left: list[Slot]) -> bool:
        if not (draft := wish.draft):
            return True
        return fits(Job(draft, range(len(draft.layers)), min(context, draft.context)), left)

    most = _CONTEXTS_IN_POOL * context // wish.page
    return max(context, bisect_left(range(1, most + 1), True, key=too_large) * wish.page)


def _refusal(demand: Demand, wish: Wish, slots: Sequence[Slot], context: int) -> str:
    def works(demand: Demand, slots: Sequence[Slot], tokens: int) -> bool:
        if wish.pins:  # not by `auto`, which needs speeds for a smaller model's weight types
            return _place(demand, replace(wish, strategy="proportional"), slots, tokens) is not None
        return fits(Job(demand, range(len(demand.layers)), tokens), slots)

    def with_more(mebibytes: int) -> bool:
        more = mebibytes << 20
        grown = [
            replace(s, memory=s.memory + more, pool_memory=s.pool_memory + more * len(slots))
            for s in slots
        ]
        return works(demand, grown, tokens)

    tokens = wish.pool(context)
    need = demand.need(range(len(demand.layers)), tokens, Slot("", "cpu", 0, "", 0))
    pools = groupby(
        sorted(slots, key=lambda slot: slot.pool), lambda slot: (slot.pool, slot.pool_memory)
    )
    offered = sum(
        max(0, min(memory, sum(slot.memory for slot in group))) for (_, memory), group in pools
    )
    each = bisect_left(range(1 << 24), True, key=with_more) << 20
    pages = bisect_left(
        range(1, tokens // wish.page), True, key=lambda n: not works(demand, slots, n * wish.page)
    )
    option = "--kv-tokens" if wish.kv_tokens else "--context"
    remedies = [f"{option} {pages * wish.page}"] if pages else []
    remedies += [name for name, smaller in wish.smaller.items() if works(smaller, slots, tokens)]
    return (
        f"it does not fit: short by {size(each * len(slots))} over {len(slots)} device(s). "
        f"It needs {size(need.weights)} for weights and {size(need.kv)} for {tokens} tokens of KV, "
        f"besides scratch, and the nodes offer {size(offered)}. "
        f"It would fit with {' or '.join([*remedies, 'more memory'])}"
    )


def size(count: int) -> str:
    return f"{count / (1 << 30):.1f} GiB" if count >= 10 << 30 else f"{count / (1 << 20):.0f} MiB"
