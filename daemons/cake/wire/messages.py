"""Every message, by the link that it travels on. Any change here needs a new VERSION."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

VERSION = 1
PAGE_TOKENS = 32
HEARTBEAT_SECONDS = 1.5
SILENCE_SECONDS = 8  # after which either end of a session gives the other up

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0)]


class Message:
    """The base of the classes that can be a whole frame."""


@dataclass(frozen=True)
class Failure(Message):
    """Ends any exchange. The text is for the user."""

    reason: str


# A session: the master's link to a worker, open for as long as the worker serves that master.


@dataclass(frozen=True)
class Hello(Message):
    master: str
    session: str = field(repr=False)


@dataclass(frozen=True)
class Ping(Message):
    pass


@dataclass(frozen=True)
class Device:
    id: str  # "cpu" or "cuda:N"
    name: str
    memory: Count
    tflops: float
    backend: str


@dataclass(frozen=True)
class Report(Message):
    """The worker's answer to Hello, and then its heartbeat."""

    name: str
    state: str  # "measuring", "up", "draining" or "failed"
    error: str | None
    resources: str
    build: str | None
    devices: tuple[Device, ...]
    weight_bytes_received: Count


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


@dataclass(frozen=True)
class Progress(Message):
    phase: str
    done: Count
    total: Count


@dataclass(frozen=True)
class Want(Message):
    """The blobs to send, in order, each from its offset on."""

    offsets: dict[Digest, Count]


@dataclass(frozen=True)
class Piece(Message):
    data: bytes
    compressed: bool


@dataclass(frozen=True)
class Ready(Message):
    pass


# A worker and its stage processes.


@dataclass(frozen=True)
class Measure(Message):
    device: str


@dataclass(frozen=True)
class Speed(Message):
    tflops: float
    backend: str


@dataclass(frozen=True)
class Load(Message):
    assignment: Assign
    identity: bytes = field(repr=False)


# The ring. Its links belong to one pipeline, so a replaced pipeline's results go nowhere.


@dataclass(frozen=True)
class Route(Message):
    """Send results to the stage `stage` at `address`, or with no address, back along this link."""

    address: tuple[str, int] | None = None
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
    """Consecutive tokens of one sequence. With `sampling`, the token after them is chosen."""

    start: Count
    count: Count
    pages: tuple[Count, ...]
    sampling: Sampling | None = None
    history: tuple[tuple[Count, ...], tuple[Count, ...]] | None = None  # prompt, answer


@dataclass(frozen=True)
class Step(Message):
    spans: tuple[Span, ...]
    inputs: bytes  # little-endian: int32 token ids for the first stage, then float32 hidden rows


@dataclass(frozen=True)
class Sampled(Message):
    tokens: tuple[Count | None, ...]  # None where the logits were not numbers


# The control socket: one Command, then any number of Replies, then Ready or a Failure.


@dataclass(frozen=True)
class Command(Message):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply(Message):
    data: Any
