"""The table of cake against llama.cpp. It exits with 1 if a target is missed."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.bench import LARGE, Bench, common_options
from benchmarks.race import race
from benchmarks.results import Results, Row
from benchmarks.servers import Machines
from cake.host.cpus import detect_cpus

# Times llama.cpp's speed, for quantised weights and for BF16.
_TARGETS = {
    1: {"decode": (1.1, 1.1), "prefill": (2.5, 1.8), "clients": (2.5, 1.8), "edit": (2, 2)},
    2: {"decode": (1.2, 1.1), "prefill": (2.5, 2), "clients": (4, 2.5), "edit": (2, 2)},
}


def _options() -> argparse.Namespace:
    parser, workloads = common_options(__doc__), [*_TARGETS[1]]
    parser.prog = "make bench BENCH_ARGS="
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--output", type=Path, help="the JSON file, by default in the folder")
    parser.set_defaults(kinds=["Q4_K_M", "Q8_0", "BF16"])
    return parser.parse_args()


def _target(bench: Bench, machines: Machines, workload: str) -> float:
    """With any other model or CPU, it is to be no slower."""
    if bench.model != LARGE or machines.avx2:
        return 1
    return _TARGETS[machines.nodes][workload][bench.kind in ("BF16", "F16")]


def _measure(bench: Bench, machines: Machines, results: Results, output: Path) -> None:
    with bench.serving(bench.cake(machines)) as server:
        place = f"{bench.kind}, {machines.nodes} node(s)"
        if (stages := len(server.model()["stages"])) != machines.nodes:
            results.notes.append(f"{place}: cake chose {stages} stage(s)")
        for name in bench.options.workloads:
            # Decoding is short, and follows the machine's memory bandwidth from second to second.
            runs = 2 * bench.runs + 1 if name == "decode" else bench.runs
            result = race(bench, machines, server, bench.workloads.all[name], runs)
            row = bench.kind, machines.nodes, name, _target(bench, machines, name)
            results.rows.append(Row(result.cake, result.best, result.peers, *row))
            results.save(output)
            print(f"{place}, {name}: {result.ratio:.2f}x", file=sys.stderr)


def main() -> None:
    options = _options()
    output = options.output or options.folder / time.strftime("results-%Y%m%d-%H%M%S.json")
    limit = ", AVX2 only" if options.cpu == "avx2" else ""
    results = Results(f"{Path(options.model).name} on two cores of {detect_cpus().name}{limit}")
    if options.cake:
        results.title += f", cake with {' '.join(options.cake)}"
    print(f"results go to {output}", file=sys.stderr)
    for kind in options.kinds:
        bench = Bench(options, kind)
        for machines in bench.machines:
            _measure(bench, machines, results, output)
    print(results.table())
    sys.exit(not all(row.met for row in results.rows))


if __name__ == "__main__":
    main()
