"""Times cake against llama.cpp's best set-up for a workload, and spends little on the others.

Every run gives cake and each set-up that is still in the race the same prompts, one after the
other. A long workload picks its winner in the first run, where a set-up is stopped once it has
taken longer than the leader did. A short one keeps those within noise of the leader for three runs.
"""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from math import inf
from statistics import fmean, median
from threading import Timer

import httpx

from benchmarks.bench import Bench, ratios
from benchmarks.servers import Machines, Server, Setup, llama
from benchmarks.workloads import Workload

_OVERTIME = 1.1  # times the leader's time
_NOISE = 0.75  # of the leader's rate
_HEATS = 3
_DRAFTS = "--spec-type", "ngram-simple"


@dataclass(eq=False)
class Rival:
    setup: Setup
    remote: int
    rates: list[float] = field(default_factory=list)
    server: Server | None = None
    stack: ExitStack = field(default_factory=ExitStack)


@dataclass
class Result:
    cake: list[float]
    best: str
    peers: dict[str, list[float]]  # with no rates for a set-up that was stopped or never started

    @property
    def peer(self) -> list[float]:
        return self.peers[self.best]

    @property
    def ratio(self) -> float:
        return median(ratios(self.cake, self.peer))


def splits(machines: Machines) -> tuple[int, ...]:
    """The numbers of RPC servers. Two usually win the long workloads, so they set the pace."""
    return (0,) if machines.nodes == 1 else (2, 1)


def _rivals(bench: Bench, machines: Machines, workload: Workload) -> list[Rival]:
    context = 2048 if workload.streams == 1 else 256 * workload.streams
    sized = "-np", workload.streams, "-c", context
    drafts = {"": (), ", n-gram drafts": _DRAFTS} if workload.answers else {"": ()}
    rivals = []
    for suffix, options in drafts.items():
        for remote in splits(machines):
            setup = llama(machines, bench.peer, bench.file, remote, *sized, *options)
            rivals.append(Rival(replace(setup, name=setup.name + suffix), remote))
    return rivals


def race(bench: Bench, machines: Machines, ours: Server, workload: Workload, runs: int) -> Result:
    def note(name: str, outcome: str) -> None:
        place = f"{bench.kind}, {machines.nodes} node(s), {workload.name}, run {run + 1}"
        print(f"{time.strftime('%X')} {place}: {name}: {outcome}", file=sys.stderr)

    everyone, rates = _rivals(bench, machines, workload), list[float]()
    racing = everyone
    with ExitStack() as stack:
        for entrant in everyone:
            stack.enter_context(entrant.stack)
        for run in range(runs):
            quickest, beaten = inf, set[int]()
            for rival in reversed([*racing, None]) if run % 2 else [*racing, None]:
                if not rival:
                    bench.settle()
                    rates.append(workload.rate(ours.url, run))
                    note("cake", f"{rates[-1]:.1f}")
                elif rival.remote not in beaten:  # drafts do not make up for the slower split
                    limit = _OVERTIME * quickest if workload.whole else inf
                    if seconds := _attempt(bench, rival, workload, run, limit):
                        quickest = min(quickest, seconds)
                    else:
                        beaten.add(rival.remote)
                    note(rival.setup.name, f"{rival.rates[-1]:.1f}" if seconds else "too slow")
            racing = _survivors(racing, final=workload.whole or run + 1 >= min(_HEATS, runs))
    return Result(rates, racing[0].setup.name, {r.setup.name: r.rates for r in everyone})


def _attempt(bench: Bench, rival: Rival, workload: Workload, run: int, limit: float) -> float:
    """The seconds that it took, or zero if it was stopped at the limit."""
    server = rival.server = rival.server or rival.stack.enter_context(bench.serving(rival.setup))
    bench.settle()
    began, timer = time.monotonic(), Timer(min(limit, 3600), server.kill)
    timer.start()
    try:
        rival.rates.append(workload.rate(server.url, run))
    except httpx.TransportError:
        if time.monotonic() - began < limit:
            raise
        rival.stack.close()
        return 0
    finally:
        timer.cancel()
    return time.monotonic() - began


def _survivors(racing: list[Rival], final: bool) -> list[Rival]:
    """The leader first. The rest are shut down."""
    ranked = sorted((r for r in racing if r.rates), key=lambda r: fmean(r.rates), reverse=True)
    least = _NOISE * fmean(ranked[0].rates)
    kept = ranked[:1] if final else [r for r in ranked if fmean(r.rates) >= least]
    for rival in racing:
        if rival not in kept:
            rival.stack.close()
    return kept
