"""The messages that start a stage and run it. Any change here needs a new VERSION."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from cake.wire.messages import Count, Message

PAGE_TOKENS = 32

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


# An assignment: one link from the master to a worker for each stage. Closing it ends the stage.


@dataclass(frozen=True)
class Blob:
    """A tensor's bytes. Only the master's own local worker accepts a `path` from a link."""

    digest: Digest
    size: Count
    kind: str
    shape: tuple[Count, ...]
    path: str | None = None
    offset: Count = 0


@dataclass(frozen=True)
class Assign(Message):
    session: str = field(repr=False)
    stage: Annotated[bytes, Field(min_length=16, max_length=16)]
    model: str
    model_digest: Digest
    spec: dict[str, Any]
    first_layer: Count
    last_layer: Count
    tensors: dict[str, Blob]
    device: str
    dtype: str
    pages: Count
    step_tokens: Count
    memory: Count  # what the plan allows it
    load: bool  # or else only fetch the weights
    window_pages: Count = 0  # of each windowed layer, where `pages` is of each full one
    states: Count = 0  # slots of each recurrent layer
    cpus: tuple[Count, ...] = ()
    pin: bool = False
    tenant: str = ""  # the model whose CPUs they are


@dataclass(frozen=True)
class Want(Message):
    """The blobs to send, in order, each from its offset on."""

    offsets: dict[Digest, Count]


@dataclass(frozen=True)
class Piece(Message):
    data: bytes
    compressed: bool


@dataclass(frozen=True)
class Load(Message):
    assignment: Assign
    identity: bytes = field(repr=False)


@dataclass(frozen=True)
class Loaded(Message):
    """The stage can take steps. Its notes are for `status`."""

    backend: str
    notes: tuple[str, ...]


# The ring. Its links belong to one pipeline, so a replaced pipeline's results go nowhere.


@dataclass(frozen=True)
class Route(Message):
    """Send results to `stage`, at one of `addresses`, or with none, back along this link."""

    addresses: tuple[tuple[str, int], ...] = ()
    stage: bytes = b""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: Count = 0
    bias: tuple[tuple[Count, float], ...] = ()  # token, and what is added to its logit
    logprobs: Count | None = None  # how many alternatives to score, if scores are wanted

    @property
    def penalizes(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence. Each of the last `samples` chooses the next token.

    Both page tables are indexed by position // PAGE_TOKENS. Entries of `window_pages` that lie
    wholly before the first row's window mean nothing. Recurrent layers start from the slot
    `state_from`, or from zero if `start` is, and leave their state in the slot `state`.
    """

    start: Count
    count: Count
    pages: tuple[Count, ...]
    samples: Count = 0
    sampling: Sampling | None = None
    window_pages: tuple[Count, ...] = ()
    state_from: Count = 0
    state: Count = 0
    history: bytes = b""  # for penalties: the prompt's distinct tokens, then the answer, as int32
    prompt: Count = 0  # how many of those are the prompt's
    given: tuple[Count, ...] = ()  # the prompt tokens that follow its first rows, to be scored
    masked: bool = False  # whether Masks will come for its samples


@dataclass(frozen=True)
class Step(Message):
    spans: tuple[Span, ...]
    inputs: bytes  # little-endian: int32 token ids for the first stage, then float32 hidden rows
    times: tuple[float, ...] = ()  # seconds, for each stage passed: computing, then its link
    spoiled: tuple[tuple[Count, Count], ...] = ()  # a span, and the stage where it first overflowed


@dataclass(frozen=True)
class Masks(Message):
    """Goes straight to the last stage, so that it is worked out while its step is computed.

    Each is a bit for every token, lowest first, set where it is allowed. An empty one allows all.
    """

    rows: tuple[bytes, ...]


Score = tuple[
    float, tuple[tuple[Count, float], ...]
]  # a log-probability, and the likeliest tokens'


@dataclass(frozen=True)
class Sampled(Message):
    tokens: tuple[Count | None, ...]  # None where the logits were not numbers
    scores: tuple[Score, ...] = ()  # for spans that want them: the given tokens', then the samples'
    times: tuple[float, ...] = ()
    spoiled: tuple[tuple[Count, Count], ...] = ()
