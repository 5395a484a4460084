"""Random matrices in each stored kind, with their values as the gguf package decodes them."""

import gguf
import numpy as np

from cake.kernels.backend import Weight
from cake.kernels.formats import DENSE_BITS, LAYOUTS

KINDS = [*DENSE_BITS, *LAYOUTS]


def random_bytes(rng, kind, outputs, inputs, size=1.0):
    """Quantised blocks are random bytes, so every bit of every field gets used."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    if kind in DENSE_BITS:
        values = rng.standard_normal((outputs, inputs), np.float32) * np.float32(size)
        return gguf.quantize(values, ggml_type).view(np.uint8)
    block, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    data = rng.integers(0, 256, (outputs * inputs // block, block_bytes), np.uint8)
    halves = {"Q4_K": slice(0, 4), "Q6_K": slice(208, 210)}.get(kind, slice(0, 2))
    spread = {"Q8_0": 74, "Q4_0": 4.6, "Q5_0": 9.2, "Q4_K": 300, "Q6_K": 1400}[kind]
    scales = rng.standard_normal((len(data), (halves.stop - halves.start) // 2)) * size / spread
    data[:, halves] = scales.astype(np.float16).view(np.uint8)
    return data.reshape(outputs, -1)


def random_weight(rng, kind, outputs, inputs):
    data = random_bytes(rng, kind, outputs, inputs)
    values = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    return Weight(kind, outputs, inputs, lambda first, end: data[first:end]), values
