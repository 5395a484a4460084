"""The architectures that cake serves. Each is Llama's block but for what its entry says.

A part reads some fields of the spec from a transformers config. A family lists only the parts
that its code in transformers honours, so a stray key in a config changes nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cake.checkpoint.spec import CheckpointError, Experts, Recurrence, Storage

Fields = dict[str, Any]
Part = Callable[[Any], Fields]

_LAYER_KINDS = {
    "full_attention": "full",
    "sliding_attention": "window",
    "linear_attention": "recurrent",
}


def _fixed(**fields: Any) -> Part:
    return lambda config: fields


def _attention_bias(config: Any) -> Fields:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _mlp_bias(config: Any) -> Fields:
    return {"mlp_bias": config.mlp_bias}


def _layer_kinds(config: Any) -> Fields:
    if unknown := set(config.layer_types) - _LAYER_KINDS.keys():
        raise CheckpointError(f"unsupported layer type {min(unknown)!r}")
    kinds = tuple(_LAYER_KINDS[name] for name in config.layer_types)
    return {"kinds": kinds, "window": config.sliding_window if "window" in kinds else 0}


def _one_window(config: Any) -> Fields:
    window = config.sliding_window
    return {"kinds": ("window",) * config.num_hidden_layers, "window": window} if window else {}


def _mistral_windows(config: Any) -> Fields:
    """transformers runs a Mistral that lists its layers as a Ministral."""
    return (_layer_kinds if getattr(config, "layer_types", None) else _one_window)(config)


def _listed_rope(config: Any) -> Fields:
    layers = range(config.num_hidden_layers)
    return {"without_rope": tuple(n for n in layers if not config.no_rope_layers[n])}


def _rope_only_in_windows(config: Any) -> Fields:
    full = [n for n, name in enumerate(config.layer_types) if name == "full_attention"]
    return {"without_rope": tuple(full) if config.sliding_window else ()}


def _gemma_scales(config: Any) -> Fields:
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, name):
            raise CheckpointError(f"unsupported setting {name}")
    scale = config.query_pre_attn_scalar**-0.5
    return {"attention_scale": scale, "embedding_scale": config.hidden_size**0.5}


def _clamped(config: Any) -> Fields:
    shape = {"activation_alpha": config.swiglu_alpha, "activation_limit": config.swiglu_limit}
    return {"activation": "clamped"} | shape


def _experts(config: Any, width: int, **changes: Any) -> Fields:
    fields: Fields = {"layers": tuple(range(config.num_hidden_layers)), "normalize": True} | changes
    sizes = {"count": config.num_experts, "active": config.num_experts_per_tok}
    if not 0 < sizes["active"] <= sizes["count"]:
        raise CheckpointError("a token cannot use {active} of {count} experts".format(**sizes))
    return {"experts": Experts(intermediate=width, **sizes, **fields)}


def _all_experts(config: Any) -> Fields:
    return _experts(config, config.intermediate_size)


def _some_experts(config: Any) -> Fields:
    step = config.decoder_sparse_step
    layers = range(step - 1, config.num_hidden_layers, step)
    sparse = tuple(n for n in layers if n not in config.mlp_only_layers)
    normalize = config.norm_topk_prob
    return _experts(config, config.moe_intermediate_size, layers=sparse, normalize=normalize)


def _shared_experts(config: Any) -> Fields:
    shared = config.shared_expert_intermediate_size
    return _experts(config, config.moe_intermediate_size, shared=shared)


def _delta_net(config: Any) -> Fields:
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    if heads[1] % heads[0]:
        raise CheckpointError("the recurrent value heads do not divide evenly among the key heads")
    sizes = config.linear_key_head_dim, config.linear_value_head_dim
    return {"recurrence": Recurrence(*heads, *sizes, config.linear_conv_kernel_dim)}


@dataclass(frozen=True)
class Family:
    name: str
    parts: tuple[Part, ...]
    gguf: tuple[str, ...] = ()  # its architectures there
    model_type: str = ""  # of its text config, if that is not the name
    multimodal: tuple[str, ...] = ()  # the model types that hold it as their text model
    partial_rope: bool = False
    storage: Storage = field(default_factory=Storage)  # in safetensors
    gguf_interleaves: bool = False  # the converter puts rope's pairs side by side
    gguf_window_period: int = 0  # the last of so many layers is full, unless a file says; 0: none


_HEAD_NORM = _fixed(qk_norm="head")
_NORMS_AFTER = _fixed(norms_before=False, norms_after=True)
_QWEN3_5 = (_attention_bias, _HEAD_NORM, _fixed(attention_gate=True), _layer_kinds, _delta_net)
_ONE_PLUS = Storage(gain_offset=1)

FAMILIES = (
    Family(
        "llama",
        (_attention_bias, _mlp_bias),
        gguf=("llama",),
        multimodal=("llava",),
        gguf_interleaves=True,
    ),
    Family(
        "smollm3",
        (_attention_bias, _mlp_bias, _layer_kinds, _listed_rope),
        gguf=("smollm3",),
        gguf_interleaves=True,
    ),
    Family(
        "qwen2",
        (_fixed(qkv_bias=True), _layer_kinds),
        gguf=("qwen2", "qwen2vl"),
        multimodal=("qwen2_vl", "qwen2_5_vl"),
    ),
    Family(
        "qwen3",
        (_attention_bias, _HEAD_NORM, _layer_kinds),
        gguf=("qwen3", "qwen3vl"),
        multimodal=("qwen3_vl",),
    ),
    Family(
        "mistral",
        (_mistral_windows,),
        gguf=("mistral3",),
        multimodal=("mistral3",),
        gguf_interleaves=True,
    ),
    Family("phi3", (_one_window,), gguf=("phi3",), partial_rope=True),
    Family(
        "gemma3",
        (_attention_bias, _HEAD_NORM, _fixed(norms_after=True), _layer_kinds, _gemma_scales),
        gguf=("gemma3",),
        model_type="gemma3_text",
        multimodal=("gemma3",),
        storage=_ONE_PLUS,
        gguf_window_period=6,
    ),
    Family("olmo2", (_attention_bias, _fixed(qk_norm="whole"), _NORMS_AFTER), gguf=("olmo2",)),
    Family(
        "exaone4",
        (_HEAD_NORM, _NORMS_AFTER, _layer_kinds, _rope_only_in_windows),
        gguf=("exaone4",),
        multimodal=("exaone4_5",),
        gguf_window_period=4,
    ),
    Family("mixtral", (_one_window, _all_experts), gguf_interleaves=True),  # "llama" with experts
    Family(
        "qwen3_moe",
        (_attention_bias, _HEAD_NORM, _one_window, _some_experts),
        gguf=("qwen3moe", "qwen3vlmoe"),
        multimodal=("qwen3_vl_moe",),
    ),
    Family(
        "gpt_oss",
        (_attention_bias, _fixed(sinks=True, mlp_bias=True), _layer_kinds, _all_experts, _clamped),
        gguf=("gpt-oss",),
        storage=Storage(experts_alternate=True, experts_transposed=True),
        gguf_window_period=2,
    ),
    Family(
        "qwen3_5",
        _QWEN3_5,
        gguf=("qwen35",),
        model_type="qwen3_5_text",
        multimodal=("qwen3_5",),
        partial_rope=True,
        storage=_ONE_PLUS,
    ),
    Family(
        "qwen3_5_moe",
        (*_QWEN3_5, _shared_experts),
        gguf=("qwen35moe",),
        model_type="qwen3_5_moe_text",
        multimodal=("qwen3_5_moe",),
        partial_rope=True,
        storage=_ONE_PLUS,
    ),
)


def find_family(name: object, *, gguf: bool) -> Family:
    """By a GGUF architecture or by the model type in a config.json."""
    for family in FAMILIES:
        if name in (
            family.gguf if gguf else (family.model_type or family.name, *family.multimodal)
        ):
            return family
    known = ", ".join(family.name for family in FAMILIES)
    raise CheckpointError(f"unknown architecture {name!r}; cake serves: {known}")
