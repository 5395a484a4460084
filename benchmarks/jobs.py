"""Two checks: a job against 32 HTTP clients, and two models that are pinned to a core each.

Run as `python -m benchmarks.jobs`. It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np

from benchmarks.peer import Peer, download
from benchmarks.servers import Server, cake_setups
from benchmarks.workloads import Workloads
from cake.ctl.client import Client
from cake.host.cpus import detect_cpus

_CLIENTS, _PROMPT_TOKENS, _ANSWER_TOKENS = 32, 32, 24
_PATH = "/v1/completions"

Body = dict[str, Any]
Row = tuple[str, float, float, float]  # what is compared, its rate, the other's, the least ratio


def _body(model: str, prompt: list[int], tokens: int) -> Body:
    fixed = {"temperature": 0, "ignore_eos": True}
    return {"model": model, "prompt": prompt, "max_tokens": tokens, **fixed}


class Checks:
    def __init__(self, server: Server, model: Path, workloads: Workloads, runs: int) -> None:
        self._source, self._workloads, self._runs = str(model), workloads, runs
        self._control = Client(server.work / "master.sock")
        self._http = httpx.Client(base_url=server.url, timeout=600)

    def _load_only(self, *names: str, **options: object) -> None:
        """Anew, so that no prefix is cached."""
        for model in self._control.status()["models"]:
            self._control.ask("unload", id=model["id"])
        for name in names:
            self._control.ask("load", id=name, source=self._source, context=2048, **options)
            self._post(_body(name, self._workloads.excerpt("warm-up", 40), 4))
        time.sleep(1.5)  # in which the workers' spare processes finish their imports

    def _post(self, body: Body) -> int:
        usage = self._http.post(_PATH, json=body).raise_for_status().json()["usage"]
        return int(usage["completion_tokens"])

    def _from_clients(self, bodies: list[Body]) -> int:
        with ThreadPoolExecutor(_CLIENTS) as pool:
            return sum(pool.map(self._post, bodies))

    def _as_job(self, bodies: list[Body]) -> int:
        """From the first line's upload to the last result's download."""
        requests = (
            {"custom_id": str(n), "method": "POST", "url": _PATH, "body": body}
            for n, body in enumerate(bodies)
        )
        lines = [(n, json.dumps(request).encode()) for n, request in enumerate(requests, 1)]
        upload = self._control.ask("job_open")
        self._control.ask("job_add", upload=upload, lines=lines)
        id = self._control.ask("submit", upload=upload, name=None, source=self._source)["id"]
        self._control.ask("job", id=id, wait=True)
        output = b"".join(self._control.replies("job_results", id=id)).splitlines()
        return sum(json.loads(x)["response"]["body"]["usage"]["completion_tokens"] for x in output)

    def job(self, label: str, count: int) -> Row:
        prompts = [self._workloads.excerpt(f"job {n}", _PROMPT_TOKENS) for n in range(count)]
        bodies = [_body("model", prompt, _ANSWER_TOKENS) for prompt in prompts]
        rates: tuple[list[float], list[float]] = [], []
        for _ in range(self._runs):
            for way, found in zip((self._as_job, self._from_clients), rates, strict=True):
                self._load_only("model")
                start = time.perf_counter()
                assert way(bodies) == count * _ANSWER_TOKENS
                found.append(count * _ANSWER_TOKENS / (time.perf_counter() - start))
        return f"a job against {_CLIENTS} clients, {label}", median(rates[0]), median(rates[1]), 1

    def pinned(self, tokens: int) -> Iterator[Row]:
        """Without drafts, so that every run does the same work."""
        names = "a", "b"
        self._load_only(*names, cpus="1", pin=True, draft="off")

        def rate(prompt: int, answer: int, index: int) -> float:
            start = time.perf_counter()
            excerpt = self._workloads.excerpt(f"pinned {start}", prompt)
            self._post(_body(names[index], excerpt, answer))
            return max(prompt, answer) / (time.perf_counter() - start)

        # Decoding is bound by memory, so it can keep no more than plain reads do at that moment.
        works: dict[str, tuple[Callable[[int], float], float]] = {
            "pinned model {}, prompts": (partial(rate, 512, 1), 0.8),
            "pinned model {}, decoding": (partial(rate, 24, tokens), 0.8),
            "core {}, plain memory reads in GB/s": (_read_memory, 0),
        }
        both, runs = range(len(names)), defaultdict(list)
        with ThreadPoolExecutor(len(names)) as pool:
            for _, (label, (work, _)) in product(range(self._runs), works.items()):
                at_once = list(pool.map(work, both))
                runs[label].append((at_once, [pool.submit(work, i).result() for i in both]))
        for (label, (_, target)), index in product(works.items(), both):
            together, alone = (median(run[side][index] for run in runs[label]) for side in (0, 1))
            yield (
                f"{label.format(index + 1)}: beside the other, against alone",
                together,
                alone,
                target,
            )


def _read_memory(core: int) -> float:
    """Binds the calling thread."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(os.getpid()))[core]})
    block, passes = np.ones(32 << 20, np.int64), 60
    start = time.perf_counter()
    for _ in range(passes):
        block.max()
    return passes * block.nbytes / (time.perf_counter() - start) / 1e9


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.jobs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--kind", default="Q4_K_M")
    parser.add_argument("--nodes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--requests", type=int, default=80)
    parser.add_argument("--tokens", type=int, default=128, help="that each pinned model decodes")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/cake-bench")
    return parser.parse_args()


def main() -> None:
    options, rows = _options(), list[Row]()
    model = Peer(options.folder).gguf(options.model, options.kind)
    workloads = Workloads(download(options.model))
    for setup in (s for s in cake_setups(model) if s.nodes in options.nodes):
        # Each has its own state, since a master would load the last one's models again.
        with TemporaryDirectory(dir=options.folder) as work, setup.running(Path(work)) as server:
            checks = Checks(server, model, workloads, options.runs)
            rows.append(checks.job(f"{setup.nodes} node(s)", options.requests))
            if setup.nodes == 1:
                rows += checks.pinned(options.tokens)
    print(f"{model.name} on {detect_cpus().name}, median of {options.runs} runs, tokens/s\n")
    print("| Check | Measured | Against | Ratio | Target |\n|---|---|---|---|---|")
    for name, ours, other, target in rows:
        print(f"| {name} | {ours:.1f} | {other:.1f} | {ours / other:.2f}x | {target or ''} |")
    sys.exit(any(ours < target * other for _, ours, other, target in rows))


if __name__ == "__main__":
    main()
