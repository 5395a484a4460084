"""Running a build on each card, every time in a fresh process with a time limit."""

import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence

import trio
from pydantic import TypeAdapter

from cake.host.cards import Gpu, Survey
from cake.service.builds.findings import HUNG, Card, Fault, Probe, diagnose, machine_fault
from cake.service.children import describe_exit, inherited

SECONDS = 180  # a first import of torch from a slow disk is most of it
_SURVEY_SECONDS = 60


async def survey() -> Survey:
    failure, output = await _run(sys.executable, ["cake.host.gpus"], {}, _SURVEY_SECONDS)
    if failure:
        return Survey(present=True, error=failure.strip().splitlines()[-1])
    return TypeAdapter(Survey).validate_json(output)


async def probe(
    build: str,
    machine: Survey | None = None,
    python: str = sys.executable,
    known: Sequence[Card] = (),
    trying: Callable[[Gpu], None] = lambda gpu: None,
) -> Probe:
    """`python` is the interpreter that has the build. The `known` cards are not tried again."""
    machine, cards = machine or await survey(), {card.gpu: card for card in known}
    for gpu in (gpu for gpu in machine.gpus if gpu not in cards):
        trying(gpu)
        cards[gpu] = await _try_card(python, build, machine.driver, gpu)
    found = tuple(cards[gpu] for gpu in machine.gpus)
    return Probe(machine.present, machine.driver, found, machine_fault(machine))


async def _try_card(python: str, build: str, driver: str | None, gpu: Gpu) -> Card:
    async def trial(name: str) -> Fault | None:
        only = {"CUDA_VISIBLE_DEVICES": gpu.uuid, "TORCH_DISABLE_NATIVE_JIT": "1"}
        failure, _ = await _run(python, [f"cake.worker.trials.{name}"], only, SECONDS)
        return diagnose(failure, build, driver, gpu) if failure else None

    if not gpu.uuid:
        return Card(gpu, Fault(f"cuda:{gpu.index} does not answer", "check `nvidia-smi`"))
    fault = await trial("basics")
    return Card(gpu, fault, None if fault else await trial("compiler"))


async def _run(
    python: str, arguments: Sequence[str], environment: Mapping[str, str], seconds: float
) -> tuple[str | None, bytes]:
    """What went wrong, if anything did, and the standard output."""
    process = await trio.lowlevel.open_process(
        [python, "-P", "-m", *arguments],
        env={**inherited(), **environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    assert process.stdout and process.stderr
    async with process.stdout, process.stderr:
        try:
            with trio.move_on_after(seconds):
                errors = b"".join([data async for data in process.stderr]).decode(errors="replace")
                output = b"".join([data async for data in process.stdout])  # a line at most
                status = await process.wait()
                return (errors or f"it {describe_exit(status)}") if status else None, output
            return HUNG, b""
        finally:
            process.kill()  # and do not wait: one that is stuck in the driver may never end
