"""NVIDIA cards, through NVML, which starts no CUDA context. Any one of its calls can fail.

Run as a module, it prints a Survey as JSON. A fresh process sees what a new stage would see, which
after a driver's change is not what a running one sees, and a call that hangs can be killed.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import pynvml

from cake.host.cards import Gpu, Survey

PCI = Path("/sys/bus/pci/devices")


@dataclass(frozen=True)
class Reading:
    free: int | None  # None if the card shares the machine's memory
    total: int | None = None
    load: float | None = None
    temperature: int | None = None


def survey() -> Survey:
    try:
        pynvml.nvmlInit()
        gpus = [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        driver = pynvml.nvmlSystemGetDriverVersion()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded) as error:
        return Survey(_on_the_bus(), error=str(error))
    except pynvml.NVMLError as error:  # a driver has answered, and under WSL no card is on the bus
        return Survey(present=True, error=str(error))
    if not gpus:
        return Survey(_on_the_bus(), driver)
    visible = tuple(filter(None, gpus))  # a user who hides every card means it
    return Survey(bool(visible), driver, visible)


def read(uuid: str) -> Reading:
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:
        return Reading(None)
    except pynvml.NVMLError:
        return Reading(0)  # a card that has stopped answering can hold nothing
    use = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    # Old drivers lack the first of these, and CUDA 14's will lack the second.
    gauges = pynvml.nvmlDeviceGetTemperatureV, pynvml.nvmlDeviceGetTemperature
    heat = next(filter(None, (_ask(g, handle, pynvml.NVML_TEMPERATURE_GPU) for g in gauges)), None)
    return Reading(int(memory.free), int(memory.total), use and use.gpu / 100, heat)


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    with suppress(pynvml.NVMLError, UnicodeDecodeError):  # driver 555 garbles names under WSL
        return query(*arguments)


def _gpu(index: int) -> Gpu | None:
    """None if it is hidden. Of a card that MIG has split, a process can use only one slice."""
    if (card := _ask(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
        return Gpu(index, "", "NVIDIA card") if _visible(index) else None
    places = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, card) or 0)
    slices = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, place) for place in places)
    for part in [handle for handle in slices if handle is not None] or [card]:
        uuid, whole = (_ask(pynvml.nvmlDeviceGetUUID, handle) or "" for handle in (part, card))
        if _visible(index, uuid, whole):
            name = _ask(pynvml.nvmlDeviceGetName, part) or "NVIDIA card"
            return Gpu(index, uuid, name, _ask(pynvml.nvmlDeviceGetCudaComputeCapability, card))
    return None


def _on_the_bus() -> bool:
    """A container sees the host's cards here, even those that were not passed in."""
    return any(
        vendor.read_text().strip() == "0x10de"
        and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in PCI.glob("*/vendor")
    )


def _visible(index: int, *uuids: str) -> bool:
    """NVML ignores CUDA_VISIBLE_DEVICES. CUDA reads it up to the first negative number."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return True
    names = list(takewhile(lambda name: name[:1] != "-", map(str.strip, listed.split(","))))
    starts = tuple(name for name in names if name.startswith(("GPU-", "MIG-")))
    return str(index) in names or any(uuid.startswith(starts) for uuid in uuids)


if __name__ == "__main__":
    print(json.dumps(asdict(survey())))
