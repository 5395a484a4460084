"""What the benchmarks share: options, files, servers that take turns, and named checks."""

import argparse
import inspect
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.peer import Peer, download
from benchmarks.servers import Machines, Server, Setup, cake
from benchmarks.workloads import Workloads

LARGE, MEDIUM, SMALL = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "360M", "135M")
)

_GLANCE, _TICK = 0.1, 0.011  # seconds; CPU time is counted in hundredths
_MOST_GLANCES = 1200


def common_options(description: str | None, model: str = LARGE) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=model)
    parser.add_argument("--kinds", nargs="+", default=["Q4_K_M"], help="such as Q4_K_M Q8_0 BF16")
    parser.add_argument("--nodes", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cpu", choices=["native", "avx2"], default="native")
    parser.add_argument("--cake", type=shlex.split, default=[], help="as in --cake='--draft off'")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/cake-bench")
    return parser


class Bench:
    """One model file. Servers that are compared stay up together, and all but one are idle."""

    def __init__(self, options: argparse.Namespace, kind: str, model: str | None = None) -> None:
        self.options, self.kind, self.model = options, kind, model or options.model
        self.runs: int = options.runs
        self.machines = [Machines(nodes, options.cpu == "avx2") for nodes in options.nodes]
        self.peer, self._up = Peer(options.folder), list[Server]()
        self.peer.build()
        self.workloads = Workloads(download(self.model))
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its servers end too

    @cached_property
    def file(self) -> Path:
        return self.peer.gguf(self.model, self.kind)

    def cake(self, machines: Machines, *options: object, model: Path | None = None) -> Setup:
        return cake(machines, model or self.file, *options, *self.options.cake)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.options.folder) as folder:
            yield Path(folder)

    @contextmanager
    def serving(self, setup: Setup) -> Iterator[Server]:
        """With state of its own, and warmed up."""
        with self.scratch() as work, setup.running(work) as server:
            self.workloads.warm_up(server.url)
            self._up.append(server)
            try:
                yield server
            finally:
                self._up.remove(server)

    def settle(self) -> None:
        """Wait until no server uses the CPU."""
        used = self._used()
        for _ in range(_MOST_GLANCES):
            time.sleep(_GLANCE)
            before, used = used, self._used()
            if used - before < _TICK:
                return
        sys.exit("a server keeps using the CPU while it has no request")

    def _used(self) -> float:
        return sum(sum(server.cpu_seconds()) for server in self._up)

    def alternate(
        self, ways: Mapping[str, Callable[[int], float]], runs: int
    ) -> dict[str, list[float]]:
        """Each way once in each run, and backwards in every other, so that drift favours none."""
        figures: dict[str, list[float]] = {name: [] for name in ways}
        for run in range(runs):
            for name in reversed([*ways]) if run % 2 else ways:
                self.settle()
                figures[name].append(ways[name](run))
        return figures


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    """Run by run, since the machine's speed changes between runs more than within one."""
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def compared(ours: list[float], theirs: list[float]) -> str:
    each = ratios(ours, theirs)
    spread = f"{min(each):.2f} to {max(each):.2f}" if len(each) > 1 else "one run"
    return f"{median(ours):.1f} against {median(theirs):.1f}, {median(each):.2f}x ({spread})"


def run_checks(parser: argparse.ArgumentParser, *checks: Callable[[Bench], Iterable[str]]) -> None:
    """Each check is named after its function, and yields lines to print."""
    named = {check.__name__: check for check in checks}
    summaries = {name: str(inspect.getdoc(check)).splitlines()[0] for name, check in named.items()}
    parser.epilog = "\n".join(f"{name:12}{summary}" for name, summary in summaries.items())
    parser.add_argument("checks", nargs="*", default=[*named], metavar="CHECK")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(named):
        parser.error(f"there is no check named {min(unknown)}")
    for kind in options.kinds:
        bench = Bench(options, kind)
        for name in options.checks:
            began = time.monotonic()
            for line in named[name](bench):
                print(f"{name}, {kind}: {line}", flush=True)
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
