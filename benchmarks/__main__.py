"""Runs every set-up in turn, several times over, and prints the medians and their ratios."""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks import extras
from benchmarks.peer import Peer, download
from benchmarks.servers import cake_setups, peer_setups
from benchmarks.workloads import Workloads
from cake.host.cpus import detect_cpus

Rates = dict[tuple[int, str], dict[str, list[float]]]  # by (nodes, workload), then by set-up


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("make bench BENCH_ARGS=")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--kinds", nargs="+", default=["Q4_K_M"], help="such as Q4_K_M Q8_0 BF16")
    parser.add_argument("--workloads", nargs="+", default=["decode", "prefill", "clients", "edit"])
    parser.add_argument("--nodes", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="time cake alone")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/cake-bench")
    return parser.parse_args()


def _measure(options: argparse.Namespace, peer: Peer, kind: str) -> tuple[Rates, list[str]]:
    folder, model = download(options.model), peer.gguf(options.model, kind)
    layers = json.loads((folder / "config.json").read_bytes())["num_hidden_layers"]
    setups = cake_setups(model) + ([] if options.no_peer else peer_setups(peer, model, layers))
    workloads, notes = Workloads(folder), list[str]()
    rates: Rates = defaultdict(lambda: defaultdict(list))
    with TemporaryDirectory(dir=options.folder) as work:
        for run in range(options.runs):
            for setup in sorted(
                (s for s in setups if s.nodes in options.nodes), key=lambda s: s.nodes
            ):
                with setup.running(Path(work)) as server:
                    workloads.warm_up(server.url)
                    for name in options.workloads:
                        rate = workloads.all[name](server.url, run)
                        rates[setup.nodes, name][setup.name].append(rate)
                        print(kind, setup.nodes, setup.name, name, f"{rate:.1f}", file=sys.stderr)
                    if setup.name == "cake" and run == 0:
                        if setup.nodes > 1:
                            notes += [*extras.cold_start(server), *extras.memory(server)]
                        notes += extras.prediction(server, workloads)
    return rates, notes


def _report(kind: str, rates: Rates, notes: list[str]) -> None:
    print(f"\n{kind}, tokens/s\n")
    print("| Nodes | Workload | cake | llama.cpp | Ratio | llama.cpp's best set-up |")
    print("|---|---|---|---|---|---|")
    for (nodes, workload), by_setup in rates.items():
        medians = {name: median(values) for name, values in by_setup.items()}
        ours, theirs = medians.pop("cake"), "| |"
        if medians:
            best = max(medians, key=medians.__getitem__)
            theirs = f"{medians[best]:.1f} | {ours / medians[best]:.2f}x | {best}"
        print(f"| {nodes} | {workload} | {ours:.1f} | {theirs} |")
    print("", *notes, sep="\n", flush=True)


def main() -> None:
    options = _options()
    peer = Peer(options.folder)
    peer.build()
    print(f"{options.model} on {detect_cpus().name}, median of {options.runs} interleaved runs")
    for kind in options.kinds:
        _report(kind, *_measure(options, peer, kind))


if __name__ == "__main__":
    main()
