"""Checks of cake alone. Run `python -m benchmarks.engine [CHECK...]`."""

import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import extras
from benchmarks.bench import SMALL, Bench, common_options, compared, run_checks
from benchmarks.peer import download
from benchmarks.servers import Server
from benchmarks.workloads import essay_task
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
_IDLE_SECONDS = 15


def _servers(
    bench: Bench, *options: object, model: Path | None = None
) -> Iterator[tuple[str, Server]]:
    for machines in bench.machines:
        with bench.serving(bench.cake(machines, *options, model=model)) as server:
            bench.settle()
            yield f"{machines.nodes} node(s)", server


@contextmanager
def _random_model(bench: Bench) -> Iterator[Path]:
    import transformers

    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=49152, num_attention_heads=1, **sizes)
    with bench.scratch() as folder:
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(download(bench.model) / name, folder / name)
        yield folder


def steps(bench: Bench) -> Iterator[str]:
    """The time of a step of a model with next to no weights. The target for one node is 1 ms."""
    with _random_model(bench) as model:
        for place, server in _servers(bench, "--strategy=proportional", "--cpus=1", model=model):
            before, count = server.cpu_seconds(), server.model()["totals"]["steps"]
            timing = bench.workloads.complete(server.url, [5], 1500)
            count = server.model()["totals"]["steps"] - count
            *workers, master = (b - a for a, b in zip(before, server.cpu_seconds(), strict=True))
            each = (1e3 * s / count for s in (timing.last - timing.first, master + sum(workers)))
            yield "{}: {:.2f} ms a step, with {:.2f} ms of CPU time".format(place, *each)


def sampling(bench: Bench) -> Iterator[str]:
    """Choosing one token from 151,936."""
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


def requests(bench: Bench) -> Iterator[str]:
    """Chat, unstreamed and sampled requests against a greedy streamed completion, in tokens/s."""
    tokens = bench.options.tokens

    def rate(url: str, chat: bool, more: dict[str, Any], run: int) -> float:
        turns = [{"role": "user", "content": essay_task(run)}]
        body = {"messages": turns} if chat else {"prompt": bench.workloads.essay(run)}
        timing = bench.workloads.ask(url, body | {"max_tokens": tokens, "ignore_eos": True} | more)
        return timing.tokens / (timing.last - timing.sent)

    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.5, "presence_penalty": 0.5}
    kinds: dict[str, tuple[bool, dict[str, Any]]] = {
        "chat": (True, {}),
        "unstreamed": (False, {"stream": False}),
        "plain": (False, {}),
        "top-p and penalties": (False, {"temperature": 1, "top_p": 0.95} | penalties),
    }
    for place, server in _servers(bench, "--draft=off"):
        ways = {name: partial(rate, server.url, *kind) for name, kind in kinds.items()}
        rates = bench.alternate(ways, 3 * bench.runs)
        plain = rates.pop("plain")
        yield from (f"{place}, {name}: {compared(rates[name], plain)}" for name in rates)


def grammar(bench: Bench) -> Iterator[str]:
    """Decoding with a JSON Schema against decoding without. The target is 0.9x."""

    def one(url: str, more: dict[str, Any], client: int) -> float:
        task = f"List {100 + client} scientists in JSON, with name, born and about for each."
        body = {"messages": [{"role": "user", "content": task}], "max_tokens": bench.options.tokens}
        return bench.workloads.ask(url, body | more).after_first

    def rate(url: str, more: dict[str, Any], clients: int, run: int) -> float:
        with ThreadPoolExecutor(clients) as pool:
            return sum(pool.map(partial(one, url, more), range(clients)))

    both: dict[str, dict[str, Any]] = {
        "bound": {"response_format": _PEOPLE_FORMAT},
        "free": {"ignore_eos": True},
    }
    for place, server in _servers(bench, "--draft=off"):
        for clients in (1, 8):
            ways = {name: partial(rate, server.url, more, clients) for name, more in both.items()}
            rates = bench.alternate(ways, bench.runs)
            yield f"{place}, {clients} client(s): {compared(rates['bound'], rates['free'])}"


