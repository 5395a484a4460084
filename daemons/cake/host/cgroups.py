"""The limits that a container or a systemd unit puts on this process, in cgroup v1 or v2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """Our group and its ancestors, any of which may hold the tightest limit."""
    with suppress(FileNotFoundError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for ancestor in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / (controller if controllers else "") / ancestor


def _numbers(group: Path, *names: str) -> list[int]:
    """Empty if a file is absent or says that there is no limit."""
    try:
        return [int(word) for name in names for word in (group / name).read_text().split()]
    except (OSError, ValueError):
        return []


def cpu_quota(root: Path = _ROOT) -> float | None:
    pairs = [
        _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for group in _groups("cpu", root)
    ]
    return min((pair[0] / pair[1] for pair in pairs if pair and pair[0] > 0), default=None)


def free_in_cgroup(root: Path = _ROOT) -> int | None:
    """None if nothing limits it. Cached files that nobody is using count as free."""
    free = []
    for group in _groups("memory", root):
        v2 = _numbers(group, "memory.max", "memory.current")
        if pair := v2 or _numbers(group, "memory.limit_in_bytes", "memory.usage_in_bytes"):
            stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            free.append(
                pair[0] - pair[1] + int(stats["inactive_file" if v2 else "total_inactive_file"])
            )
    return min(free, default=None)
