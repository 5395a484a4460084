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

    @property
    def penalizes(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Span:
    """Consecutive tokens of one sequence. Each of the last `samples` chooses the next token."""

    start: Count
    count: Count
    pages: tuple[Count, ...]
    samples: Count = 0
    sampling: Sampling | None = None
    history: tuple[tuple[Count, ...], tuple[Count, ...]] | None = None  # prompt, answer


@dataclass(frozen=True)
class Step(Message):
    spans: tuple[Span, ...]
    inputs: bytes  # little-endian: int32 token ids for the first stage, then float32 hidden rows


@dataclass(frozen=True)
class Sampled(Message):
    tokens: tuple[Count | None, ...]  # None where the logits were not numbers
