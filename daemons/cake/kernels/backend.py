"""What a back end must supply, and the descriptions that its operations take.

Activations are float32 [row, width] in contiguous buffers that the caller made once. `dtype` is
the precision of the KV cache and of the products; only "float32" uses the weights' exact values.

A step enters through `write` or `embed`, `batch` and `sequences`. What `run` then calls depends on
nothing else but its number of rows, so a back end may record those calls and replay them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from cake.kernels.formats import Array

PAGE = 32  # tokens in a KV page
CHUNK = 1 << 20  # weights read and repacked at a time, which bounds the memory that loading takes

Buffer = Any  # the back end's own array type, which slices and multiplies like numpy's


@dataclass(frozen=True)
class Weight:
    """A matrix as its checkpoint stores it."""

    kind: str
    outputs: int
    inputs: int
    read: Callable[[int, int], Array]  # rows [first, end) as uint8 [row, byte]

    def chunks(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        rows = max(1, CHUNK // (self.inputs * multiple)) * multiple
        return ((first, min(first + rows, self.outputs)) for first in range(0, self.outputs, rows))

    def part(self, first: int, outputs: int) -> "Weight":
        """A run of rows, such as one expert's."""
        return Weight(self.kind, outputs, self.inputs, lambda a, b: self.read(first + a, first + b))


class Rows(Protocol):
    """Consecutive tokens of one sequence, the first of them at position `start`."""

    @property
    def start(self) -> int: ...
    @property
    def count(self) -> int: ...
    @property
    def pages(self) -> Sequence[int]:
        """Position p lies in page `pages[p // PAGE]`."""

    @property
    def window_pages(self) -> Sequence[int]:
        """The same for windowed layers, which never look at an entry wholly behind the window."""

    @property
    def state_from(self) -> int:
        """The slot with the recurrent state before the first token. At position 0 it is zeros."""

    @property
    def state(self) -> int:
        """The slot that gets the state after the last token. No other span of the step uses it.

        If it is not `state_from`, that one is left alone, which makes it a snapshot.
        """


@dataclass(frozen=True)
class Heads:
    """One kind of attention layer. A stage has a few, and prepares one batch a step for each."""

    queries: int
    keys: int
    size: int
    interleaved: bool  # rope turns the pairs (2i, 2i + 1), not (i, i + pairs)
    unturned: int = 0  # the numbers at the end of a head that rope leaves alone: maybe all
    window: int = 0  # if set, a token sees only itself and the window - 1 tokens before it
    scale: float | None = None  # of the scores
    norm: Literal["", "head", "whole"] = ""  # RMS norm of each head, or of all q and of all k
    epsilon: float = 0  # that norm's

    @property
    def pairs(self) -> int:
        return (self.size - self.unturned) // 2

    @property
    def score_scale(self) -> float:
        return self.size**-0.5 if self.scale is None else self.scale

    def table(self, span: Rows) -> Sequence[int]:
        return span.window_pages if self.window else span.pages

    def first_seen(self, position: int) -> int:
        return max(0, position - self.window + 1) if self.window else 0


@dataclass(frozen=True)
class Activation:
    """What `gate` makes of g and u.

    silu:    g * sigmoid(g) * u
    gelu:    tanh-GELU(g) * u
    clamped: g * sigmoid(alpha * g) * (u + 1), with g <= limit and -limit <= u <= limit first
    """

    name: Literal["silu", "gelu", "clamped"] = "silu"
    alpha: float = 1
    limit: float = 0


SILU = Activation()


@dataclass(frozen=True)
class Mixture:
    """Routed experts as their checkpoint stores them. Each expert's rows follow the last one's."""

    count: int
    active: int  # a token uses the experts with the highest scores
    normalize: bool  # their shares are the softmax of their own scores, not of everyone's
    activation: Activation
    gate: Weight  # [expert * intermediate, hidden]
    up: Weight  # the same shape, but maybe another kind
    down: Weight  # [expert * hidden, intermediate]
    gate_up_bias: Array | None = None  # float32 [expert, (gate, up) * intermediate]
    down_bias: Array | None = None  # float32 [expert, hidden]


@dataclass(frozen=True)
class Delta:
    """A Gated DeltaNet layer. Its input row is q, k, v, z, b and a, side by side."""

    keys: int  # heads of q and of k
    values: int  # heads of v and of z; b and a have one number for each
    key_size: int
    value_size: int
    taps: int  # of the convolution over q, k and v
    tiled: bool  # value head h goes with key head h % keys, not h // (values / keys)
    epsilon: float

    @property
    def channels(self) -> int:
        return 2 * self.keys * self.key_size + self.values * self.value_size

    @property
    def width(self) -> int:
        return self.channels + self.values * (self.value_size + 2)


