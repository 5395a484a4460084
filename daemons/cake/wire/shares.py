"""What a worker and its stage process tell each other about CPUs."""

from dataclasses import dataclass

from cake.wire.messages import Count, Message


@dataclass(frozen=True)
class Share(Message):
    """Compute with `threads` threads, on `cpus`. If `pinned`, there is one of those for each."""

    threads: Count
    cpus: tuple[Count, ...]
    pinned: bool


@dataclass(frozen=True)
class Activity(Message):
    busy: bool
