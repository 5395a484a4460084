"""How a checkpoint wants its tokens chosen, held to what a request could ask for."""

from collections.abc import Mapping
from typing import Any

from cake.checkpoint.spec import CheckpointError

_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, 1 << 30),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
NAMES = tuple(_RANGES)


def sampling(given: Mapping[str, Any], source: str) -> dict[str, float]:
    found = {name: given[name] for name in NAMES if given.get(name) is not None}
    for name, value in found.items():
        low, high = _RANGES[name]
        if type(value) not in (int, float) or not low <= value <= high:
            raise CheckpointError(f"{name} in {source} is {value!r:.40}, not from {low} to {high}")
    return {name: int(v) if name == "top_k" else round(v, 6) for name, v in found.items()}
