"""What each worker of a running two-node cake holds in memory."""

from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.servers import Server
from cake.checkpoint.catalog import open_checkpoint


@dataclass(frozen=True)
class Footprint:
    resident: int  # the supervisor, its stage and its spare process
    share: int  # of the model's file
    kv: int


def footprints(server: Server, model: Path) -> list[Footprint]:
    checkpoint, _ = open_checkpoint(str(model), server.work / "master/catalog", lambda *_: None)
    spec, status, found = checkpoint.spec, server.status("master")["models"][0], []
    for stage in status["stages"]:
        layers = range(stage["first_layer"], stage["last_layer"] + 1)
        share = sum(t.size for t in {checkpoint.tensors[name] for name in spec.shapes(layers)})
        kv = status["kv_tokens_touched"] * len(layers) * 2 * spec.key_heads * spec.head_size * 2
        worker = psutil.Process(server.processes[int(stage["node"].removeprefix("worker"))].pid)
        resident = sum(process.memory_info().rss for process in [worker, *worker.children()])
        found.append(Footprint(resident, share, kv))
    return found
