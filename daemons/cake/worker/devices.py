"""The devices that this worker offers, with their free memory and their measured speeds.

A speed is measured when a master first asks for it, and then kept.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import pynvml
import trio
from pydantic import TypeAdapter, ValidationError

from cake.host.cgroups import free_in_cgroup
from cake.host.cpus import Cpus
from cake.host.gpus import detect_gpus, free_memory, torch_build
from cake.service.daemon import FatalError
from cake.service.files import write_atomically
from cake.wire.messages import Device, Measure, Speeds
from cake.worker.processes import Processes

BASELINE = Measure(("BF16",), "bfloat16")  # whose prompt rate is a device's TFLOPS

_SPEEDS = "speeds-v1.json"
# What a stage's process takes before any tensor: the interpreter and LLVM, or a CUDA context.
_CPU_OVERHEAD, _CUDA_OVERHEAD = 200 << 20, 1 << 30


@dataclass(frozen=True)
class Offer:
    id: str
    name: str
    target: str  # for a stage: "cpu", or the card's UUID


def choose_devices(choice: str, cpus: Cpus) -> list[Offer]:
    try:
        gpus = [] if choice == "cpu" else detect_gpus()
    except pynvml.NVMLError as error:
        raise FatalError(f"cannot query the NVIDIA driver: {error}; or use --device cpu") from None
    if not gpus and choice in ("auto", "cpu"):
        return [Offer("cpu", f"{cpus.name}, {cpus.threads} threads", "cpu")]
    offers = {gpu.index: Offer(f"cuda:{gpu.index}", gpu.name, gpu.uuid) for gpu in gpus}
    wanted = [int(index) for index in choice.partition(":")[2].split(",") if index] or list(offers)
    if not wanted or not set(wanted) <= offers.keys():
        found = ", ".join(offer.id for offer in offers.values()) or "no NVIDIA card"
        raise FatalError(f"--device {choice} is not on this machine, which has {found}")
    if torch_build() == "cpu":
        raise FatalError(
            "this torch was built without CUDA; install one with it, or use --device cpu"
        )
    return [offers[index] for index in dict.fromkeys(wanted)]


class Devices:
    def __init__(
        self, offers: Sequence[Offer], cap: int | None, state: Path, processes: Processes
    ) -> None:
        """`cap` is the most that models may take on each device."""
        self.offers, self._cap, self._processes = offers, cap, processes
        self._path, self._adapter = state / _SPEEDS, TypeAdapter(dict[str, Speeds])
        self._suffix = f"{torch_build()} {version('cake-cluster')}"
        self._host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._known: dict[str, Speeds] = {}
        self._measuring = trio.Lock()
        with suppress(FileNotFoundError, ValidationError):
            self._known = self._adapter.validate_json(self._path.read_bytes())

    def _speeds(self, offer: Offer) -> tuple[str, Speeds]:
        key = f"{offer.target} {offer.name} {self._suffix}"
        return key, self._known.get(key, Speeds("", {}))

    async def measure(self, wanted: Measure) -> None:
        async with self._measuring:
            for offer in self.offers:
                key, speeds = self._speeds(offer)
                if kinds := tuple(k for k in wanted.kinds if wanted.key(k) not in speeds.rates):
                    async with self._processes.take() as stage:
                        await stage.link.send(Measure(kinds, wanted.dtype, offer.target))
                        new = await stage.link.receive(Speeds)
                    self._known[key] = Speeds(new.backend, speeds.rates | new.rates)
                    write_atomically(self._path, self._adapter.dump_json(self._known))

    def describe(self, held: Mapping[str, int]) -> tuple[Device, ...]:
        """`held` is what this worker's stages take now on each device."""
        return tuple(self._describe(offer, held.get(offer.id, 0)) for offer in self.offers)

    def _describe(self, offer: Offer, held: int) -> Device:
        speeds, on_cpu = self._speeds(offer)[1], offer.id == "cpu"
        pool, free, limits = (
            offer.target,
            None if on_cpu else free_memory(offer.target),
            [self._cap],
        )
        if free is None:  # the machine's own memory, which some cards share
            pool, free, own = self._host, psutil.virtual_memory().available, free_in_cgroup()
            limits.append(None if own is None else max(0, own + held - _CPU_OVERHEAD))
        _, prompt = speeds.rates.get(BASELINE.key("BF16"), (0, 0))
        return Device(
            id=offer.id,
            name=offer.name,
            backend=speeds.backend,
            tflops=round(2 * prompt / 1e12, 4),
            memory=min(limit for limit in (free + held, *limits) if limit is not None),
            pool=pool,
            pool_free=free,
            held=held,
            overhead=_CPU_OVERHEAD if on_cpu else _CUDA_OVERHEAD,
            rates=speeds.rates,
        )
