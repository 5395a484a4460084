"""NVIDIA cards, through NVML, which starts no CUDA context."""

import os
import re
from dataclasses import dataclass
from importlib import util
from pathlib import Path

import pynvml


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, as nvidia-smi shows it. CUDA orders cards differently, so it gets `uuid`.
    uuid: str
    name: str


def detect_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    gpus = [
        Gpu(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle))
        for index, handle in enumerate(handles)
    ]
    return [gpu for gpu in gpus if _visible(gpu)]


def free_memory(uuid: str) -> int | None:
    """None if the card shares the machine's memory. Call `detect_gpus` first."""
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).free)
    except pynvml.NVMLError_NotSupported:
        return None
    except pynvml.NVMLError:
        return 0  # a card that has stopped answering can hold nothing


def _visible(gpu: Gpu) -> bool:
    """NVML ignores CUDA_VISIBLE_DEVICES."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return True
    names = [name.strip() for name in listed.split(",")]
    return any(
        n == str(gpu.index) or (n.startswith("GPU-") and gpu.uuid.startswith(n)) for n in names
    )


def torch_build() -> str:
    """Such as "cu13", "cu129" or "cpu", learnt without importing torch."""
    spec = util.find_spec("torch")
    assert spec and spec.origin
    text = Path(spec.origin).with_name("version.py").read_text()
    cuda = re.search(r"^cuda\b.*= ['\"](\d+)\.(\d+)", text, re.MULTILINE)
    return f"cu{cuda[1]}{cuda[2].removesuffix('0')}" if cuda else "cpu"
