"""Real daemons on loopback, and the workloads that the GPU targets name, through the HTTP API."""

import os
import random
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import yaml

from benchmarks.gpu.models import CONTEXT, Shape
from benchmarks.servers import Server, Setup, free_port
from benchmarks.workloads import Timing, Workloads

PROMPT, ANSWER, LONG_PROMPT, CLIENTS = 32, 256, 4096, 32

_BIN, _RUNS = Path(sys.executable).parent, 3


def _launch(model: Path, shape: Shape, device: str, stages: int, server: Server) -> None:
    def start(program: str, name: str, *options: object) -> None:
        places = ["--state-dir", server.work / name, "--socket", server.work / f"{name}.sock"]
        command = [_BIN / program, "--name", name, *places, "--no-discovery", "--device", device]
        server.start(sorted(os.sched_getaffinity(0)), *command, *options)

    placement: list[object] = ["--listen", "127.0.0.1:0"]
    if stages > 1:
        workers = {}
        for index in range(stages):
            address = f"127.0.0.1:{free_port()}"
            start("cake-worker", f"worker{index}", "--listen", address)
            first, end = (shape.layers * n // stages for n in (index, index + 1))
            layers = [f"model.layers.{first}-{end - 1}"]
            workers[f"worker{index}"] = {"host": address, "layers": layers}
        (topology := server.work / "topology.yaml").write_text(yaml.safe_dump(workers))
        placement = ["--no-local-worker", "--topology", topology]
    served = ["--model", model, "--alias", "model", "--api", f"127.0.0.1:{server.port}"]
    # A random model soon repeats itself, and drafts would then flatter it.
    options = ["--draft", "off", "--context", CONTEXT, "--kv-tokens", 2 * CONTEXT]
    start("cake-master", "master", *served, *options, *placement)


class Served:
    """Each figure is in tokens a second, and is the median of a few runs on fresh prompts."""

    def __init__(self, server: Server, model: Path, shape: Shape) -> None:
        self._server, self._workloads = server, Workloads(model.parent)
        self._ids, self._random = range(1, shape.vocabulary), random.Random(0)
        self._complete(PROMPT, 4)

    @property
    def notes(self) -> list[str]:
        (model,) = self._server.status("master")["models"]
        return [note for stage in model["stages"] for note in stage["notes"]]

    def _complete(self, prompt: int, answer: int) -> Timing:
        ids = self._random.choices(self._ids, k=prompt)
        return self._workloads.complete(self._server.url, ids, answer)

    def decode(self) -> float:
        return median(self._complete(PROMPT, ANSWER).after_first for _ in range(_RUNS))

    def prefill(self) -> float:
        timings = [self._complete(LONG_PROMPT, 1) for _ in range(_RUNS)]
        return LONG_PROMPT / median(timing.first - timing.sent for timing in timings)

    def clients(self) -> float:
        def run() -> float:
            with ThreadPoolExecutor(CLIENTS) as pool:
                timings = list(pool.map(self._complete, [128] * CLIENTS, [64] * CLIENTS))
            seconds = max(t.last for t in timings) - min(t.sent for t in timings)
            return sum(timing.tokens for timing in timings) / seconds

        return median(run() for _ in range(_RUNS))


@contextmanager
def serving(model: Path, shape: Shape, device: str, stages: int = 1) -> Iterator[Served]:
    setup = Setup("cake", stages, partial(_launch, model, shape, device, stages))
    with setup.running(model.parent) as server:
        yield Served(server, model, shape)
