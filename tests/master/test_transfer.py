import numpy as np
import pytest
import zstandard

from cake.checkpoint.content import PIECE
from cake.master.transfer import Compression


@pytest.mark.parametrize(
    ("values", "rate", "compressed"), [(16, 1e6, True), (16, 1e11, False), (256, 1e6, False)]
)
def test_compression_is_used_only_where_it_saves_time(values, rate, compressed):
    data = np.random.default_rng(0).integers(0, values, PIECE, np.uint8).tobytes()
    compression = Compression()
    for _ in range(20):
        piece = compression.pack(data)
        compression.sent(len(piece.data), len(piece.data) / rate)
    assert piece.compressed == compressed
    assert (zstandard.decompress(piece.data) if compressed else piece.data) == data
