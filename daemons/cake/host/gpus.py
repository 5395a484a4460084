"""NVIDIA cards, through NVML, which starts no CUDA context."""

import os
import re
from dataclasses import dataclass
from importlib import util
from pathlib import Path

import pynvml

from cake.host.cgroups import total_memory


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, as nvidia-smi shows it. CUDA orders cards differently, so it gets `uuid`.
    uuid: str
    name: str
    memory: int


def detect_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    try:
        gpus = [_describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    return [gpu for gpu in gpus if _visible(gpu)]


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError_NotSupported:  # the card shares the machine's memory
        memory = total_memory()
    return Gpu(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), memory)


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
