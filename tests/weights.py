"""Random matrices in each kind, with their values as the gguf package decodes them."""

import gguf
import numpy as np

from cake.kernels.backend import Weight
from cake.kernels.formats import DENSE_BITS, LAYOUTS

KINDS = [*DENSE_BITS, *LAYOUTS]
GGUF_KINDS = [kind for kind in KINDS if kind in gguf.GGMLQuantizationType.__members__]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "version": "GEMM", "zero_point": True}


def decoded(kind, data):
    if kind in GGUF_KINDS:
        return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    blocks = data.reshape(-1).view(LAYOUTS[kind].record)
    low, scales = blocks["low"].copy().view(np.uint8), blocks["scales"].astype(np.float32)
    if LAYOUTS[kind].fp8:
        bits = low.astype(np.uint16)  # as a half, whose exponent's bias is 8 more
        values = (bits >> 7 << 15 | (bits & 0x7F) << 7).view(np.float16) * np.float32(256)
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


def words(values, order=range(8)):
    """Eight of each row's values to a word, the lowest bits first."""
    eights = values.reshape(len(values), -1, 8).astype(np.uint32) & 15
    return sum(eights[..., index] << 4 * field for field, index in enumerate(order)).view(np.int32)


def integers(rng, how, outputs, inputs, group, dtype, size=1.0):
    """The tensors that a tool writes for a random 4-bit matrix, and its values."""
    import torch  # not at the top, where it would slow each run of the lesser CPUs' tests

    q, zeros = (
        rng.integers(0, 16, (outputs, inputs)),
        rng.integers(0, 16, (outputs, inputs // group)),
    )
    scales = torch.tensor(rng.standard_normal(zeros.shape) * size).to(dtype)
    if how == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        stored = {"qweight": words(q.T, order), "qzeros": words(zeros.T, order), "scales": scales.T}
    elif how.startswith("gptq"):
        stored = {"qweight": words(q).T, "qzeros": words(zeros.T - (how == "gptq"))}
        stored |= {"scales": scales.T, "g_idx": np.arange(inputs, dtype=np.int32) // group}
    else:
        stored = {
            "weight_packed": words(q),
            "weight_scale": scales,
            "weight_shape": [outputs, inputs],
        }
        if how == "symmetric":
            zeros[:] = 8
        else:
            stored["weight_zero_point"] = words(zeros.T).T
    values = (q - zeros.repeat(group, 1)) * scales.double().numpy().repeat(group, 1)
    return stored, values
