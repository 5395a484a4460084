"""What a probe found, and from a failure's text to its cause and remedy. No I/O."""

from dataclasses import dataclass
from typing import Literal

from cake.host.builds import BUILDS, title
from cake.host.cards import Gpu, Survey

HUNG = "the probe did not finish in time"
WRONG = "differs from the CPU's result"


@dataclass(frozen=True)
class Fault:
    cause: str
    remedy: str
    kind: Literal["failed", "busy", "machine", "lost"] = "failed"

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


@dataclass(frozen=True)
class Card:
    gpu: Gpu
    fault: Fault | None = None
    triton: Fault | None = None  # which costs only the tuned kernels


@dataclass(frozen=True)
class Probe:
    present: bool  # whether the machine has a card at all
    driver: str | None = None
    cards: tuple[Card, ...] = ()
    fault: Fault | None = None  # which kept every card from being tried

    @property
    def good(self) -> tuple[Card, ...]:
        return tuple(card for card in self.cards if not card.fault)

    @property
    def faults(self) -> list[Fault]:
        return [fault for fault in (self.fault, *(card.fault for card in self.cards)) if fault]

    @property
    def is_blameless(self) -> bool:
        """Whether it met a fault that may pass, and that says nothing against the build."""
        return self.has("busy", "machine", "lost")

    def has(self, *kinds: str) -> bool:
        return any(fault.kind in kinds for fault in self.faults)


NO_CARD = Fault("this machine has no NVIDIA card", "it computes on its CPU")

_NO_DRIVER = Fault(
    "the machine has an NVIDIA card, but no driver answers",
    "install the driver or wait for it to load, and for a container, install the NVIDIA Container "
    "Toolkit and run `make node` again",
    "machine",
)
_MISMATCH = Fault(
    "the driver's kernel module and its library are of different versions",
    "restart the machine to finish the driver's upgrade",
    "machine",
)
_NOT_READY = Fault(
    "the driver is not ready for CUDA",
    "wait for it, load its nvidia_uvm module, or restart the machine",
    "machine",
)
_LOST = Fault(
    "the GPU has been taken from this process, as `systemctl daemon-reload` does to a container",
    "restart the container, and have the NVIDIA Container Toolkit use CDI so that it cannot recur",
    "lost",
)
_NEWER = "upgrade the NVIDIA driver"


def machine_fault(survey: Survey) -> Fault | None:
    if not survey.present:
        return NO_CARD
    if survey.gpus:
        return None
    error = (survey.error or "").lower()
    if "unknown error" in error:
        return _LOST
    if "mismatch" in error:
        return _MISMATCH
    if not error or "not found" in error or "not loaded" in error:
        return _NO_DRIVER
    return Fault(f"the driver does not answer: {survey.error}", "check `nvidia-smi`", "machine")


def foreseen(build: str, survey: Survey) -> Fault | None:
    """Why a build would fail here, which saves fetching it."""
    row, version = BUILDS[build], (survey.driver or "").partition(".")[0]
    if version.isdecimal() and int(version) < row.driver:
        return _old_driver(build, survey.driver)
    if all(gpu.capability and gpu.capability < row.capability for gpu in survey.gpus):
        return _old_card(build, survey.gpus[0])
    return None


def diagnose(output: str, build: str, driver: str | None, gpu: Gpu) -> Fault:
    """`output` is what a failed trial printed."""
    card, named = f"cuda:{gpu.index} ({gpu.name})", f"the {title(build)} build"
    busy = Fault(f"{card} is full or in exclusive use", "unload what is using it", "busy")
    headers = Fault(
        "Triton cannot compile its launcher", "install gcc and Python's headers (python3-dev)"
    )
    signs = {
        "Found no NVIDIA driver": _NO_DRIVER,
        "driver on your system is too old": _old_driver(build, driver),
        "driver version is insufficient": _old_driver(build, driver),
        "unsupported display driver": _MISMATCH,
        "CUDA unknown error": _NOT_READY,
        "system not yet initialized": _NOT_READY,
        "no kernel image is available": _old_card(build, gpu),
        "busy or unavailable": busy,
        "out of memory": busy,
        "CUBLAS_STATUS_ALLOC_FAILED": busy,
        "device kernel image is invalid": Fault(f"Triton's code is too new for {card}", _NEWER),
        "Failed to find C compiler": headers,
        "Python.h": headers,
        "not compiled with CUDA": Fault(
            f"{named} of torch has no CUDA", "install a CUDA build, as `cake-node` does by itself"
        ),
        HUNG: Fault(f"{card} hung under {named}", "look for Xid errors in `dmesg`, and restart"),
        WRONG: Fault(
            f"{card} computes wrongly under {named}: {_last_line(output)}",
            f"{_NEWER}, and if that is no help, test the card",
        ),
    }
    unknown = Fault(f"{card} failed under {named}: {_last_line(output)}", "check `nvidia-smi`")
    return next((fault for sign, fault in signs.items() if sign in output), unknown)


def _last_line(output: str) -> str:
    """CUDA's errors go on for some lines after the one that matters."""
    lines = output.strip().splitlines() or ["no output"]
    return next((line for line in reversed(lines) if "Error:" in line), lines[-1])[:300]


def _old_driver(build: str, driver: str | None) -> Fault:
    needed = f" to {BUILDS[build].driver} or later" if build in BUILDS else ""
    version = (driver or "").partition(".")[0]
    return Fault(f"driver {version} is too old for {title(build)}", _NEWER + needed)


def _old_card(build: str, gpu: Gpu) -> Fault:
    return Fault(
        f"the {title(build)} build has no code for cuda:{gpu.index} ({gpu.name})",
        "cards before Turing need cake installed natively, over torch's cu126 build",
    )
