"""Quantising a full-precision checkpoint once, into a file that stands in for the original."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path

from cake.checkpoint.spec import DENSE_KINDS, Tensor

_BLOCK = 32
_BLOCK_BYTES = {"Q8_0": 34, "Q4_0": 18}
_WEIGHTS_AT_ONCE = 1 << 20


def quantized(name: str, tensor: Tensor, choice: str) -> Tensor:
    """What the tensor becomes. The embedding and head keep 8 bits, where 4 cost the most."""
    if tensor.kind not in DENSE_KINDS or len(tensor.shape) != 2 or tensor.shape[1] % _BLOCK:
        return tensor
    kind = "Q8_0" if name in ("embedding", "head") else choice.upper()
    return replace(tensor, kind=kind, size=prod(tensor.shape) // _BLOCK * _BLOCK_BYTES[kind])


def convert(source: Tensor, kind: str) -> Iterator[bytes]:
    import gguf
    import numpy as np

    old, new = gguf.GGMLQuantizationType[source.kind], gguf.GGMLQuantizationType[kind]
    piece = _WEIGHTS_AT_ONCE * source.size // prod(source.shape)
    with Path(source.path).open("rb") as file:
        file.seek(source.offset)
        for first in range(0, source.size, piece):
            data = np.frombuffer(file.read(min(piece, source.size - first)), np.uint8)
            yield gguf.quantize(gguf.dequantize(data, old).reshape(-1, _BLOCK), new).tobytes()
