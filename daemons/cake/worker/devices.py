"""The devices that this worker offers, with their free memory and their measured speeds.

A speed is measured when a master first asks for it, and then kept.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import trio
from pydantic import TypeAdapter, ValidationError

from cake.host import gpus
from cake.host.builds import own_build
from cake.host.cgroups import free_in_cgroup
from cake.host.cpus import Cpus
from cake.service.builds.verdict import Verdict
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
    uuid: str = ""  # a card's
    triton: bool = True

    @property
    def target(self) -> str:
        """What a stage opens its back end with."""
        return (self.uuid or "cpu") + ("" if self.triton else " torch")


def offers_of(verdict: Verdict, cpus: Cpus) -> list[Offer]:
    offers = [
        Offer(f"cuda:{gpu.index}", gpu.name, gpu.uuid, triton=not card.triton)
        for card in verdict.cards
        for gpu in [card.gpu]
    ]
    return offers + [Offer("cpu", f"{cpus.name}, {cpus.threads} threads")] * verdict.cpu


class Devices:
    def __init__(self, cap: int | None, state: Path, processes: Processes) -> None:
        """`cap` is the most that models may take on each device."""
        self.offers: list[Offer] = []
        self._cap, self._processes = cap, processes
        self._path, self._adapter = state / _SPEEDS, TypeAdapter(dict[str, Speeds])
        self._build, self._version = own_build(), version("cake-cluster")
        self._host = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._known: dict[str, Speeds] = {}
        self._measuring = trio.Lock()
        with suppress(FileNotFoundError, ValidationError):
            self._known = self._adapter.validate_json(self._path.read_bytes())

    def _speeds(self, offer: Offer) -> tuple[str, Speeds]:
        build = self._build if offer.uuid else "numba"  # the CPU's kernels owe nothing to torch
        key = f"{offer.target} {offer.name} {build} {self._version}"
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
        reading = gpus.Reading(None) if on_cpu else gpus.read(offer.uuid)
        pool, free, total, limits = offer.uuid, reading.free, reading.total, [self._cap]
        if free is None:  # the machine's own memory, which some cards share
            memory, own = psutil.virtual_memory(), free_in_cgroup()
            pool, free, total = self._host, memory.available, memory.total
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
            total=total or 0,
            load=reading.load,
            temperature=reading.temperature,
        )
