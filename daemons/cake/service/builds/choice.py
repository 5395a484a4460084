"""Which build should serve, from what each has found. Every process on a node decides alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from cake.host.builds import BUILDS
from cake.service.builds.findings import Probe
from cake.wire.messages import Choice


@dataclass(frozen=True)
class Entry:
    """What one build says of itself."""

    build: str
    installed: bool = True
    serving: bool = False
    doing: str | None = None
    probe: Probe | None = None
    serial: int = 0  # of the choice that `probe` answers


@dataclass(frozen=True)
class Decision:
    build: str  # the one to serve now
    awaited: str | None = None  # the one whose probe would settle it


def ranked(entries: Sequence[Entry], choice: Choice) -> list[Entry]:
    """Nothing is fetched while a build that is here may still pass, unless the operator asks."""
    rows = [*BUILDS, *(entry.build for entry in entries)]
    return sorted(
        entries, key=lambda e: (e.build != choice.build, not e.installed, rows.index(e.build))
    )


def decide(entries: Sequence[Entry], choice: Choice, use_cards: bool) -> Decision:
    """A node leaves the build that serves only for one that has passed."""
    order = ranked(entries, choice)
    installed = [entry.build for entry in order if entry.installed]
    current = next((entry.build for entry in order if entry.serving), installed[0])
    for entry in () if choice.build == "none" else order:
        if not use_cards and entry.build != choice.build:
            break
        if entry.probe is None or entry.serial != choice.serial:
            return Decision(current, entry.build)
        if entry.probe.good:
            return Decision(entry.build)
        if entry.probe.is_blameless or not entry.probe.present:
            break
    return Decision(current)
