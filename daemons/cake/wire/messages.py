"""The messages of discovery, sessions and the control socket. A change needs a new VERSION."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from pydantic import Field

VERSION = 1
HEARTBEAT_SECONDS = 2
SILENCE_SECONDS = 6  # after which either end of a session gives the other up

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
class Choice(Message):
    """The build that the operator wants. A new serial has it probed again."""

    build: str = "auto"
    serial: int = 0


@dataclass(frozen=True)
class Reach(Message):
    """Try the way to another worker, as a ring would."""

    number: int
    worker: str
    addresses: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Reached(Message):
    number: int
    seconds: float | None
    error: str | None


@dataclass(frozen=True)
class ProbeLine:
    build: str
    passed: bool
    text: str


@dataclass(frozen=True)
class BuildReport:
    choice: Choice = field(default_factory=Choice)  # the one that the rest answers
    driver: str | None = None
    probes: tuple[ProbeLine, ...] = ()
    switching: str | None = None
    switch_error: str | None = None
    notice: str | None = None  # a remedy that the operator must not miss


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
    total: Count = 0
    load: float | None = None  # from 0 to 1
    temperature: int | None = None  # Celsius


@dataclass(frozen=True)
class Report(Message):
    """The worker's answer to Hello, and then its heartbeat."""

    name: str
    state: str  # "probing", "measuring", "up", "draining", "drained", "failed" or "gpu lost"
    error: str | None
    resources: str
    build: str | None
    devices: tuple[Device, ...]
    hosts: tuple[str, ...]  # its addresses, for other workers to try
    weight_bytes_received: Count
    sockets: tuple[tuple[Count, ...], ...] = ()  # the CPUs that it offers on each
    disk_free: Count = 0
    builds: BuildReport = field(default_factory=BuildReport)

    def status(self) -> dict[str, Any]:
        fields = asdict(self)
        builds = fields.pop("builds")
        return fields | {"build_choice": builds.pop("choice")["build"], **builds}


# How any long job is going.


@dataclass(frozen=True)
class Progress(Message):
    phase: str
    done: Count
    total: Count


@dataclass(frozen=True)
class Ready(Message):
    pass


# A worker and its stage processes.


@dataclass(frozen=True)
class Speeds(Message):
    backend: str
    rates: Rates


# The control socket: one Command, then any number of Replies, then Ready or a Failure.


@dataclass(frozen=True)
class Command(Message):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Reply(Message):
    data: Any
