"""Compressed safetensors, written from known numbers as their tools write them, and read back."""

from math import prod

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from cake.checkpoint import compressed
from cake.checkpoint.folder import _read_header
from cake.checkpoint.quantize import convert, quantized
from cake.checkpoint.rows import reader
from cake.checkpoint.spec import CheckpointError, Tensor
from cake.kernels.formats import LAYOUTS
from tests.weights import AWQ, GPTQ, integers, random_bytes

OUT, IN = 72, 256


def tensors_config(format, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


ROWS = tensors_config("pack-quantized", type="int", num_bits=4)


def gathered(tmp_path, stored, config):
    path = tmp_path / "model.safetensors"
    save_file({name: torch.as_tensor(value).contiguous() for name, value in stored.items()}, path)
    return compressed.gather(_read_header(path), config)


def loaded(tensors, name):
    """The matrix as a back end would hold it, read in pieces that split stored words."""
    tensor, companions = tensors[name], [tensors.get(name + part) for part in compressed.PARTS]
    assert len(tensors) == 1 + sum(map(bool, companions))
    assert compressed.readable(tensor)
    read, rows = reader(tensor, *companions), prod(tensor.shape[:-1])
    data = np.concatenate([read(0, 13), read(13, 14), read(14, rows)])
    held = compressed.held(tensor)
    layout = LAYOUTS[held.kind]
    assert held.size == prod(tensor.shape) // layout.block * layout.packed_bytes
    return layout.unpack(np, layout.pack(data)).reshape(tensor.shape)


def matrix(how, group, dtype):
    stored, values = integers(np.random.default_rng(1), how, OUT, IN, group, dtype)
    return {f"m.{name}": value for name, value in stored.items()}, values


@pytest.mark.parametrize(
    ("group", "dtype"), [(128, torch.float16), (32, torch.bfloat16), (IN, torch.float16)]
)
@pytest.mark.parametrize(
    ("how", "config"),
    [
        ("gptq", GPTQ),
        ("gptq_v2", GPTQ | {"checkpoint_format": "gptq_v2"}),
        ("awq", AWQ),
        ("symmetric", ROWS),
        ("asymmetric", ROWS),
    ],
)
def test_four_bit_integers_are_exact(tmp_path, how, config, group, dtype):
    stored, values = matrix(how, group, dtype)
    np.testing.assert_array_equal(loaded(gathered(tmp_path, stored, config), "m.weight"), values)


@pytest.mark.parametrize(
    ("config", "suffix", "grid"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (3, 2)),
        ({"quant_method": "fp8", "weight_block_size": [32, 64]}, "_scale_inv", (12, 4)),
        ({"quant_method": "fp8"}, "_scale", ()),
        ({"quant_method": "fbgemm_fp8"}, "_scale", (384, 1)),
        (tensors_config("float-quantized", type="float", num_bits=8), "_scale", (384, 1)),
    ],
)
def test_fp8_decodes_as_transformers_does(tmp_path, config, suffix, grid):
    torch.manual_seed(2)
    values = (torch.randn(384, IN) * torch.logspace(-4, 2, IN)).clamp(-448, 448)
    values, scales = values.to(torch.float8_e4m3fn), torch.rand(grid)
    stored = {"m.weight": values, f"m.weight{suffix}": scales, "m.input_scale": 1.0}
    stored |= {"attention.kv_scale": 1.0, "attention.q_scale": 1.0}
    expected = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    np.testing.assert_array_equal(loaded(gathered(tmp_path, stored, config), "m.weight"), expected)


def test_fp8_tiles_may_overhang_each_expert(tmp_path):
    torch.manual_seed(3)
    values, scales = torch.randn(2, 192, 160).to(torch.float8_e4m3fn), torch.rand(2, 2, 2)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tensors = gathered(tmp_path, {"up": values, "up_scale_inv": scales}, config)
    tiles = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :192, :160]
    np.testing.assert_array_equal(loaded(tensors, "up"), values.float() * tiles)


def test_mxfp4_decodes_as_transformers_does(tmp_path):
    torch.manual_seed(4)
    blocks = torch.randint(256, (3, 20, 5, 16), dtype=torch.uint8)
    scales = torch.randint(2, 250, (3, 20, 5), dtype=torch.uint8)
    stored = {"up_blocks": blocks, "up_scales": scales}
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    tensors = gathered(tmp_path, stored, {"quant_method": "mxfp4"})
    np.testing.assert_array_equal(loaded(tensors, "up"), expected)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (GPTQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 8}}}, "bits 8"),
        (GPTQ | {"desc_act": True}, "act-order"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (tensors_config("nvfp4-pack-quantized"), "nvfp4"),
        (tensors_config("pack-quantized", type="int", num_bits=8), "int8"),
        (tensors_config("pack-quantized", type="int", num_bits=4, actorder="group"), "act-order"),
    ],
)
def test_the_config_alone_is_refused_by_name(config, named):
    with pytest.raises(CheckpointError, match=named):
        compressed.check(config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"m.g_idx": np.arange(IN, dtype=np.int32) % 2}, "act-order"),
        ({"m.qzeros": None}, "m.qzeros is missing"),
        ({"m.qzeros": np.zeros((2, 8), np.int32)}, "m.qzeros has shape"),
        ({"m.qweight": np.zeros((IN, OUT // 8), np.int32)}, "m.qweight has shape"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_refused(tmp_path, change, message):
    stored = matrix("gptq", 128, torch.float16)[0] | change
    with pytest.raises(CheckpointError, match=message):
        gathered(tmp_path, {name: t for name, t in stored.items() if t is not None}, GPTQ)


def written(tmp_path, kind, shape, data):
    (tmp_path / "tensor").write_bytes(b"..." + data.tobytes())
    return Tensor(kind, shape, str(tmp_path / "tensor"), 3, data.nbytes)


@pytest.mark.parametrize("kind", compressed.PACKED_KINDS)
def test_the_plan_counts_what_a_back_end_holds(tmp_path, kind):
    data = random_bytes(np.random.default_rng(5), kind, 20, 512)
    loaded({"m": written(tmp_path, kind, (20, 512), data)}, "m")


@pytest.mark.parametrize("kind", compressed.RARE_KINDS)
def test_rare_gguf_types_are_held_as_float32(tmp_path, kind):
    ggml_type = gguf.GGMLQuantizationType[kind]
    shape = gguf.quant_shape_to_byte_shape((5, 256), ggml_type)
    data = np.random.default_rng(6).integers(0, 100, shape, np.uint8)
    tensor = written(tmp_path, kind, (5, 256), data)
    rows, held = reader(tensor)(0, 5), compressed.held(tensor)
    assert (held.kind, held.size) == ("F32", rows.size)
    np.testing.assert_array_equal(rows.view(np.float32), gguf.dequantize(data, ggml_type))


def test_experts_are_quantised_and_their_router_is_not(tmp_path):
    values = np.random.default_rng(7).standard_normal((3, 10, 64)).astype(np.float16)
    tensor = written(tmp_path, "F16", values.shape, values)
    target, data = quantized("0.experts.up", tensor, "q4_0"), b"".join(convert(tensor, "Q4_0"))
    assert (target.kind, target.size) == ("Q4_0", len(data))
    assert (
        data == gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType.Q4_0).tobytes()
    )
    for name in ("0.router", "0.experts.up.bias", "0.delta.convolution", "0.query:scales"):
        assert quantized(name, tensor, "q4_0") == tensor
