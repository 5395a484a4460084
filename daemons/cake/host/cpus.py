"""The CPUs that this process may use. A CPU is a physical core, known by its first thread."""

import math
import os
import platform
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from cake.host.cgroups import cpu_quota

_ROOT = Path("/")


@dataclass(frozen=True)
class Cpus:
    name: str
    cores: Mapping[int, frozenset[int]]  # the hardware threads of each CPU in the affinity mask
    sockets: tuple[tuple[int, ...], ...]  # the CPUs on each
    threads: int  # how many of them may compute at once
    pin: bool = False  # whether every stage is bound to its CPUs

    @property
    def resources(self) -> str:
        """Sockets by size, such as "2x8 cpus" or "5x2 1x6 cpus"."""
        sizes = sorted(Counter(map(len, self.sockets)).items())
        return " ".join(f"{count}x{size}" for size, count in sizes) + " cpus"


def detect_cpus(root: Path = _ROOT, mask: Collection[int] | None = None) -> Cpus:
    """The affinity mask already reflects a cgroup's cpuset."""
    places: dict[tuple[str, str], dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for thread in sorted(mask or os.sched_getaffinity(0)):
        socket, core = _place(root / f"sys/devices/system/cpu/cpu{thread}")
        places[socket][core].add(thread)
    cores = {min(core): frozenset(core) for on in places.values() for core in on.values()}
    sockets = tuple(tuple(map(min, on.values())) for on in places.values())
    threads = min(len(cores), math.ceil(cpu_quota(root) or len(cores)))
    return Cpus(_name(root), cores, sockets, threads)


def _place(cpu: Path) -> tuple[tuple[str, str], str]:
    """Its socket, which is a NUMA node within a package, and its core. Sandboxes may hide them."""
    node = "".join(path.name for path in cpu.glob("node[0-9]*"))
    try:
        package = (cpu / "topology/physical_package_id").read_text()
        return (node, package), (cpu / "topology/thread_siblings_list").read_text()
    except OSError:
        return (node, ""), cpu.name


def _name(root: Path) -> str:
    lines = (root / "proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
