"""The devices that this worker offers, each with its measured speed.

A speed is measured once and kept, which also keeps the split, and so the cached weights, the same
from one start to the next.
"""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pynvml
from pydantic import TypeAdapter, ValidationError

from cake.host.cgroups import total_memory
from cake.host.cpus import Cpus
from cake.host.gpus import detect_gpus, torch_build
from cake.service.daemon import FatalError
from cake.service.files import write_atomically
from cake.wire.messages import Device, Measure, Speed
from cake.worker.processes import Processes

_SPEEDS = "speeds-v1.json"


@dataclass(frozen=True)
class Offer:
    id: str
    name: str
    memory: int
    target: str  # for a stage: "cpu", or the card's UUID


def choose_devices(choice: str, cpus: Cpus) -> list[Offer]:
    cpu = Offer("cpu", f"{cpus.name}, {cpus.threads} threads", total_memory(), "cpu")
    try:
        gpus = [] if choice == "cpu" else detect_gpus()
    except pynvml.NVMLError as error:
        raise FatalError(f"cannot query the NVIDIA driver: {error}; or use --device cpu") from None
    if not gpus and choice in ("auto", "cpu"):
        return [cpu]
    offers = {gpu.index: Offer(f"cuda:{gpu.index}", gpu.name, gpu.memory, gpu.uuid) for gpu in gpus}
    wanted = [int(index) for index in choice.partition(":")[2].split(",") if index] or list(offers)
    if not wanted or not set(wanted) <= offers.keys():
        found = ", ".join(offer.id for offer in offers.values()) or "no NVIDIA card"
        raise FatalError(f"--device {choice} is not on this machine, which has {found}")
    if torch_build() == "cpu":
        raise FatalError(
            "this torch was built without CUDA; install one with it, or use --device cpu"
        )
    return [offers[index] for index in dict.fromkeys(wanted)]


async def measure(offer: Offer, processes: Processes, state: Path) -> Device:
    adapter = TypeAdapter(dict[str, Speed])
    try:
        known = adapter.validate_json((state / _SPEEDS).read_bytes())
    except (FileNotFoundError, ValidationError):
        known = {}
    key = f"{offer.target} {offer.name} {torch_build()} {version('cake-cluster')}"
    if key not in known:
        async with processes.take() as stage:
            await stage.link.send(Measure(offer.target))
            known[key] = await stage.link.receive(Speed)
        write_atomically(state / _SPEEDS, adapter.dump_json(known))
    return Device(offer.id, offer.name, offer.memory, known[key].tflops, known[key].backend)
