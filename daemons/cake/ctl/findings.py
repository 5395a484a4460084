"""What `doctor` finds, and the checks that are the same with and without a daemon."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cake.cluster.placement import size

_LITTLE_MEMORY, _LITTLE_DISK = 512 << 20, 1 << 30  # less than the smallest useful model needs


@dataclass(frozen=True)
class Finding:
    check: str
    text: str
    remedy: str | None = None  # a fault always has one

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.remedy is None, **vars(self)}


def builds(where: str, driver: str | None, probes: list[dict[str, Any]]) -> Iterator[Finding]:
    """One build that passes is enough."""
    if driver or probes:
        remedy = "install the NVIDIA driver until nvidia-smi works; give a container the GPU"
        text = f"NVIDIA driver {driver}" if driver else "no NVIDIA driver answers"
        yield Finding("driver", f"{where}: {text}", None if driver else remedy)
    else:
        yield Finding("driver", f"{where}: no NVIDIA card is in use, so no driver is needed")
    usable = any(probe["passed"] for probe in probes)
    remedy = "mend the cause above, or start the node with --device cpu"
    for probe in probes:
        text = f"{where}: {probe['build']} {'passed' if probe['passed'] else 'failed'}"
        yield Finding("probe", f"{text}: {probe['text']}", None if usable else remedy)


def memory(where: str, free: int) -> Finding:
    remedy = "close other programs there, or raise --memory or the container's limit"
    text = f"{where}: {size(free)} for models"
    return Finding("memory", text, remedy if free < _LITTLE_MEMORY else None)


def disk(where: str, free: int, setting: str = "--state-dir") -> Finding:
    remedy = f"free some space, or choose another disk with {setting}"
    return Finding("disk", f"{where}: {size(free)} free", remedy if free < _LITTLE_DISK else None)
