"""GGUF metadata turned into the settings of a config.json, and from those into a spec.

Where a file is silent, a value is what llama.cpp takes it to be.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cake.checkpoint.config import check_limits, read_spec
from cake.checkpoint.families import Family, Fields, find_family
from cake.checkpoint.spec import CheckpointError, Spec, Storage, Tensor

# transformers' settings, and GGUF's keys.
_REQUIRED = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_EXPERTS = {"num_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_RECURRENCE = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_YARN = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
}
# Keys that change what a model computes, and the only value of each that the block follows.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.temperature_scale": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "expert_gating_func": 1,
    "expert_weights_scale": 1,
    "rope.scaling.alpha": 0,
    "rope.scaling.yarn_ext_factor": 1,
}
# The keys that need not be one number.
_TYPES: dict[str, Any] = {
    "rope.scaling.type": str,
    "tokenizer.ggml.tokens": list,
    "attention.sliding_window_pattern": int | list,
    "attention.recurrent_layers": list,
    "attention.rope_pattern": int | list,
}
_GEMMA_27B_LAYERS = 62  # the one size whose scores are scaled by hidden / heads

ROPE_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


class _Metadata(dict[str, Any]):
    """A value's type is checked when it is used, so an unknown key can hold anything."""

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise CheckpointError(f"the GGUF metadata lacks {key}")
        value = super().__getitem__(key)
        if not isinstance(value, _TYPES.get(key, int | float)):
            raise CheckpointError(f"unsupported setting {key} = {value!r:.40} in the GGUF metadata")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def settings(self, keys: dict[str, str]) -> Fields:
        return {name: self[key] for name, key in keys.items()}


def gguf_spec(
    fields: Mapping[str, Any], tensors: Mapping[str, Tensor], tables: Mapping[str, list[float]]
) -> Spec:
    """`tables` are the values of the file's ROPE_TABLES. Without them it only checks the rest."""
    architecture = fields.get("general.architecture")
    family = find_family(architecture, gguf=True)
    own = _Metadata({name.removeprefix(f"{architecture}."): v for name, v in fields.items()})
    if family.name == "llama" and own.get("expert_count"):
        family = find_family("mixtral", gguf=False)
    for key, value in _NEUTRAL.items():
        if own.get(key, value) != value:
            raise CheckpointError(f"unsupported setting {architecture}.{key} = {own[key]!r}")
    settings: Fields = _sizes(own, tensors) | {"model_type": family.model_type or family.name}
    for part in (_windows, _experts, _recurrence):
        settings |= part(family, own, settings["num_hidden_layers"])
    settings["rope_parameters"] = _rope(own, settings["head_dim"], tables)
    spec, _ = read_spec(settings | _peculiar(family, own, settings, tensors))
    if settings["sliding_window"] and not spec.window and settings["sliding_window"] < spec.context:
        raise CheckpointError(f"unsupported setting {architecture}.attention.sliding_window")
    return _with_tables(spec, family, own, tables)


