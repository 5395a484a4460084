"""The architectures that cake serves, and a transformers config turned into a spec."""

from dataclasses import dataclass
from typing import Any

from cake.checkpoint.spec import CheckpointError, Spec


@dataclass(frozen=True)
class Family:
    model_type: str  # in config.json
    gguf_architecture: str
    slots: dict[str, tuple[str, str]]  # a layer's tensors in safetensors and in GGUF


FAMILIES = (
    Family(
        "llama",
        "llama",
        {
            "before_attention": ("input_layernorm", "attn_norm"),
            "query": ("self_attn.q_proj", "attn_q"),
            "key": ("self_attn.k_proj", "attn_k"),
            "value": ("self_attn.v_proj", "attn_v"),
            "output": ("self_attn.o_proj", "attn_output"),
            "before_mlp": ("post_attention_layernorm", "ffn_norm"),
            "gate": ("mlp.gate_proj", "ffn_gate"),
            "up": ("mlp.up_proj", "ffn_up"),
            "down": ("mlp.down_proj", "ffn_down"),
        },
    ),
)

_ENDS = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
}
_LAYER = ("model.layers", "blk")
# Dynamic scaling starts only past the model's context, which no request may exceed.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


def find_family(name: object, *, gguf: bool) -> Family:
    known = {(f.gguf_architecture if gguf else f.model_type): f for f in FAMILIES}
    if not isinstance(name, str) or name not in known:
        raise CheckpointError(f"unknown architecture {name!r}; cake serves: {', '.join(known)}")
    return known[name]


def stored_names(family: Family, spec: Spec, *, gguf: bool) -> dict[str, str]:
    names = {name: f"{stored[gguf]}.weight" for name, stored in _ENDS.items()}
    for name in spec.slots():
        slot, _, suffix = name.partition(".")
        stored = f"{family.slots[slot][gguf]}.{suffix or 'weight'}"
        names |= {f"{n}.{name}": f"{_LAYER[gguf]}.{n}.{stored}" for n in range(spec.layers)}
    return names


def read_spec(family: Family, settings: dict[str, Any]) -> Spec:
    """`settings` are a config.json's. transformers fills in the defaults and computes rope."""
    from transformers import AutoConfig

    if quantization := settings.get("quantization_config"):
        raise CheckpointError(f"unsupported quantisation {quantization.get('quant_method')!r}")
    config = AutoConfig.for_model(**(settings | {"model_type": family.model_type}))
    if config.hidden_act != "silu":
        raise CheckpointError(f"unsupported activation {config.hidden_act!r}")
    frequencies, scale = _rope(config)
    if 2 * len(frequencies) != config.head_dim:
        raise CheckpointError("rope over only part of a head is not supported")
    if config.num_attention_heads % config.num_key_value_heads:
        raise CheckpointError("the attention heads do not divide evenly among the key heads")
    return Spec(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        norm_epsilon=config.rms_norm_eps,
        rope_frequencies=frequencies,
        rope_scale=scale,
        rope_interleaved=False,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )


def _rope(config: Any) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_parameters["rope_type"]
    if kind not in _ROPE_TYPES:
        raise CheckpointError(f"unsupported rope type {kind!r}")
    if kind == "default":
        powers = torch.arange(0, config.head_dim, 2) / config.head_dim
        frequencies, scale = 1 / config.rope_parameters["rope_theta"] ** powers, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return tuple(frequencies.tolist()), float(scale)
