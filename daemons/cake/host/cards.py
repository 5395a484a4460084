"""What a machine says of its NVIDIA cards. Apart from gpus.py, to spare its readers NVML."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    index: int  # NVML's, as nvidia-smi shows it. CUDA orders cards differently, so it gets `uuid`.
    uuid: str  # empty if the card does not answer
    name: str
    capability: tuple[int, int] | None = None


@dataclass(frozen=True)
class Survey:
    present: bool  # whether the machine has a card, usable or not
    driver: str | None = None
    gpus: tuple[Gpu, ...] = ()
    error: str | None = None  # NVML's own words
