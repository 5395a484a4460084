"""Ways to split a run of layers over devices. Each returns None if the layers do not fit.

All of them walk the devices in some order, and give each the next layers, as many as its memory
holds and the strategy allows. So a result is contiguous, covers every layer once, and fits.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from cake.cluster.costs import ANSWER_TOKENS, Clock, Demand, Placed, Slot, predict

_NEAR_BEST = 1.1
_SLOW = 1.5  # times as long as the slowest device whose memory is needed


@dataclass(frozen=True)
class Job:
    demand: Demand
    layers: range
    kv_tokens: int


Strategy = Callable[[Job, Sequence[Slot]], list[Placed] | None]
Allows = Callable[[int, range], bool]  # whether the device at this place may have these layers


def _walk(job: Job, slots: Sequence[Slot], allows: Allows = lambda *_: True) -> list[Placed] | None:
    pools = {slot.pool: slot.pool_memory for slot in slots}
    stages, first = [], job.layers.start

    def too_many(end: int) -> bool:
        layers = range(first, end)
        return not allows(index, layers) or sum(job.demand.need(layers, job.kv_tokens, slot)) > room

    for index, slot in enumerate(slots):  # noqa: B007 (`too_many` reads both)
        room = min(slot.memory, pools[slot.pool] - slot.overhead)
        if count := bisect_left(range(first + 1, job.layers.stop + 1), True, key=too_many):
            layers, first = range(first, first + count), first + count
            stages.append(Placed(slot, layers, job.demand.need(layers, job.kv_tokens, slot)))
            pools[slot.pool] -= sum(stages[-1].need) + slot.overhead
        if first == job.layers.stop:
            return stages
    return None


def _roomiest_at_the_ends(slots: Sequence[Slot]) -> list[Slot]:
    """The order that fits the most, since the ends hold the embedding and the head."""
    ranked = sorted(slots, key=lambda slot: -min(slot.memory, slot.pool_memory))
    return ranked[:1] + ranked[2:] + ranked[1:2]


def fits(job: Job, slots: Sequence[Slot]) -> bool:
    """If so, every strategy finds a plan."""
    return _walk(job, _roomiest_at_the_ends(slots)) is not None


def _lowest(attempt: Callable[[float], list[Placed] | None], high: float) -> list[Placed] | None:
    """The plan at the lowest level that gives one."""
    low, best = 0.0, attempt(high)
    for _ in range(18 if best else 0):
        middle = (low + high) / 2
        if stages := attempt(middle):
            high, best = middle, stages
        else:
            low = middle
    return best


def proportional(job: Job, slots: Sequence[Slot]) -> list[Placed] | None:
    """Layers in proportion to TFLOPS, fastest first, and at least one each while they last."""
    ranked = sorted(slots, key=lambda slot: -slot.tflops)
    return _by_shares(job, ranked) or _by_shares(job, _roomiest_at_the_ends(ranked))


def _shares(slots: Sequence[Slot]) -> list[float]:
    """With no figures, the master's machine keeps half."""
    if known := [slot.tflops for slot in slots if slot.tflops]:
        return [slot.tflops or min(known) for slot in slots]
    return [1 / sum(other.local == slot.local for other in slots) for slot in slots]


def _by_shares(job: Job, slots: Sequence[Slot]) -> list[Placed] | None:
    """Raises one device's allowance at a time, in D'Hondt's order, until the layers are covered."""
    shares, count = _shares(slots), len(job.layers)
    seats = sorted(
        (n > 1, n / share, i) for i, share in enumerate(shares) for n in range(1, count + 1)
    )
    allowed = [0] * len(slots)
    for given, (_, _, index) in enumerate(seats, 1):
        allowed[index] += 1
        if given >= count and (
            stages := _walk(job, slots, lambda i, layers: len(layers) <= allowed[i])
        ):
            return stages
    return None


def auto(job: Job, slots: Sequence[Slot]) -> list[Placed] | None:
    """Of the plans within a tenth of the best time for one request, the highest throughput."""
    by_id = {id(slot): slot for slot in slots}
    clock = cache(lambda key: Clock(job.demand, by_id[key]))
    plans = [
        (stages, predict(job.demand, stages, [clock(id(stage.slot)) for stage in stages]))
        for stages in _candidates(job, slots, lambda slot: clock(id(slot)))
        if stages
    ]
    limit = _NEAR_BEST * min((prediction.seconds for _, prediction in plans), default=0)
    near = [plan for plan in plans if plan[1].seconds <= limit]
    return max(near, key=lambda plan: (plan[1].throughput, -plan[1].seconds))[0] if near else None


def _candidates(
    job: Job, slots: Sequence[Slot], clock: Callable[[Slot], Clock]
) -> Iterator[list[Placed] | None]:
    """For the fastest few devices, from the fewest that fit: evenly loaded, and less evenly."""

    def seconds(slot: Slot) -> float:
        return clock(slot).alone(job.layers) + ANSWER_TOKENS * slot.round_trip

    def order_of(count: int) -> Sequence[Slot] | None:
        orders = ranked[:count], _roomiest_at_the_ends(ranked[:count])
        return next((order for order in orders if _walk(job, order)), None)

    ranked = sorted(slots, key=seconds)
    if not (fewest := next(filter(order_of, range(1, len(ranked) + 1)), None)):
        return
    yield _walk(job, _roomiest_at_the_ends(ranked[:fewest]))  # which may skip small, fast devices
    most = bisect_right(ranked, _SLOW * seconds(ranked[fewest - 1]), key=seconds)
    for order in filter(None, map(order_of, _team_sizes(fewest, most))):
        yield from _loadings(job, order, [clock(slot) for slot in order])
        if order[0].device != "cpu" and order[-1].device == "cpu":  # the head is better off
            order = [*order[1:], order[0]]  # on the card, and the embedding costs a CPU nothing
            yield from _loadings(job, order, [clock(slot) for slot in order])


def _team_sizes(count: int, most: int) -> Iterator[int]:
    """One more device matters less to a large team, and planning holds up every stream."""
    while count < most:
        yield count
        count += max(1, count // 6)
    yield most


def _loadings(
    job: Job, slots: Sequence[Slot], clocks: list[Clock]
) -> Iterator[list[Placed] | None]:
    def within(limit: float) -> list[Placed] | None:
        return _walk(job, slots, lambda index, layers: clocks[index].busy(layers) <= limit)

    highest = max(clock.busy(job.layers) for clock in clocks)
    if even := _lowest(within, highest):
        level = max(clocks[slots.index(stage.slot)].busy(stage.layers) for stage in even)
        yield even
        yield from (within(level * factor) for factor in (1.15, 1.3, 1.6, 2, 3))
    yield _walk(job, slots)


STRATEGIES: dict[str, Strategy] = {"auto": auto, "proportional": proportional}
