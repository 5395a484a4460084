"""What the path from a request to a step costs. Run `python -m benchmarks.engine [CHECK...]`.

steps     the time of a step apart from the model, taken with a model that has next to no weights
sampling  choosing one token from 151,936
grammar   decoding with a JSON Schema against decoding without
drafts    prose with no drafts, with lookups, with a draft model and with a useless one
fairness  a stream's tokens while a 4,000-token prompt arrives
"""

import argparse
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
import psutil

from benchmarks.peer import Peer, download
from benchmarks.servers import Server, cake_setups
from benchmarks.workloads import Workloads
from cake.host.heap import reuse_large_buffers
from cake.model.sampling import describe, sample
from cake.wire.stages import Sampling

_PERSON = {"name": {"type": "string"}, "born": {"type": "integer"}, "about": {"type": "string"}}
_PEOPLE = {
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
}
_PEOPLE_FORMAT = {"type": "json_schema", "json_schema": {"name": "people", "schema": _PEOPLE}}


def _arrivals(url: str, path: str, body: dict[str, Any], times: list[float]) -> int:
    """Notes in `times` when each event comes, and returns the number of tokens."""
    body = body | {"model": "model", "stream": True, "stream_options": {"include_usage": True}}
    with httpx.stream("POST", url + path, json=body, timeout=600) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {") and '"role"' not in line:
                times.append(time.perf_counter())
                last = line
    return int(json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"])


class Checks:
    def __init__(self, options: argparse.Namespace, work: Path) -> None:
        self._options, self._work, self._peer = options, work, Peer(options.folder)
        self._workloads = Workloads(download(options.model))

    def _servers(self, *options: object, model: Path | None = None) -> Iterator[tuple[int, Server]]:
        model = model or self._peer.gguf(self._options.model, self._options.kind)
        for setup in cake_setups(model, *options):
            if setup.nodes in self._options.nodes:
                with setup.running(self._work) as server:
                    self._workloads.warm_up(server.url)
                    yield setup.nodes, server

    def _random_model(self) -> Path:
        import transformers

        sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
        config = transformers.LlamaConfig(vocab_size=49152, num_attention_heads=1, **sizes)
        model, folder = transformers.LlamaForCausalLM(config), self._work / "random"
        model.bfloat16().save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(download(self._options.model) / name, folder / name)
        return folder

    def steps(self) -> Iterator[str]:
        options, tokens = ("--strategy=proportional", "--cpus=1"), 1500
        for nodes, server in self._servers(*options, model=self._random_model()):
            family = [psutil.Process(process.pid) for process in server.processes]
            family += [child for process in family for child in process.children(recursive=True)]
            before = [sum(process.cpu_times()[:2]) for process in family]
            steps = server.status("master")["models"][0]["totals"]["steps"]
            timing = self._workloads.complete(server.url, [5], tokens)
            steps = server.status("master")["models"][0]["totals"]["steps"] - steps
            used = [sum(p.cpu_times()[:2]) - then for p, then in zip(family, before, strict=True)]
            master, wall = used[len(server.processes) - 1], timing.last - timing.first
            each = (1e3 * seconds / steps for seconds in (wall, master, sum(used) - master))
            figures = (
                "{:.2f} ms a step, with CPU time of {:.2f} in the master and {:.2f} in workers"
            )
            yield f"{nodes} node(s): {figures.format(*each)} (target for one node: 1 ms)"

    def sampling(self) -> Iterator[str]:
        reuse_large_buffers()  # as a stage does
        rng = np.random.default_rng(0)
        logits = rng.normal(0, 2.5, 151_936).astype(np.float32)
        logits[:8] += np.linspace(18, 14, 8)
        seen = (rng.zipf(1.3, 4000) % len(logits)).astype(np.int32)
        for name, settings in {
            "greedy": Sampling(0),
            "temperature alone": Sampling(1),
            "top-p": Sampling(1, 0, 0.95),
            "top-p and penalties after 4,000 tokens": Sampling(1, 0, 0.95, 0, 1.1, 0.5, 0.5),
            "top-k too": Sampling(0.7, 20, 0.8, 0, 1.1, 0.5, 0.5),
        }.items():
            began, history = time.process_time(), seen if settings.penalizes else seen[:0]
            for position in range(200):
                sample(logits.copy(), describe(0, settings, position, history, 3000))
            yield f"{name}: {(time.process_time() - began) / 200 * 1e3:.2f} ms"

    def _chat_rate(self, url: str, clients: int, extra: dict[str, Any]) -> float:
        def ask(client: int) -> float:
            task = f"List {100 + client} scientists in JSON, with name, born and about for each."
            body = {"messages": [{"role": "user", "content": task}], "temperature": 0} | extra
            body |= {"max_tokens": self._options.tokens}
            tokens = _arrivals(url, "/v1/chat/completions", body, times := list[float]())
            return (tokens - 1) / (times[-1] - times[0])

        with ThreadPoolExecutor(clients) as pool:
            return sum(pool.map(ask, range(clients)))

    def grammar(self) -> Iterator[str]:
        both: tuple[dict[str, Any], ...] = {"ignore_eos": True}, {"response_format": _PEOPLE_FORMAT}
        for nodes, server in self._servers("--draft=off"):
            for clients in (1, 8):
                runs = [
                    [self._chat_rate(server.url, clients, extra) for extra in both]
                    for _ in range(self._options.runs)
                ]
                free, bound = map(median, zip(*runs, strict=True))
                figures = f"{free:.1f} tokens/s free, {bound:.1f} bound ({bound / free - 1:+.1%})"
                yield f"{nodes} node(s), {clients} client(s): {figures} (target: -10%)"

    def drafts(self) -> Iterator[str]:
        """A model with random weights stands for a draft model that is never right."""
        small = self._peer.gguf(self._options.draft, "Q8_0")
        choices = {"off": "off", "ngram": "ngram", "model": small, "useless": self._random_model()}
        rates: dict[tuple[int, str], list[float]] = defaultdict(list)
        for run in range(self._options.runs):
            prompt = self._workloads.excerpt(f"drafts {run}", 48)
            for name, draft in choices.items():
                for nodes, server in self._servers(f"--draft={draft}"):
                    timing = self._workloads.complete(server.url, prompt, self._options.tokens)
                    rates[nodes, name].append(timing.after_first)
        for (nodes, name), values in sorted(rates.items()):
            ratio = median(values) / median(rates[nodes, "off"])
            yield f"{nodes} node(s), prose, {name}: {median(values):.1f} tokens/s ({ratio:.2f}x)"

    def fairness(self) -> Iterator[str]:
        for nodes, server in self._servers("--draft=off"):
            body, times = {"prompt": "Once", "max_tokens": 300, "ignore_eos": True}, list[float]()
            with ThreadPoolExecutor(1) as pool:
                stream = pool.submit(_arrivals, server.url, "/v1/completions", body, times)
                server.wait(lambda: len(times) > 3)  # noqa: B023
                long = self._workloads.excerpt("fairness", self._options.long)
                timing = self._workloads.complete(server.url, long, 1)
                stream.result()
            gaps = [b - a for a, b in pairwise(times) if b > timing.sent and a < timing.first]
            yield (
                f"{nodes} node(s): the prompt took {timing.first - timing.sent:.1f} s, and a "
                f"stream got {len(gaps)} tokens meanwhile, at most {max(gaps):.2f} s apart"
            )


def main() -> None:
    names = ["steps", "sampling", "grammar", "drafts", "fairness"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checks", nargs="*", default=names, metavar="CHECK")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kind", default="Q4_K_M")
    parser.add_argument("--nodes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--long", type=int, default=4000, help="the tokens of the long prompt")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/cake-bench")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(names):
        parser.error(f"there is no check named {min(unknown)}")
    with TemporaryDirectory(dir=options.folder) as work:
        checks = Checks(options, Path(work))
        for name in options.checks:
            for line in getattr(checks, name)():
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
