"""Whole models in compressed safetensors, against transformers with the same weights."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from cake.kernels.cpu.backend import Cpu
from tests.families import random_model, save_bare, worst_error
from tests.weights import AWQ, GPTQ, integers

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_attention_heads": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}


def four_bits(how):
    def compress(rng, name, weight):
        stored, values = integers(rng, how, *weight.shape, 32, torch.float16, size=0.02)
        stem = name.removesuffix("weight")
        parts = {stem + part: torch.as_tensor(value) for part, value in stored.items()}
        return parts | {f"{stem}bias": torch.zeros(len(weight))}, torch.tensor(values).float()

    return compress


def fp8(rng, name, weight):
    values = (weight * 100).to(torch.float8_e4m3fn)
    scales = torch.tensor(rng.uniform(0.005, 0.015, -(-np.array(weight.shape) // 32))).float()
    tiles = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[: len(weight)]
    return {name: values, f"{name}_scale_inv": scales}, values.float() * tiles


def mxfp4(rng, name, weight):
    if "experts" not in name:
        return {name: weight}, weight
    shape = len(weight), weight.shape[2], weight.shape[1] // 32
    blocks = torch.tensor(rng.integers(0, 256, (*shape, 16), np.uint8))
    scales = torch.tensor(rng.integers(121, 124, shape, np.uint8))
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


@pytest.mark.parametrize(
    ("family", "config", "compress"),
    [
        ("llama", GPTQ, four_bits("gptq")),
        ("mixtral", AWQ, four_bits("awq")),
        ("phi3", FP8, fp8),
        ("qwen3_5", FP8, fp8),
        ("gpt_oss", {"quant_method": "mxfp4"}, mxfp4),
    ],
)
def test_logits_match(tmp_path, family, config, compress):
    changes = {} if family == "phi3" else SIZES | {"num_key_value_heads": 2}
    changes |= {"attention_bias": False, "mlp_bias": False} if family == "llama" else {}
    folder, rng = tmp_path / "model", np.random.default_rng(0)
    file = save_bare(random_model(family, **changes), folder) / "model.safetensors"
    dense, stored = load_file(file), {}
    for name, weight in list(dense.items()):
        if "bias" in name or not ("proj" in name or "experts" in name) or weight.shape[1] % 32:
            stored[name] = weight
        else:
            parts, dense[name] = compress(rng, name, weight)
            stored |= parts
    assert len(stored) > len(dense)
    save_file(dense, file, {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    file.rename(tmp_path / "dense")  # which transformers may have mapped
    save_file({name: t.contiguous() for name, t in stored.items()}, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))
    assert worst_error(model.requires_grad_(False), folder, tmp_path, Cpu("float32")) < 1e-4
