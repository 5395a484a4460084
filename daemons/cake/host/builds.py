"""The builds of torch that a node can run, best first. Nothing here imports torch."""

import os
import re
from dataclasses import dataclass
from importlib import util
from pathlib import Path

TORCH = "2.13.0"  # the last release that has every build below


@dataclass(frozen=True)
class Build:
    title: str
    index: str  # its folder in torch's package index, and its wheels' local version
    driver: int  # the oldest that runs it
    capability: tuple[int, int]  # of the oldest card that it has code for


BUILDS = {
    "cu13": Build("CUDA 13", "cu130", 580, (7, 5)),
    "cu129": Build("CUDA 12.9", "cu129", 525, (7, 5)),
}
CHOICES = ("auto", *BUILDS, "none")


def title(build: str) -> str:
    return BUILDS[build].title if build in BUILDS else build.replace("cpu", "CPU")


def own_build() -> str:
    """Such as "cu13", "cu129" or "cpu". An image states its own."""
    if stated := os.environ.get("CAKE_BUILD"):
        return stated
    spec = util.find_spec("torch")
    assert spec and spec.origin
    text = Path(spec.origin).with_name("version.py").read_text()
    cuda = re.search(r"^cuda\b.*= ['\"](\d+)\.(\d+)", text, re.MULTILINE)
    return f"cu{cuda[1]}{cuda[2].removesuffix('0')}" if cuda else "cpu"
