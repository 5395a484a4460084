"""The GPU targets, each printed as soon as it is measured, so that a cut-off run still tells."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu import floors
from benchmarks.gpu.models import Shape
from benchmarks.gpu.serving import ANSWER, CLIENTS, LONG_PROMPT, PROMPT, serving


class Finding(NamedTuple):
    text: str
    met: bool | None = None  # None where it has no target


class Model(NamedTuple):
    path: Path
    read: int  # bytes of weights for each token


def _at_least(text: str, ratio: float, target: float) -> Finding:
    return Finding(f"{text}: {ratio:.2f}, target {target}", ratio >= target)


def _fallbacks(notes: list[str]) -> Iterator[Finding]:
    """A card's lack of bfloat16 is no fault of ours."""
    return (Finding(note, None if "has no bfloat16" in note else False) for note in notes)


def measure(
    device: str, dtype: torch.dtype, shape: Shape, dense: Model, packed: Model
) -> Iterator[Finding]:
    bandwidth, rate = floors.bandwidth(device), floors.matrix_rate(device, dtype)
    yield Finding(f"floors: copies at {bandwidth / 1e9:.0f} GB/s, {rate / 1e12:.1f} TFLOP/s")
    theirs = floors.transformers_decoding(device, dtype, shape)
    yield Finding(f"transformers' generate: {theirs:.1f} tokens/s")
    torch.cuda.empty_cache()
    kv = 4 * shape.layers * shape.keys * (PROMPT + ANSWER / 2)

    with serving(dense.path, shape, device) as served:
        yield from _fallbacks(served.notes)
        one, floor = served.decode(), bandwidth / (dense.read + kv)
        yield _at_least(f"BF16 decode, {one:.1f} tokens/s, over its floor", one / floor, 0.8)
        yield _at_least("BF16 decode over transformers", one / theirs, 2)
        prefill = served.prefill()
        share = shape.prefill_operations(LONG_PROMPT) * prefill / LONG_PROMPT / rate
        yield _at_least(f"BF16 prefill, {prefill:.0f} tokens/s, over the matrix rate", share, 0.6)
        many = served.clients()
        yield _at_least(f"BF16, {CLIENTS} clients, {many:.0f} tokens/s, over one", many / one, 20)

    with serving(packed.path, shape, device) as served:
        yield from _fallbacks(served.notes)
        small, floor = served.decode(), bandwidth / (packed.read + kv)
        yield _at_least(f"Q4_K_M decode, {small:.1f} tokens/s, over BF16", small / one, 2)
        yield Finding(f"Q4_K_M decode over its floor: {small / floor:.2f}")
        yield Finding(f"Q4_K_M prefill: {served.prefill():.0f} tokens/s")
        yield Finding(f"Q4_K_M, {CLIENTS} clients: {served.clients():.0f} tokens/s")

    with serving(packed.path, shape, device, stages=2) as served:
        yield from _fallbacks(served.notes)
        extra = 1000 / served.decode() - 1000 / small
        yield Finding(f"Q4_K_M, two stages: {extra:.2f} ms more a token, target 0.5", extra <= 0.5)
