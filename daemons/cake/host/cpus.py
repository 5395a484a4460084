"""The CPUs that this process may use."""

import math
import os
import platform
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from cake.host.cgroups import cpu_quota


@dataclass(frozen=True)
class Cpus:
    name: str
    sockets: tuple[int, ...]  # usable logical CPUs on each
    threads: int  # one for each physical core, within the cgroup's quota

    @property
    def resources(self) -> str:
        """Sockets by size, such as "2x8 cpus" or "5x2 1x6 cpus"."""
        sizes = sorted(Counter(self.sockets).items())
        return " ".join(f"{count}x{size}" for size, count in sizes) + " cpus"


def detect_cpus() -> Cpus:
    places = [_place(cpu) for cpu in os.sched_getaffinity(0)]
    sockets = Counter(package for package, _ in places)
    threads = min(len(set(places)), math.ceil(cpu_quota() or len(places)))
    return Cpus(_name(), tuple(sockets.values()), threads)


def _place(cpu: int) -> tuple[str, str]:
    """Its socket and core. Sandboxes may hide the topology."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        package, core = (
            topology / name for name in ("physical_package_id", "thread_siblings_list")
        )
        return package.read_text(), core.read_text()
    except OSError:
        return "", str(cpu)


def _name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