def _sizes(own: _Metadata, tensors: Mapping[str, Tensor]) -> Fields:
    settings = own.settings(_REQUIRED)
    check_limits(settings)
    heads = settings["num_attention_heads"]
    size = own.get("attention.key_length") or settings["hidden_size"] // heads
    check_limits({"head_dim": size})
    if own.get("attention.value_length", size) != size:
        raise CheckpointError("keys and values of different sizes are not supported")
    settings["num_hidden_layers"] -= own.get("nextn_predict_layers", 0)
    check_limits(settings)
    return settings | {
        "intermediate_size": own.get("feed_forward_length", 0),
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": size,
        "vocab_size": len(own["tokenizer.ggml.tokens"]),
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mlp_bias": any(name.endswith(".ffn_down.bias") for name in tensors),
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _pattern(given: int | list[bool], layers: int) -> list[bool]:
    """A list as it is, or for a period n, false at every n-th layer. A period of 0 is never."""
    if isinstance(given, list):
        return given[:layers]
    return [not given or (layer + 1) % given != 0 for layer in range(layers)]


def _windows(family: Family, own: _Metadata, layers: int) -> Fields:
    window = own.get("attention.sliding_window") or None
    period = own.get("attention.sliding_window_pattern", family.gguf_window_period) if window else 1
    kinds = ["sliding_attention" if flag else "full_attention" for flag in _pattern(period, layers)]
    listed = {} if family.name == "mistral" and not window else {"layer_types": kinds}
    return {"sliding_window": window, "use_sliding_window": bool(window)} | listed


def _experts(family: Family, own: _Metadata, layers: int) -> Fields:
    if not own.get("expert_count"):
        return {}
    width = own.get("expert_feed_forward_length") or own["feed_forward_length"]
    return own.settings(_EXPERTS) | {
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": own.get("expert_shared_feed_forward_length", width),
        "norm_topk_prob": own.get("expert_weights_norm", True),
    }


def _recurrence(family: Family, own: _Metadata, layers: int) -> Fields:
    if not family.name.startswith("qwen3_5"):
        return {}
    given = own.get("attention.recurrent_layers", own.get("full_attention_interval", 4))
    kinds = ["linear_attention" if flag else "full_attention" for flag in _pattern(given, layers)]
    check_limits(settings := own.settings(_RECURRENCE))
    size = own["ssm.inner_size"] // own["ssm.time_step_rank"]
    return settings | {"layer_types": kinds, "linear_value_head_dim": size}


def _rope(own: _Metadata, head_size: int, tables: Mapping[str, list[float]]) -> Fields:
    turned = own.get("rope.dimension_count", head_size)
    share = 1.0 if turned == head_size else (turned + 0.5) / head_size  # which is rounded down
    rope = {"rope_theta": own.get("rope.freq_base", 10000.0), "partial_rotary_factor": share}
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise CheckpointError(f"unsupported rope type {kind!r}")
    if ROPE_TABLES[1] in tables:
        if ROPE_TABLES[2] not in tables:
            raise CheckpointError(f"tensor {ROPE_TABLES[2]} is missing")
        return rope | {
            "rope_type": "longrope",
            "long_factor": tables[ROPE_TABLES[1]],
            "short_factor": tables[ROPE_TABLES[2]],
            "attention_factor": 1.0,
            "original_max_position_embeddings": own["rope.scaling.original_context_length"],
        }
    if kind in ("none", "longrope") or not factor:
        return rope | {"rope_type": "default"}
    if kind == "yarn":
        rope |= {"original_max_position_embeddings": own["context_length"], "mscale": 1.0}
        rope |= {name: own[key] for name, key in _YARN.items() if key in own}
    return rope | {"rope_type": kind, "factor": factor}


def _peculiar(
    family: Family, own: _Metadata, settings: Fields, tensors: Mapping[str, Tensor]
) -> Fields:
    """What a family's files leave unsaid."""
    layers, rope = settings["num_hidden_layers"], settings["rope_parameters"]
    match family.name:
        case "smollm3":
            turning = _pattern(own.get("attention.rope_pattern", 4), layers)
            return {"no_rope_layers": [int(flag) for flag in turning]}
        case "phi3":
            key = "original_max_position_embeddings"
            return {key: rope.get(key, own["context_length"])}
        case "gemma3":
            local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10000.0)}
            wide = settings["hidden_size"] // settings["num_attention_heads"]
            scalar = wide if layers == _GEMMA_27B_LAYERS else settings["head_dim"]
            ropes = {"full_attention": rope, "sliding_attention": local}
            return {"rope_parameters": ropes, "query_pre_attn_scalar": scalar}
        case "qwen3_moe":
            dense = [n for n in range(layers) if f"blk.{n}.ffn_down.weight" in tensors]
            return {"mlp_only_layers": dense}
        case "gpt_oss" if rope["rope_type"] == "yarn":
            return {"rope_parameters": {"truncate": False} | rope}
    return {}


def _with_tables(
    spec: Spec, family: Family, own: _Metadata, tables: Mapping[str, list[float]]
) -> Spec:
    """Llama 3's scaling is a table of divisors. Gains and rates are stored ready for use."""
    scale, frequencies = own.get("rope.scaling.attn_factor", 1), spec.rope.frequencies
    check_limits({"attention_factor": scale})
    if divisors := tables.get(ROPE_TABLES[0]):
        if len(divisors) != len(frequencies):
            raise CheckpointError(f"tensor {ROPE_TABLES[0]} must hold {len(frequencies)} factors")
        frequencies = tuple(f / d for f, d in zip(frequencies, divisors, strict=True))
    short = spec.short_rope and (spec.short_rope[0], replace(spec.short_rope[1], scale=scale))
    return replace(
        spec,
        rope=replace(spec.rope, frequencies=frequencies, scale=spec.rope.scale * scale),
        short_rope=short,
        storage=Storage(
            rope_interleaved=family.gguf_interleaves, values_tiled=True, rate_is_log=False
        ),
    )
