"""The metadata and tensor table at the start of a GGUF file.

It is read front to back from any stream, so that a download can be judged by its first
megabytes. The gguf package's reader needs the whole file, and seconds for a large vocabulary.
"""

import struct
from math import prod
from typing import IO, Any, NamedTuple

from cake.checkpoint.spec import CheckpointError, Tensor

LIMIT = 64 << 20  # bytes of header, several times what the largest vocabularies take
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


class _Reader:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.position = stream, 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > LIMIT:
            raise ValueError(f"its header is larger than {LIMIT >> 20} MiB")
        if len(data := self._stream.read(size)) < size:
            raise ValueError("it ends inside its header")
        return data

    def count(self, size: int = 8) -> int:
        return int.from_bytes(self.take(size), "little")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def text(self) -> str:
        return self.take(self.count()).decode(errors="replace")

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of unknown type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))

    def field(self) -> tuple[str, Any]:
        name, kind = self.text(), self.count(4)
        if kind == _ARRAY:
            return name, self.values(self.count(4), self.count())
        return name, self.values(kind, 1)[0]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        return self.text(), self.numbers("Q", self.count(4))[::-1], self.count(4), self.count()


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
    fields = dict(reader.field() for _ in range(field_count))
    table = [reader.tensor() for _ in range(tensor_count)]
    alignment = fields.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"its alignment is {alignment!r}")
    start = -(-reader.position // alignment) * alignment
    tensors = {
        name: _tensor(name, shape, kind, path, start + offset)
        for name, shape, kind, offset in table
    }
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
