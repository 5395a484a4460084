"""The metadata and tensor table at the start of a GGUF file.

It is read front to back from any stream, so that a download can be judged by its first
megabytes. The gguf package's reader needs the whole file, and seconds for a large vocabulary.
"""

import struct
from math import prod
from typing import IO, Any, NamedTuple

from cake.checkpoint.spec import MOST_TENSORS, CheckpointError, Tensor

LIMIT = 64 << 20  # bytes of header, several times what the largest vocabularies take
_MOST_VALUES = 1 << 22  # likewise, and a damaged count takes no more memory than so many
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY, _UINT64 = 8, 9, 10


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


class _Reader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.position, self._values = stream, 0, 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > LIMIT:
            raise ValueError(f"its header is larger than {LIMIT >> 20} MiB")
        if len(data := self._stream.read(size)) < size:
            raise ValueError("it ends inside its header")
        return data

    def count(self, size: int = 8) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str:
        return self.take(self.count()).decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        self._values += count
        if self._values > _MOST_VALUES:
            raise ValueError(f"its header holds more than {_MOST_VALUES:,} values")
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of unknown type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self.take(layout.size)))

    def field(self) -> tuple[str, Any]:
        name, kind = self.text(), self.count(4)
        if kind == _ARRAY:
            return name, self.values(self.count(4), self.count())
        return name, self.values(kind, 1)[0]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, shape = self.text(), self.values(_UINT64, self.count(4))
        return name, tuple(reversed(shape)), self.count(4), self.count()


def read_header(stream: IO[bytes], path: str) -> Header:
    try:
        return _read(_Reader(stream), path)
    except ValueError as error:
        raise CheckpointError(f"{path} is truncated, damaged or not GGUF: {error}") from None


def _read(reader: _Reader, path: str) -> Header:
    if reader.take(4) != b"GGUF":
        raise ValueError("it does not start with GGUF")
    if (version := reader.count(4)) not in (2, 3):
        raise ValueError(f"cake reads little-endian versions 2 and 3, not {version}")
    tensor_count, field_count = reader.count(), reader.count()
    if max(tensor_count, field_count) > MOST_TENSORS:
        raise ValueError(f"it lists more than {MOST_TENSORS:,} tensors or keys")
    fields = dict(reader.field() for _ in range(field_count))
    table = [reader.tensor() for _ in range(tensor_count)]
    alignment = fields.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r:.40}")
    start = following = -(-reader.position // alignment) * alignment
    tensors = {}
    for name, shape, kind, offset in table:
        # As llama.cpp requires. A damaged offset or type would otherwise give wrong weights.
        if start + offset != following:
            raise ValueError(f"tensor {name:.80} does not start where the one before it ends")
        tensors[name] = _tensor(name, shape, kind, path, following)
        following += -(-tensors[name].size // alignment) * alignment
    if (len(fields), len(tensors)) != (field_count, tensor_count):
        raise ValueError("a name occurs twice")
    return Header(fields, tensors)


def _tensor(name: str, shape: tuple[int, ...], kind: int, path: str, offset: int) -> Tensor:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    if kind not in GGML_QUANT_SIZES:
        raise CheckpointError(f"tensor {name} has unsupported type number {kind}")
    known = GGMLQuantizationType(kind)
    block, block_bytes = GGML_QUANT_SIZES[known]
    if not 0 < len(shape) <= 4 or shape[-1] % block:
        raise ValueError(f"tensor {name} of type {known.name} has shape {shape[:5]}")
    return Tensor(known.name, shape, path, offset, prod(shape) // block * block_bytes)
