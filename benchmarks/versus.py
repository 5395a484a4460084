"""Checks against llama.cpp beyond the table. Run `python -m benchmarks.versus [CHECK...]`."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import exp
from pathlib import Path
from statistics import fmean, median

import httpx

from benchmarks.bench import MEDIUM, SMALL, Bench, common_options, compared, run_checks
from benchmarks.race import race, splits
from benchmarks.servers import Machines, Setup, llama
from benchmarks.workloads import PROSE, Workload

_LONG, _CONTEXT = 8000, 8192
_CHUNK, _CHUNKS = 512, 8


def _raced(
    bench: Bench, machines: Machines, workloads: list[Workload], *options: object
) -> Iterator[str]:
    with bench.serving(bench.cake(machines, *options)) as server:
        place = f"{machines.nodes} node(s), {len(server.model()['stages'])} stage(s)"
        for workload in workloads:
            result = race(bench, machines, server, workload, bench.runs)
            figures = compared(result.cake, result.peer)
            yield f"{place}, {workload.name}: {figures}, with llama.cpp's {result.best}"


def _single_streams(bench: Bench, machines: Machines, *options: object) -> dict[str, Setup]:
    setups = (
        llama(machines, bench.peer, bench.file, remote, "-np", 1, "-c", _CONTEXT, *options)
        for remote in splits(machines)
    )
    return {" ".join([setup.name, *map(str, options)]): setup for setup in setups}


def _against_best(figures: dict[str, list[float]]) -> str:
    best = max(figures.keys() - {"cake"}, key=lambda name: median(figures[name]))
    return f"{compared(figures['cake'], figures[best])}, with llama.cpp's {best}"


def long(bench: Bench) -> Iterator[str]:
    """An 8,000-token prompt, once, and decoding after it, with no drafts on either side."""
    prompt, complete = bench.workloads.excerpt("long", _LONG), bench.workloads.complete

    def prefill(url: str, run: int) -> float:
        return _LONG / complete(url, prompt, 1).wait

    def decode(url: str, run: int) -> float:
        """The prompt is cached by now."""
        return complete(url, prompt, 24).after_first

    for machines in bench.machines:
        setups = {"cake": bench.cake(machines, "--draft=off")}
        for choice in bench.options.flash:
            setups |= _single_streams(bench, machines, "--flash-attn", choice)
        with ExitStack() as stack:
            urls = {n: stack.enter_context(bench.serving(s)).url for n, s in setups.items()}
            for way, runs in ((prefill, 1), (decode, bench.runs)):
                figures = bench.alternate({n: partial(way, url) for n, url in urls.items()}, runs)
                yield f"{machines.nodes} node(s), {way.__name__}: {_against_best(figures)}"


def startup(bench: Bench) -> Iterator[str]:
    """Milliseconds from launch to the first token, with warm caches. The target is at most 3x."""

    def start(setup: Setup, work: Path, run: int) -> float:
        with setup.running(work) as server:
            first = bench.workloads.complete(server.url, bench.workloads.essay(run), 1).first
            return 1000 * (first - server.launched)

    for machines in bench.machines:
        setups = {"cake": bench.cake(machines)} | _single_streams(bench, machines)
        with bench.scratch() as work:
            ways = {name: partial(start, setup, work) for name, setup in setups.items()}
            bench.alternate(ways, 1)
            figures = bench.alternate(ways, bench.runs)
        ours, best = figures.pop("cake"), min(figures, key=lambda name: median(figures[name]))
        yield f"{machines.nodes} node(s), ms: {compared(ours, figures[best])}, with {best}"


def perplexity(bench: Bench) -> Iterator[str]:
    """On 4,096 tokens of Python's documentation. The target is at most 0.5% more."""
    with bench.scratch() as work:
        (text := work / "text").write_text(PROSE[: 16 * _CHUNK * _CHUNKS], encoding="utf-8")
        command = [bench.peer.bin / "llama-perplexity", "-m", bench.file, "-f", text, "--no-escape"]
        command += ["-c", _CHUNK, "-b", _CHUNK, "--chunks", _CHUNKS]
        said = subprocess.check_output([*map(str, command)], stderr=subprocess.STDOUT)
    (theirs,) = map(float, re.findall(rb"Final estimate: PPL = ([\d.]+)", said))
    scores = []
    with bench.serving(bench.cake(bench.machines[0])) as server:
        for first in range(0, _CHUNK * _CHUNKS, _CHUNK):
            body = {"model": "model", "max_tokens": 0, "echo": True, "logprobs": 0}
            body["prompt"] = bench.workloads.prose[first : first + _CHUNK]
            reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=600)
            (choice,) = reply.raise_for_status().json()["choices"]
            # llama-perplexity scores what the second half of a chunk predicts.
            scores += choice["logprobs"]["token_logprobs"][_CHUNK // 2 + 1 :]
    ours = exp(-fmean(scores))
    yield f"{ours:.4f} against {theirs:.4f} ({ours / theirs - 1:+.2%})"


def small(bench: Bench) -> Iterator[str]:
    """The table's workloads with the 135M and 360M models, where overheads show."""
    for model in (SMALL, MEDIUM):
        own = Bench(bench.options, bench.kind, model)
        for machines in own.machines:
            for line in _raced(own, machines, [*own.workloads.all.values()]):
                yield f"{Path(model).name}, {line}"


def crowds(bench: Bench) -> Iterator[str]:
    """The clients workload with 1, 32 and 64 clients."""
    workloads = [bench.workloads.crowd(f"{count} client(s)", count) for count in (1, 32, 64)]
    for machines in bench.machines:
        yield from _raced(bench, machines, workloads)


def delay(bench: Bench) -> Iterator[str]:
    """Two nodes that are 1 ms and 10 ms apart each way, with the model split evenly."""
    workloads = [bench.workloads.all[name] for name in bench.options.workloads]
    for milliseconds in (1, 10):
        machines = replace(bench.machines[0], nodes=2, delay=milliseconds)
        for line in _raced(bench, machines, workloads, "--strategy=proportional"):
            yield f"{milliseconds} ms, {line}"


def drafted(bench: Bench) -> Iterator[str]:
    """The decode workload's free prose with the 135M model as --draft. Two nodes aim at 2x."""
    draft = f"--draft={bench.peer.gguf(SMALL, 'Q8_0')}"
    for machines in bench.machines:
        yield from _raced(bench, machines, [bench.workloads.all["decode"]], draft)


if __name__ == "__main__":
    parser = common_options(__doc__)
    parser.add_argument("--workloads", nargs="+", default=["decode"], help="for delay")
    parser.add_argument("--flash", nargs="+", default=["on", "off"], help="to try, for long")
    run_checks(parser, long, startup, perplexity, small, crowds, delay, drafted)
