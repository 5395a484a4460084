"""Figures for cake alone, each as a line of text: memory, the planner's accuracy, a cold start."""

import json
from collections.abc import Iterator
from datetime import datetime

import psutil

from benchmarks.servers import Server
from benchmarks.workloads import Workloads
from cake.cluster.costs import ANSWER_TOKENS, PROMPT_TOKENS


def memory(server: Server) -> Iterator[str]:
    """Of each worker: the supervisor, its stage and its spare process."""
    model = server.model()
    for stage in model["stages"]:
        share = stage["memory"]["weights"]
        kv = stage["memory"]["kv"] * model["kv_tokens_touched"] // model["kv_tokens"]
        worker = psutil.Process(server.processes[int(stage["node"].removeprefix("worker"))].pid)
        resident = sum(process.memory_info().rss for process in [worker, *worker.children()])
        sizes = (size >> 20 for size in (resident, share, kv, resident - share - kv))
        yield "a worker's {} MiB resident = {} of the file + {} of KV + {} more".format(*sizes)


def prediction(server: Server, workloads: Workloads) -> Iterator[str]:
    model = server.model()
    timing = workloads.complete(
        server.url, workloads.excerpt("typical", PROMPT_TOKENS), ANSWER_TOKENS
    )
    measured = {
        "prompt": PROMPT_TOKENS / timing.wait,
        "decode": timing.after_first,
    }
    for name, rate in measured.items():
        predicted = model["predicted"][name]
        figures = f"predicted {predicted:.1f}, measured {rate:.1f} ({predicted / rate - 1:+.0%})"
        yield f"{len(model['stages'])} stage(s), typical {name}: {figures}"


def cold_start(server: Server) -> Iterator[str]:
    """From the first worker's first byte to the last worker's last."""
    entries = [
        json.loads(line) for line in server.log.read_text().splitlines() if '"worker"' in line
    ]
    starts, ends = (
        [datetime.fromisoformat(e["timestamp"]) for e in entries if e["event"] == event]
        for event in ("fetching", "fetched")
    )
    if size := sum(node["weight_bytes_received"] for node in server.status("master")["nodes"]):
        rate = size / (max(ends) - min(starts)).total_seconds()
        yield f"cold start: {size / 1e6:.0f} MB of weights moved at {rate / 1e6:.0f} MB/s"
