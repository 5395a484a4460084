"""The limits that a container or a systemd unit puts on this process, in cgroup v1 or v2."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_ROOT = Path("/")
_UNLIMITED = 1 << 62  # v1 has no word for it, and gives a number above this
_MEMORY = {  # in v2 and in v1: the file with the limit, that with the use, and the key of the cache
    "memory.max": ("memory.current", "inactive_file"),
    "memory.limit_in_bytes": ("memory.usage_in_bytes", "total_inactive_file"),
}


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Our group and its ancestors, any of which may hold the tightest limit."""
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for ancestor in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor


def _numbers(*files: Path) -> list[int]:
    """Empty if a file is absent or says that there is no limit."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def cpu_quota(root: Path = _ROOT) -> float | None:
    pairs = [
        _numbers(group / "cpu.max")
        or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        for group in _groups("cpu", root)
    ]
    return min((pair[0] / pair[1] for pair in pairs if pair and pair[0] > 0), default=None)


@cache
def _memory_limits(root: Path) -> list[Path]:
    """Looked for once, since a worker reads them at every heartbeat."""
    files = (group / name for group in _groups("memory", root) for name in _MEMORY)
    return [file for file in files if file.exists()]


def free_in_cgroup(root: Path = _ROOT) -> int | None:
    """None if nothing limits it. Cached files that nobody is using count as free."""
    free = []
    for file in _memory_limits(root):
        if (limit := _numbers(file)) and limit[0] < _UNLIMITED:
            usage, cached = _MEMORY[file.name]
            stats = dict(map(str.split, file.with_name("memory.stat").read_text().splitlines()))
            free.append(limit[0] - int(file.with_name(usage).read_text()) + int(stats[cached]))
    return min(free, default=None)
