"""What the builds' findings mean for the daemon that serves: what it offers, and what it says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cake.host.builds import BUILDS, title
from cake.service.builds.choice import Entry, decide, ranked
from cake.service.builds.findings import Card, Probe
from cake.wire.messages import BuildReport, Choice, ProbeLine


@dataclass(frozen=True)
class Verdict:
    report: BuildReport
    state: str = "up"  # or "probing", "failed" or "gpu lost", when it offers nothing
    cards: tuple[Card, ...] = ()
    cpu: bool = False
    refusal: str | None = None  # --device names what the machine does not have


def judge(entries: Sequence[Entry], choice: Choice, build: str, device: str, demo: bool) -> Verdict:
    """Only a `demo` may answer an unusable card by computing on the CPU."""
    decision, order = decide(entries, choice, use_cards=device != "cpu"), ranked(entries, choice)
    found = next((entry.probe for entry in order if entry.build == build), None)
    next_build = decision.awaited or decision.build
    report = _report(order, choice, build, next_build, settled=not decision.awaited)
    if device == "cpu" or (device == "auto" and found and not found.present):
        return Verdict(report, cpu=True)
    if not found:
        return Verdict(report, "probing")
    have = {card.gpu.index for card in found.cards}
    wanted = {int(number) for number in device.partition(":")[2].split(",") if number} or have
    if not found.present or (have and wanted - have):
        named = ", ".join(f"cuda:{index}" for index in sorted(have)) or "no NVIDIA card"
        refusal = f"--device {device} is not on this machine, which has {named}"
        return Verdict(report, "failed", refusal=refusal)
    if cards := tuple(card for card in found.good if card.gpu.index in wanted):
        return Verdict(report, cards=cards, cpu=device == "auto")
    if decision.awaited or next_build != build:
        return Verdict(report, "probing")
    # That a CPU build has no CUDA is news only if no other was tried.
    probes = [e.probe for e in order if e.probe and e.build != "cpu"] or [found]
    problem = ". ".join(dict.fromkeys(str(fault) for probe in probes for fault in probe.faults))
    if demo:
        return Verdict(replace(report, notice=f"{problem}. Until then this uses the CPU"), cpu=True)
    notice = f"{problem}. To compute on the CPU instead, use --device cpu"
    return Verdict(replace(report, notice=notice), "gpu lost" if found.has("lost") else "failed")


def _report(
    order: Sequence[Entry], choice: Choice, build: str, next_build: str, settled: bool
) -> BuildReport:
    probes = {entry.build: entry.probe for entry in order if entry.probe}
    using = build if build in probes and probes[build].good else None
    switching = next((entry.doing for entry in order if entry.doing), None)
    if next_build != build or not settled:
        switching = switching or f"{'switching to' if settled else 'probing'} {next_build}"
    error = None
    if choice.build in BUILDS and choice.build != build and not switching:
        absent = f"this node has no {title(choice.build)} build: start its image, or use cake-node"
        error = describe(probes[choice.build]) if choice.build in probes else absent
    return BuildReport(
        driver=next((probe.driver for probe in probes.values() if probe.driver), None),
        probes=tuple(
            ProbeLine(name, bool(probe.good), describe(probe, using))
            for name, probe in probes.items()
            if probe.present
        ),
        switching=switching,
        switch_error=error,
        choice=choice,
    )


def describe(probe: Probe, using: str | None = None) -> str:
    """A build that failed needs no remedy while the node is `using` another."""
    if using and not probe.good and not probe.has("busy"):
        causes = ", ".join(dict.fromkeys(fault.cause for fault in probe.faults))
        return f"{causes}; using the {title(using)} build"
    lines = [
        f"cuda:{card.gpu.index} ({card.gpu.name}) passed"
        + (f", but without the tuned kernels: {card.triton}" if card.triton else "")
        for card in probe.good
    ]
    return ". ".join([*lines, *dict.fromkeys(map(str, probe.faults))])
