"""Quantising a full-precision checkpoint once, into a file that stands in for the original."""

from collections.abc import Iterator
from math import prod

from cake.checkpoint.compressed import PARTS
from cake.checkpoint.spec import DENSE_KINDS, Tensor, is_matrix

_BLOCK = 32
_BLOCK_BYTES = {"Q8_0": 34, "Q4_0": 18}
_WEIGHTS_AT_ONCE = 1 << 20
# Small matrices whose every output steers the rest of a layer.
_KEPT = (".router", ".shared.score", ".delta.beta", ".delta.step")


def quantized(name: str, tensor: Tensor, choice: str) -> Tensor:
    """What the tensor becomes. The embedding and head keep 8 bits, where 4 cost the most."""
    matrix = is_matrix(name, tensor.shape) and not name.endswith((*_KEPT, *PARTS))
    if tensor.kind not in DENSE_KINDS or not matrix or tensor.shape[-1] % _BLOCK:
        return tensor
    kind = "Q8_0" if name in ("embedding", "head") else choice.upper()
    size = prod(tensor.shape) // _BLOCK * _BLOCK_BYTES[kind]
    return Tensor(kind, tensor.shape, tensor.path, tensor.offset, size)


def convert(source: Tensor, kind: str) -> Iterator[bytes]:
    import gguf

    from cake.checkpoint.rows import reader

    old, new = gguf.GGMLQuantizationType[source.kind], gguf.GGMLQuantizationType[kind]
    read, rows = reader(source), prod(source.shape[:-1])
    step = max(1, _WEIGHTS_AT_ONCE // source.shape[-1])
    for first in range(0, rows, step):
        values = gguf.dequantize(read(first, min(first + step, rows)), old)
        yield gguf.quantize(values, new).tobytes()
