"""Which CPUs a stage gets. A CPU is a physical core, known by the number of its first thread."""

from collections.abc import Collection, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

Sockets = Sequence[Sequence[int]]


class Claim(NamedTuple):
    """A stage's hold on its node's CPUs. With none of its own, it shares those that are left."""

    tenant: str = ""  # the model whose CPUs they are, which its draft model uses too
    cpus: tuple[int, ...] = ()
    pin: bool = False


def allocate(
    sockets: Sockets, taken: Collection[int], count: int | None, policy: str
) -> tuple[int, ...] | None:
    """`count` free CPUs, or with no count every CPU. None if the request must wait."""
    free = [[cpu for cpu in socket if cpu not in taken] for socket in sockets]
    count = count or sum(map(len, sockets))
    if not 0 < count <= sum(map(len, free)):
        return None
    if policy == "scatter":
        turns = zip_longest(*sorted(free, key=len, reverse=True))
        return tuple(sorted([cpu for cpu in chain(*turns) if cpu is not None][:count]))
    parts = _compact(free, count)
    if policy == "compact!" and len(parts) > len(_compact(sockets, count)):
        return None
    return tuple(sorted(chain(*parts)))


def _compact(free: Sockets, count: int) -> list[Sequence[int]]:
    """The last part comes from the smallest socket that holds it, which keeps large ones whole."""
    left, parts = sorted(free, key=len), []
    while count > len(left[-1]):
        parts.append(left.pop())
        count -= len(parts[-1])
    return [*parts, next(socket for socket in left if len(socket) >= count)[:count]]


def share(cpus: Sequence[int], index: int, sharers: int) -> Sequence[int]:
    """One of `sharers` even runs of `cpus`. They overlap only if there are too few to go round."""
    if sharers >= len(cpus):
        return [cpus[index % len(cpus)]]
    return cpus[len(cpus) * index // sharers : len(cpus) * (index + 1) // sharers]
