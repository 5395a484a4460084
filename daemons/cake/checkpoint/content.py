"""Reading and hashing a range of a file in bounded memory. Weights are addressed by this hash."""

import os
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3

PIECE = 1 << 20


def pieces(path: str | Path, offset: int, size: int) -> Iterator[bytes]:
    """Stops early if the file does."""
    with Path(path).open("rb") as file:
        for first in range(offset, offset + size, PIECE):
            yield os.pread(file.fileno(), min(PIECE, offset + size - first), first)


def digest(path: str | Path, offset: int, size: int) -> str:
    hasher = blake3()
    for piece in pieces(path, offset, size):
        hasher.update(piece)
    return hasher.hexdigest()
