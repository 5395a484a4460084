"""Every message, by the link that it travels on. Any change here needs a new VERSION."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

VERSION = 1
PAGE_TOKENS = 32
HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 6  # after which either end of a session gives the other up

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(ge=0)]
Rates = dict[str, tuple[float, float]]  # multiply-adds per second, for one token and for a prompt


class Message:
    """The base of the classes that can be a whole frame."""


@dataclass(frozen=True)
class Failure(Message):
    """Ends any exchange. The text is for the user."""

    reason: str
    lasting: bool = False  # whether the same would happen again on this node


@dataclass(frozen=True)
class Advert(Message):
    """A worker's broadcast. Other versions must be able to read it, so it may only gain fields."""

    worker: str
    name: str
    port: Annotated[int, Field(ge=1, le=65535)]
    devices: tuple[tuple[str, int, float, str], ...]  # id, memory, TFLOPS, back end
    hostname: str
    system: str


@dataclass(frozen=True)
class Welcome(Message):
    """A worker's first word on any link of its own. It names the process."""

    worker: str


# A session: the master's link to a worker, open for as long as the worker serves that master.


@dataclass(frozen=True)
class Hello(Message):
    master: str
    session: str = field(repr=False)


@dataclass(frozen=True)
class Ping(Message):
    """With a number, the master is timing the link and wants a Pong."""

    number: int = 0
    ballast: bytes = b""


@dataclass(frozen=True)
class Pong(Message):
    number: int


@dataclass(frozen=True)
class Measure(Message):
    """Time these weight types. The supervisor passes it on to a stage process, for one `target`."""

    kinds: tuple[str, ...]
    dtype: str
    target: str = ""

    def key(self, kind: str) -> str:
        return f"{kind} {self.dtype}"


@dataclass(frozen=True)
class Device:
    id: str  # "cpu" or "cuda:N"
    name: str
    backend: str
    tflops: float
    memory: Count  # what models may take here in all, within --memory and the cgroup's limit
    pool: str  # names the physical memory, which other workers may share
    pool_free: Count
    held: Count  # by this worker's stages
    overhead: Count  # of each stage's process
    rates: Rates


@dataclass(frozen=True)
class Report(Message):
    """The worker's answer to Hello, and then its heartbeat."""

    name: str
    state: str  # "measuring", "up", "draining" or "failed"
    error: str | None
    resources: str
    build: str | None
    devices: tuple[Device, ...]
    hosts: tuple[str, ...]  # its addresses, for other workers to try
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
    memory: Count  # what the plan allows it
    load: bool  # or else only fetch the weights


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
class Speeds(Message):
    backend: str
    rates: Rates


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


# The control socket: one Command, then any number of Replies, then Ready or a Failure.


@dataclass(frozen=True)
class Command(Message):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply(Message):
    data: Any
