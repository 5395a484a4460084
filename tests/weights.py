"""Random matrices in each kind, with their values as the gguf package or torch decodes them."""

import gguf
import numpy as np
import torch

from cake.kernels.backend import Weight
from cake.kernels.formats import DENSE_BITS, LAYOUTS

KINDS = [*DENSE_BITS, *LAYOUTS]
GGUF_KINDS = [kind for kind in KINDS if kind in gguf.GGMLQuantizationType.__members__]


def decoded(kind, data):
    if kind in GGUF_KINDS:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    blocks = data.reshape(-1).view(LAYOUTS[kind].record)
    low, scales = blocks["low"].copy().view(np.uint8), blocks["scales"].astype(np.float32)
    if LAYOUTS[kind].fp8:
        values = torch.tensor(low).view(torch.float8_e4m3fn).float().numpy()
    else:
        runs = low.reshape(len(low), -1, 16)
        values = np.dstack([runs & 15, runs >> 4]).reshape(len(low), -1) - scales[:, 1:]
    return (values * scales[:, :1]).reshape(len(data), -1)


def random_bytes(rng, kind, outputs, inputs, size=1.0):
    """Quantised blocks are random bytes, so every bit of every field gets used."""
    if kind in DENSE_BITS:
        values = rng.standard_normal((outputs, inputs), np.float32) * np.float32(size)
        return gguf.quantize(values, gguf.GGMLQuantizationType[kind]).view(np.uint8)
    layout = LAYOUTS[kind]
    data = rng.integers(0, 256, (outputs * inputs // layout.block, layout.record.itemsize), "u1")
    if layout.fp8:
        data[data & 0x7F == 0x7F] = 0  # NaN
    scales = data.reshape(-1).view(layout.record)["scales"]
    if layout.scale_type == "uint8":
        scales[:] = rng.integers(124, 128, scales.shape) + round(np.log2(size))
        return data.reshape(outputs, -1)
    scales[:] = rng.standard_normal(scales.shape)
    if layout.relative:
        scales[:, 1] = rng.integers(0, 17, len(scales))
    scales[:, : 1 if layout.relative else 2] *= size / decoded(kind, data[:64]).std()
    return data.reshape(outputs, -1)


def random_weight(rng, kind, outputs, inputs):
    data = random_bytes(rng, kind, outputs, inputs)
    return Weight(kind, outputs, inputs, lambda first, end: data[first:end]), decoded(kind, data)
