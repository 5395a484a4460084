"""What a back end must supply, and the descriptions that its operations take.

Activations are float32 [row, width] in buffers that the caller made once. `dtype` is the
precision of the KV cache and of the products; only "float32" uses the weights' exact values.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from cake.kernels.formats import Array

PAGE = 32  # tokens in a KV page
CHUNK = 1 << 20  # weights read and repacked at a time, which bounds the memory that loading takes

Buffer = Any  # the back end's own array type, which slices like numpy's


@dataclass(frozen=True)
class Weight:
    """A matrix as its checkpoint stores it."""

    kind: str
    outputs: int
    inputs: int
    read: Callable[[int, int], Array]  # rows [first, end) as uint8 [row, byte]

    def chunks(self, multiple: int = 1) -> Iterator[tuple[int, int]]:
        rows = max(1, CHUNK // (self.inputs * multiple)) * multiple
        return ((first, min(first + rows, self.outputs)) for first in range(0, self.outputs, rows))


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    size: int
    interleaved: bool  # rope turns the pairs (2i, 2i + 1), not (i, i + size / 2)


class Rows(Protocol):
    """Consecutive tokens of one sequence, the first of them at position `start`."""

    @property
    def start(self) -> int: ...
    @property
    def count(self) -> int: ...
    @property
    def pages(self) -> Sequence[int]: ...


class Backend(Protocol):
    def buffer(self, rows: int, width: int) -> Buffer: ...

    def write(self, values: Array, out: Buffer) -> None: ...

    def read(self, x: Buffer) -> Array:
        """`x` on the host, valid until `x` is next written."""

    def matrix(self, weights: Sequence[Weight]) -> Any:
        """Load matrices that share an input as one, their outputs side by side."""

    def caches(self, heads: Heads, layers: int, pages: int) -> Sequence[Any]:
        """Make each layer's KV pages."""

    def batch(self, heads: Heads, spans: Sequence[Rows], turns: Array) -> Any:
        """Prepare a step for `attend`. `turns` is rope's [row, (cosine, sine), size / 2]."""

    def embed(self, table: Any, ids: Sequence[int], out: Buffer) -> None:
        """Copy the rows `ids` of a matrix."""

    def norm(self, x: Buffer, gain: Buffer, epsilon: float, out: Buffer) -> None:
        """RMS norm."""

    def linear(self, x: Buffer, matrix: Any, out: Buffer, add: bool = False) -> None:
        """Set `out` to x @ matrix.T, or add that to it."""

    def gate(self, x: Buffer, out: Buffer) -> None:
        """SiLU of each row's first half, times its second half."""

    def attend(self, qkv: Buffer, cache: Any, batch: Any, out: Buffer) -> None:
        """Apply rope, store the keys and values, and attend causally over each span's pages."""
