"""What a run of layers costs on a device, in memory and in time, and what a whole plan costs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from cake.cluster.cpus import Claim

# The typical request, by which plans are compared.
PROMPT_TOKENS, ANSWER_TOKENS = 2000, 300
ATTENTION = "attention"  # measured like a weight type, where the weights are the cached numbers

_SHARING = 8  # sequences that share each read of the weights when the pipeline is full
_LAYER_SECONDS, _STAGE_SECONDS = 20e-6, 300e-6  # Python's part of a step
_WINDOW_SHARE = 8  # windowed layers keep one window, and this fraction of the pool besides
_FEWEST_STATES = 4
_MOST_DRAFT_ROWS = 16
_MORE_STATES = (256, 20), (2048, 252)  # one for so many tokens of the pool, up to so many
_CARD_SCRATCH = 384 << 20  # graphs, the libraries' workspaces and attention's partial sums
_SORTED_ROWS = 256  # the rows of logits that sampling on a card takes as much memory as


@dataclass(frozen=True)
class Slot:
    """A device that can hold a stage."""

    node: str
    device: str
    memory: int
    pool: str  # devices that draw on the same physical memory name the same pool
    pool_memory: int
    overhead: int = 0  # what a stage's process takes from the pool besides
    tflops: float = 0
    # Multiply-adds per second by weight type: for one token, and for a prompt.
    rates: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    round_trip: float = 0  # seconds, from the master
    bandwidth: float = float("inf")  # bytes per second
    local: bool = False
    claim: Claim = field(default_factory=Claim)

    @property
    def rows(self) -> int:
        """Tokens in a usual step. Short steps fill a pipeline, and a CPU needs no more."""
        return 64 if self.device == "cpu" else 512


@dataclass(frozen=True)
class Part:
    """A layer, or the head."""

    size: int
    weights: Mapping[str, int]  # how many of each type one token is multiplied by
    kind: str = "full"  # or "window" or "recurrent"


class Need(NamedTuple):
    weights: int
    kv: int  # with the recurrent states
    scratch: int


class Stores(NamedTuple):
    """What layers keep besides the pages of the KV pool."""

    window: int = 0  # tokens
    window_pages: int = 0
    states: int = 0


@dataclass(frozen=True)
class Demand:
    """A model, as placement sees it. Sizes are in bytes."""

    layers: tuple[Part, ...]
    head: Part
    embedding: int
    tied: bool
    context: int  # the model's own limit
    kv_numbers: int  # that a layer keeps for each token
    kv_bytes: int
    queries_per_key: int
    hidden_row: int  # on the wire
    scratch_row: int
    logits_row: int
    page: int = 1  # tokens
    window: int = 0  # tokens
    state_bytes: int = 0  # of one slot of one recurrent layer
    sparse: bool = False  # whether a token uses only a few of a layer's experts

    @cached_property
    def _sizes(self) -> list[int]:
        return [0, *accumulate(layer.size for layer in self.layers)]

    @cached_property
    def _kinds(self) -> list[str]:
        return [layer.kind for layer in self.layers]

    def rows(self, slot: Slot) -> int:
        """The most tokens in a step. Experts need more, for each one to have several."""
        return slot.rows * (4 if self.sparse and slot.device == "cpu" else 1)

    def stores(self, kv_tokens: int, rows: int) -> Stores:
        """Enough for one sequence of any length, and for more as the pool grows."""
        tokens = min(kv_tokens, self.window + rows + 3 * self.page + kv_tokens // _WINDOW_SHARE)
        states = _FEWEST_STATES + max(min(kv_tokens // n, most) for n, most in _MORE_STATES)
        pages = -(-tokens // self.page) if self.window else 0
        return Stores(self.window, pages, states if self.state_bytes else 0)

    def need(self, layers: range, kv_tokens: int, slot: Slot) -> Need:
        first, last = layers.start == 0, layers.stop == len(self.layers)
        weights = self._sizes[layers.stop] - self._sizes[layers.start]
        weights += first * self.embedding + last * (
            self.head.size - (first and self.tied) * self.embedding
        )
        rows, kinds = self.rows(slot), self._kinds[layers.start : layers.stop]
        stores = self.stores(kv_tokens, rows)
        tokens = kinds.count("full") * kv_tokens
        tokens += kinds.count("window") * stores.window_pages * self.page
        states = kinds.count("recurrent") * stores.states * self.state_bytes
        scratch = rows * (self.scratch_row + last * self.logits_row)
        if slot.device != "cpu":
            scratch += _CARD_SCRATCH + last * _SORTED_ROWS * self.logits_row
        return Need(weights, tokens * self.kv_bytes + states, scratch)


@dataclass(frozen=True)
class Placed:
    slot: Slot
    layers: range
    need: Need


@dataclass(frozen=True)
class Prediction:
    """For the typical request. Speeds are in tokens per second."""

    prompt: float
    decode: float
    throughput: float  # requests per second with every stage busy

    @property
    def seconds(self) -> float:
        return PROMPT_TOKENS / self.prompt + ANSWER_TOKENS / self.decode


class Clock:
    """Seconds for each token on one device, for any run of layers."""

    def __init__(self, demand: Demand, slot: Slot) -> None:
        def seconds(part: Part, phase: int) -> float:
            return sum(count / slot.rates[kind][phase] for kind, count in part.weights.items())

        reading, computing = (demand.kv_numbers / rate for rate in slot.rates[ATTENTION])
        computing *= demand.queries_per_key

        def seen(layer: Part, tokens: float) -> float:
            """A recurrent layer reads and writes its state, which is like so many tokens."""
            state = 2 * demand.state_bytes / max(demand.kv_bytes, 1)
            return {"full": tokens, "window": min(tokens, demand.window)}.get(layer.kind, state)

        context = PROMPT_TOKENS + ANSWER_TOKENS / 2
        self._read = [0, *accumulate(reading * seen(layer, context) for layer in demand.layers)]
        self._head, self._count = seconds(demand.head, 0), len(demand.layers)
        self._decode = [
            0,
            *accumulate(seconds(layer, 0) + _LAYER_SECONDS for layer in demand.layers),
        ]
        prompt = (seconds(n, 1) + computing * seen(n, PROMPT_TOKENS / 2) for n in demand.layers)
        self._prompt = [0, *accumulate(prompt)]

    def _reading(self, layers: range) -> float:
        return self._read[layers.stop] - self._read[layers.start]

    def _shared(self, layers: range) -> float:
        head = self._head if layers.stop == self._count else 0
        return self._decode[layers.stop] - self._decode[layers.start] + head + _STAGE_SECONDS

    def decode(self, layers: range) -> float:
        return self._shared(layers) + self._reading(layers)

    def prompt(self, layers: range) -> float:
        return self._prompt[layers.stop] - self._prompt[layers.start]

    def free_rows(self, layers: range) -> float:
        """How many rows are multiplied in the time that it takes to read the weights."""
        return self._shared(layers) / self.prompt(layers)

    def alone(self, layers: range) -> float:
        """For the whole typical request."""
        return PROMPT_TOKENS * self.prompt(layers) + ANSWER_TOKENS * self.decode(layers)

    def busy(self, layers: range) -> float:
        """The same among many others."""
        decode = self._shared(layers) / _SHARING + self._reading(layers)
        return PROMPT_TOKENS * self.prompt(layers) + ANSWER_TOKENS * decode


def predict(demand: Demand, stages: Sequence[Placed], clocks: Sequence[Clock]) -> Prediction:
    """`clocks` are the stages' own. A link between workers is as slow as the worse of theirs."""
    slots, timed = [stage.slot for stage in stages], list(zip(stages, clocks, strict=True))
    trips = [slots[0].round_trip, slots[-1].round_trip]
    trips += [max(a.round_trip, b.round_trip) for a, b in pairwise(slots)]
    sends = [demand.hidden_row / min(a.bandwidth, b.bandwidth) for a, b in pairwise(slots)]
    token = sum(clock.decode(stage.layers) for stage, clock in timed) + sum(trips) / 2 + sum(sends)
    rows = min(map(demand.rows, slots))
    per_row = [clock.prompt(stage.layers) + _STAGE_SECONDS / rows for stage, clock in timed] + sends
    prompt = (PROMPT_TOKENS - rows) * max(per_row) + rows * sum(per_row) + sum(trips) / 2
    busy = [clock.busy(stage.layers) for stage, clock in timed]
    busy += [send * (PROMPT_TOKENS + ANSWER_TOKENS) for send in sends]
    return Prediction(PROMPT_TOKENS / prompt, 1 / token, 1 / max(busy))


def draft_rows(demand: Demand, stages: Sequence[Placed], clocks: Sequence[Clock]) -> int:
    """CPUs wait so long for unquantised weights that they can check more guesses than is usual.

    This is how many rows make a step a third longer there, and zero anywhere else.
    """
    packed = any(layer.size < 2 * sum(layer.weights.values()) for layer in demand.layers)
    if packed or demand.sparse or any(stage.slot.device != "cpu" for stage in stages):
        return 0
    free = min(clock.free_rows(stage.layers) for stage, clock in zip(stages, clocks, strict=True))
    return min(int(4 / 3 * free), _MOST_DRAFT_ROWS)