class DeltaWeights(NamedTuple):
    convolution: Buffer  # [tap, channel]; the last tap takes the present token
    rate: Buffer  # [1, value head], negative
    step_bias: Buffer  # [1, value head]
    gain: Buffer  # [1, value_size]


class Backend(Protocol):
    def buffer(self, rows: int, width: int, operand: bool = False) -> Buffer:
        """An operand only feeds `linear` and `mix`, so it may have the products' precision."""

    def write(self, values: Array, out: Buffer) -> None: ...

    def read(self, x: Buffer) -> Array:
        """`x` on the host, valid until `x` is next written."""

    def gather(self, x: Buffer, rows: Sequence[int], out: Buffer) -> None:
        """Copy some rows."""

    def matrix(self, weights: Sequence[Weight], bias: Array | None = None) -> Any:
        """Load matrices that share an input as one, their outputs side by side.

        `bias` is float32 [output].
        """

    def experts(self, mixture: Mixture) -> Any:
        """Load a layer's experts for `mix`."""

    def caches(self, heads: Heads, layers: int, pages: int) -> Sequence[Any]:
        """Make each layer's KV pages."""

    def states(self, delta: Delta, layers: int, slots: int) -> Sequence[Any]:
        """Make each recurrent layer's slots, in float32 whatever the dtype.

        A slot holds [value head, key_size, value_size] and the last taps - 1 rows of q, k and v.
        """

    def batch(self, heads: Heads, spans: Sequence[Rows], turns: Array) -> Any:
        """Prepare a step for `attend`. `turns` is rope's [row, (cosine, sine), heads.pairs]."""

    def sequences(self, delta: Delta, spans: Sequence[Rows]) -> Any:
        """Prepare a step for `recur`."""

    def run(self, blocks: Callable[[int], None], rows: int, hidden: Buffer) -> None:
        """Call `blocks(rows)`, which does a stage's layers on the step that was last prepared.

        A back end that replays may pass more rows, up to all those of the residual buffer
        `hidden`, if it prepared the step so that the extra rows touch no page and no slot.
        """

    def embed(self, table: Any, ids: Sequence[int], out: Buffer) -> None:
        """Copy the rows `ids` of a matrix."""

    def norm(self, x: Buffer, gain: Buffer, epsilon: float, out: Buffer, add: bool = False) -> None:
        """Set `out` to the RMS norm of x, or add that to it."""

    def linear(self, x: Buffer, matrix: Any, out: Buffer, add: bool = False) -> None:
        """Set `out` to x @ matrix.T plus the bias, or add that to it."""

    def gate(self, x: Buffer, out: Buffer, activation: Activation = SILU) -> None:
        """Each row's first half is g, and its second half u."""

    def damp(self, x: Buffer, logits: Buffer) -> None:
        """Multiply x by the sigmoid of `logits`, which are as wide as x or one number wide."""

    def attend(
        self,
        qkv: Buffer,
        cache: Any,
        batch: Any,
        out: Buffer,
        gains: Buffer | None = None,
        sinks: Buffer | None = None,
    ) -> None:
        """Norm q and k, apply rope, store k and v, and attend causally. It may overwrite `qkv`.

        `gains` is [1, (queries + keys) * size], given if the heads have a norm. `sinks` is
        [1, queries]: for each head one more score in the softmax, unscaled, that has no value.
        A span may read pages that an earlier span of the same step writes.
        """

    def mix(self, x: Buffer, scores: Buffer, experts: Any, out: Buffer) -> None:
        """Add each row's active experts' down(gate(x)), times their shares, to `out`.

        `scores` is the router's [row, expert].
        """

    def recur(
        self, x: Buffer, weights: DeltaWeights, states: Any, sequences: Any, out: Buffer
    ) -> None:
        """Gated DeltaNet. `out` is [row, value head * value_size]. It may overwrite `x`.

        q, k and v pass through the causal convolution and SiLU. Each head of q and k is divided
        by sqrt(its sum of squares + 1e-6), and q by sqrt(key_size). Then for each token and head:

            S *= exp(rate * softplus(a + step_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = rms_norm(q @ S) * gain * silu(z)
        """
