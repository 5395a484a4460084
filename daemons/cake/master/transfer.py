"""Streaming weights to a worker, a piece at a time."""

import time
from collections.abc import Iterator, Mapping

import trio
import zstandard

from cake.checkpoint import content
from cake.checkpoint.spec import Tensor
from cake.net.link import Link, LinkError
from cake.wire.stages import Piece, Want

_TRIAL_EVERY = 64  # pieces


class Compression:
    """Compresses only while the time that it saves on the link is more than the time it takes."""

    def __init__(self) -> None:
        self._link = self._cost = self._saving = 0.0  # seconds per byte, twice, and a fraction
        self._pieces = 0

    @property
    def pays(self) -> bool:
        return self._saving * self._link > self._cost

    def pack(self, data: bytes) -> Piece:
        trial = self._pieces % _TRIAL_EVERY == 0 and len(data) == content.PIECE
        self._pieces += len(data) == content.PIECE
        if not (trial or self.pays):
            return Piece(data, compressed=False)
        start = time.thread_time()
        packed = zstandard.compress(data, 1)
        if len(data) == content.PIECE:
            self._cost = (time.thread_time() - start) / len(data)
            self._saving = 1 - len(packed) / len(data)
        return Piece(packed, compressed=True) if self.pays else Piece(data, compressed=False)

    def sent(self, size: int, seconds: float) -> None:
        """An average over some megabytes, since socket buffers hide the cost of any one send."""
        weight = min(1.0, size / (16 * content.PIECE))
        self._link += (seconds / size - self._link) * weight


async def send_weights(link: Link, want: Want, tensors: Mapping[str, Tensor]) -> None:
    """`tensors` are the ones that this worker may have, by digest."""
    if not want.offsets.keys() <= tensors.keys():
        raise LinkError("it asked for weights that are not its own")
    compression = Compression()
    pieces = (compression.pack(data) for data in _read(want, tensors))
    while piece := await trio.to_thread.run_sync(lambda: next(pieces, None)):
        start = time.perf_counter()
        await link.send(piece)
        compression.sent(len(piece.data), time.perf_counter() - start)


def _read(want: Want, tensors: Mapping[str, Tensor]) -> Iterator[bytes]:
    for digest, offset in want.offsets.items():
        tensor = tensors[digest]
        for data in content.pieces(tensor.path, tensor.offset + offset, tensor.size - offset):
            if not data:
                raise OSError(f"{tensor.path} has been cut short")
            yield data
