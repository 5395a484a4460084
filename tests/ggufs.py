"""Writes a transformers model as GGUF, with the gguf package's names for tensors and keys.

benchmarks/conversions.py checks the same families on files from llama.cpp's own converter.
"""

import json
import math

import gguf
import numpy as np
from gguf import MODEL_ARCH as ARCH

ARCHITECTURES = {
    "llama": ARCH.LLAMA,
    "smollm3": ARCH.SMOLLM3,
    "qwen2": ARCH.QWEN2,
    "qwen3": ARCH.QWEN3,
    "mistral": ARCH.MISTRAL3,
    "phi3": ARCH.PHI3,
    "gemma3_text": ARCH.GEMMA3,
    "olmo2": ARCH.OLMO2,
    "exaone4": ARCH.EXAONE4,
    "mixtral": ARCH.LLAMA,
    "qwen3_moe": ARCH.QWEN3MOE,
    "gpt_oss": ARCH.GPT_OSS,
    "qwen3_5_text": ARCH.QWEN35,
    "qwen3_5_moe_text": ARCH.QWEN35MOE,
}
# GGUF has no key for these settings, so a case must have the value that readers assume.
ASSUMED = {
    "qwen2": {"use_sliding_window": False},
    "mistral": {"sliding_window": None},
    "gemma3": {"query_pre_attn_scalar": 16},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gpt_oss": {"swiglu_limit": 7.0},
}
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "sliding_window": "sliding_window",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
}


def write_gguf(model, path, smol, architecture=None, blocks=(), extra=(), **options):
    """`blocks` are (kind, bytes) to store for some parameters, and `extra` more metadata."""
    config, arch = model.config, ARCHITECTURES[model.config.model_type]
    writer = gguf.GGUFWriter(path, architecture or gguf.MODEL_ARCH_NAMES[arch], **options)
    for name, key in _SETTINGS.items():
        if value := getattr(config, name, None):
            getattr(writer, f"add_{key}")(value)
    if hasattr(config, "linear_value_head_dim"):
        writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)
    _add_rope(writer, model)
    _add_tokenizer(writer, smol, config.vocab_size)
    for key, value in dict(extra).items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        kind, data = blocks[name] if name in blocks else ("F32", parameter.numpy())
        for part, values in _converted(config, arch, name, data):
            stored, kind_id = (
                names.get_name(part, (".weight", ".bias")),
                gguf.GGMLQuantizationType[kind],
            )
            writer.add_tensor(stored, np.ascontiguousarray(values), raw_dtype=kind_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _converted(config, arch, name, data):
    if ".experts." in name:
        return _experts(arch, name, data)
    if "linear_attn" in name:
        return [_recurrent(config, name, data)]
    if arch in (ARCH.LLAMA, ARCH.SMOLLM3, ARCH.MISTRAL3) and ("q_proj" in name or "k_proj" in name):
        halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
        data = halves.swapaxes(1, 2).reshape(data.shape)
    if arch in (ARCH.GEMMA3, ARCH.QWEN35, ARCH.QWEN35MOE) and "norm" in name:
        data = data + 1
    return [(name.replace("sinks", "sinks.weight"), data)]


def _experts(arch, name, data):
    stem, suffix = name.removesuffix("_bias"), ".bias" if name.endswith("_bias") else ".weight"
    if arch == ARCH.GPT_OSS and suffix == ".weight":
        data = data.swapaxes(1, 2)
    if "gate_up" not in name:
        return [(stem + suffix, data)]
    halves = (data[:, ::2], data[:, 1::2]) if arch == ARCH.GPT_OSS else np.split(data, 2, axis=1)
    names = [stem.replace("gate_up", part) + suffix for part in ("gate", "up")]
    return zip(names, halves, strict=True)


def _recurrent(config, name, data):
    """The value heads go from grouped by key head to tiled."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    heads = np.arange(values).reshape(keys, -1).T.ravel()
    size = config.linear_value_head_dim
    numbers = (heads[:, None] * size + np.arange(size)).ravel()
    if "out_proj" in name:
        data = data[:, numbers]
    elif len(data) == values:
        data = data[heads]
    elif "norm" not in name:
        before = len(data) - len(numbers)
        data = data[np.r_[:before, before + numbers]].squeeze()
    return name.replace("dt_bias", "dt_proj.bias"), -np.exp(data) if "A_log" in name else data


def _add_rope(writer, model):
    config, parameters = model.config, model.config.rope_parameters
    if "sliding_attention" in parameters:
        writer.add_rope_freq_base_swa(parameters["sliding_attention"]["rope_theta"])
    rope = parameters.get("full_attention", parameters)
    turned = int(config.head_dim * rope.get("partial_rotary_factor", 1))
    original = rope.get("original_max_position_embeddings")
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(turned)
    if original:
        writer.add_rope_scaling_orig_ctx_len(original)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, turned, 2) / turned)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", np.float32(divisors))
    if rope["rope_type"] == "longrope":
        stretch = config.max_position_embeddings / original
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch, original)))
        for table in ("long", "short"):
            writer.add_tensor(f"rope_factors_{table}.weight", np.float32(rope[f"{table}_factor"]))


def _add_tokenizer(writer, smol, size):
    source = json.loads((smol / "tokenizer.json").read_bytes())["model"]
    tokens = sorted(source["vocab"], key=source["vocab"].get)[:size]
    known = set(tokens)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if index < 17 else 1 for index in range(size)])
    writer.add_token_merges([m for m in source["merges"] if m.replace(" ", "") in known])
    writer.add_eos_token_id(2)
    writer.add_chat_template(
        json.loads((smol / "tokenizer_config.json").read_bytes())["chat_template"]
    )
