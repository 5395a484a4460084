"""NVIDIA cards, through NVML, which starts no CUDA context. Any one of its calls can fail.

Run as a module, it prints a Survey as JSON. A fresh process sees what a new stage would see, which
after a driver's change is not what a running one sees, and a call that hangs can be killed.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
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
    visible = tuple(filter(_visible, gpus))  # a user who hides every card means it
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
    heat = _ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU)
    return Reading(int(memory.free), int(memory.total), use and use.gpu / 100, heat)


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    with suppress(pynvml.NVMLError):
        return query(*arguments)


def _gpu(index: int) -> Gpu:
    if (handle := _ask(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
        return Gpu(index, "", "NVIDIA card")
    return Gpu(
        index,
        _ask(pynvml.nvmlDeviceGetUUID, handle) or "",
        _ask(pynvml.nvmlDeviceGetName, handle) or "NVIDIA card",
        _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
    )


def _on_the_bus() -> bool:
    """A container sees the host's cards here, even those that were not passed in."""
    return any(
        vendor.read_text().strip() == "0x10de"
        and vendor.with_name("class").read_text().startswith("0x03")
        for vendor in PCI.glob("*/vendor")
    )


def _visible(gpu: Gpu) -> bool:
    """NVML ignores CUDA_VISIBLE_DEVICES."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return True
    names = [name.strip() for name in listed.split(",")]
    return any(
        n == str(gpu.index) or (n.startswith("GPU-") and gpu.uuid.startswith(n)) for n in names
    )


if __name__ == "__main__":
    print(json.dumps(asdict(survey())))
