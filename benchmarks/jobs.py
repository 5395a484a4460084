"""Checks of jobs and of pinned models. Run `python -m benchmarks.jobs [CHECK...]`."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import httpx
import numpy as np

from benchmarks.bench import MEDIUM, Bench, common_options, compared, ratios, run_checks
from benchmarks.servers import Machines, Server
from benchmarks.workloads import Timing
from cake.ctl.client import Client

_CLIENTS, _PROMPT_TOKENS, _ANSWER_TOKENS = 32, 32, 24
_PATH = "/v1/completions"
_PASSES = 16

Body = dict[str, Any]
Row = tuple[str, list[float], list[float], float]  # a name, rates, the other's, the least ratio


def _body(model: str, prompt: list[int], tokens: int) -> Body:
    fixed = {"temperature": 0, "ignore_eos": True}
    return {"model": model, "prompt": prompt, "max_tokens": tokens, **fixed}


class Checks:
    def __init__(self, bench: Bench, server: Server) -> None:
        self._bench, self._workloads = bench, bench.workloads
        self._source, self._url = str(bench.file), server.url
        self._control = Client(server.work / "master.sock")
        self._http = httpx.Client(base_url=server.url, timeout=600)

    def _load_only(self, *names: str, **options: object) -> None:
        """Anew, so that no prefix is cached."""
        for model in self._control.status()["models"]:
            self._control.ask("unload", id=model["id"])
        for name in names:
            self._control.ask("load", id=name, source=self._source, context=2048, **options)
            self._post(_body(name, self._workloads.excerpt("warm-up", 40), 4))
        self._bench.settle()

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

    def job(self) -> Iterator[Row]:
        count: int = self._bench.options.requests
        prompts = [self._workloads.excerpt(f"job {n}", _PROMPT_TOKENS) for n in range(count)]
        bodies = [_body("model", prompt, _ANSWER_TOKENS) for prompt in prompts]

        def rate(way: Callable[[list[Body]], int], run: int) -> float:
            self._load_only("model")
            start = time.perf_counter()
            assert way(bodies) == count * _ANSWER_TOKENS
            return count * _ANSWER_TOKENS / (time.perf_counter() - start)

        ways = {"job": partial(rate, self._as_job), "clients": partial(rate, self._from_clients)}
        rates = self._bench.alternate(ways, self._bench.runs)
        yield f"a job against {_CLIENTS} clients", rates["job"], rates["clients"], 1

    def pinned(self) -> Iterator[Row]:
        """In many short turns, since memory's speed can change within seconds. With no drafts."""
        names = "a", "b"
        self._load_only(*names, cpus="1", pin=True, draft="off")

        def ask(index: int, prompt: int, answer: int) -> Timing:
            excerpt = self._workloads.excerpt(f"pinned {time.perf_counter()}", prompt)
            return self._workloads.complete(self._url, excerpt, answer, model=names[index])

        # Decoding is bound by memory, so it can keep no more than plain reads do at that moment.
        blocks = [np.ones(32 << 20, np.int64) for _ in names]
        works: dict[str, tuple[Callable[[int], float], float]] = {
            "pinned model {}, prompts": (lambda index: 128 / ask(index, 128, 1).wait, 0.8),
            "pinned model {}, decoding": (lambda index: ask(index, 24, 24).after_first, 0.8),
            "core {}, plain memory reads in GB/s": (lambda index: _read(index, blocks[index]), 0),
        }
        turns = defaultdict(list)
        with ThreadPoolExecutor(len(names)) as pool:
            for _, (label, (work, _)) in product(range(8 * self._bench.runs), works.items()):
                first = pool.submit(work, 0).result()
                together = list(pool.map(work, (0, 1)))
                turns[label].append((together, [first, pool.submit(work, 1).result()]))
        for (label, (_, target)), index in product(works.items(), (0, 1)):
            together, alone = ([turn[side][index] for turn in turns[label]] for side in (0, 1))
            yield f"{label.format(index + 1)}, together against alone", together, alone, target


def _read(core: int, block: np.ndarray) -> float:
    """Binds the calling thread."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(os.getpid()))[core]})
    start = time.perf_counter()
    for _ in range(_PASSES):
        block.max()
    return _PASSES * block.nbytes / (time.perf_counter() - start) / 1e9


def _rows(bench: Bench, machines: Machines, check: Callable[[Checks], Iterator[Row]]) -> list[str]:
    with bench.serving(bench.cake(machines)) as server:
        rows = [*check(Checks(bench, server))]
    lines = []
    for name, ours, other, target in rows:
        met = "met" if median(ratios(ours, other)) >= target else "MISSED"
        verdict = f"; the target of {target}x is {met}" if target else ""
        lines.append(f"{machines.nodes} node(s), {name}: {compared(ours, other)}{verdict}")
    return lines


def job(bench: Bench) -> Iterator[str]:
    """A job against the same requests from 32 HTTP clients, in tokens/s."""
    for machines in bench.machines:
        yield from _rows(bench, machines, Checks.job)


def pinned(bench: Bench) -> list[str]:
    """Two models that are pinned to a core each, together against alone, in tokens/s."""
    return _rows(bench, replace(bench.machines[0], nodes=1), Checks.pinned)


if __name__ == "__main__":
    parser = common_options(__doc__, MEDIUM)
    parser.add_argument("--requests", type=int, default=80, help="in the job")
    run_checks(parser, job, pinned)