def _against_off(
    bench: Bench, choices: dict[str, object], runs: int, **settings: object
) -> Iterator[str]:
    def rate(url: str, run: int) -> float:
        prompt, tokens = bench.workloads.essay(run), bench.options.tokens
        return bench.workloads.complete(url, prompt, tokens, seed=run, **settings).after_first

    for machines in bench.machines:
        with ExitStack() as stack:
            servers = {
                name: stack.enter_context(bench.serving(bench.cake(machines, "--draft", how)))
                for name, how in ({"off": "off"} | choices).items()
            }
            rates = bench.alternate({n: partial(rate, s.url) for n, s in servers.items()}, runs)
            for name in choices:
                totals, figures = (
                    servers[name].model()["totals"],
                    compared(rates[name], rates["off"]),
                )
                guesses = "{accepted_tokens} of {drafted_tokens} guesses right".format(**totals)
                yield f"{machines.nodes} node(s), {name}: {figures}, with {guesses}"


def drafts(bench: Bench) -> Iterator[str]:
    """Free prose with lookups and with the 135M model, against no drafts, in tokens/s."""
    choices = {"lookups": "ngram", "a draft model": bench.peer.gguf(SMALL, "Q8_0")}
    return _against_off(bench, choices, bench.runs)


def misses(bench: Bench) -> Iterator[str]:
    """Random text, where guesses miss, against no drafts, in tokens/s. The target is 0.97x."""
    with _random_model(bench) as model:
        choices = {"lookups": "ngram", "a model of random weights": model}
        yield from _against_off(bench, choices, 3 * bench.runs, temperature=1.2)


def fairness(bench: Bench) -> Iterator[str]:
    """A stream's tokens while a 4,000-token prompt arrives."""
    for place, server in _servers(bench, "--draft=off"):
        body, times = {"prompt": "Once", "max_tokens": 300, "ignore_eos": True}, list[float]()
        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(bench.workloads.ask, server.url, body, times)
            server.wait(lambda: len(times) > 3)  # noqa: B023
            long = bench.workloads.complete(server.url, bench.workloads.excerpt("long", 4000), 1)
            stream.result()
        gaps = [b - a for a, b in pairwise(times) if b > long.sent and a < long.first]
        yield (
            f"{place}: the prompt took {long.wait:.1f} s, and a stream got {len(gaps)} tokens "
            f"meanwhile, at most {max(gaps):.2f} s apart"
        )


def reuse(bench: Bench) -> Iterator[str]:
    """The wait for the second turn of a 2,000-token chat. The target is 10x less than the first."""
    for place, server in _servers(bench):
        turns, timings = [], []
        for question in (bench.workloads.passage(2000), "Now say that again in simpler words."):
            turns.append({"role": "user", "content": question})
            timings.append(bench.workloads.ask(server.url, {"messages": turns, "max_tokens": 48}))
            turns.append({"role": "assistant", "content": timings[-1].text})
        first, second = timings
        yield (
            f"{place}: {first.wait:.2f} s, and then {second.wait:.2f} s with {second.cached} "
            f"tokens cached, {first.wait / second.wait:.0f}x sooner"
        )


def idle(bench: Bench) -> Iterator[str]:
    """The CPU time of a whole cluster with a model loaded. The target is under 1% of a core."""
    for place, server in _servers(bench):
        before = sum(server.cpu_seconds())
        time.sleep(_IDLE_SECONDS)
        yield f"{place}: {(sum(server.cpu_seconds()) - before) / _IDLE_SECONDS:.2%} of a core"


def plans(bench: Bench) -> Iterator[str]:
    """A typical request against its prediction, and workers' memory and first transfer."""
    for place, server in _servers(bench, "--draft=off"):  # which predictions leave out
        lines = [*extras.prediction(server, bench.workloads)]
        if len(server.processes) > 1:
            lines += [*extras.cold_start(server), *extras.memory(server)]
        yield from (f"{place}: {line}" for line in lines)


if __name__ == "__main__":
    parser = common_options(__doc__)
    parser.add_argument("--tokens", type=int, default=96, help="in an answer")
    checks = steps, sampling, requests, grammar, drafts, misses, fairness, reuse, idle, plans
    run_checks(parser, *checks)
