"""A transformers config turned into a spec. transformers fills in defaults and computes rope."""

from copy import deepcopy
from dataclasses import asdict, replace
from math import inf
from typing import Any

from pydantic import TypeAdapter

from cake.checkpoint.families import Family, Fields, find_family
from cake.checkpoint.spec import CheckpointError, Rope, Spec

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
# Dynamic scaling starts only past the model's context, which no request may exceed.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")
# Text models with a type of their own that, on text alone, compute as their family does.
_VISION_TEXT = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text")
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "full_attention", "sliding_attention")
_MAY_BE_ZERO = ("num_experts", "num_local_experts", "num_labels")
# Far beyond any real model's. Tables of these lengths are built before any tensor is looked at.
_COUNTS = {
    **dict.fromkeys(("num_hidden_layers", "decoder_sparse_step"), 1024),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), 4096),
    **dict.fromkeys(_MAY_BE_ZERO, 4096),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 4096),
    **dict.fromkeys(("max_position_embeddings", "original_max_position_embeddings"), 1 << 30),
    "hidden_size": 1 << 17,
}
_AMOUNTS = {
    **dict.fromkeys(("rms_norm_eps", "partial_rotary_factor"), 1),
    **dict.fromkeys(("rope_theta", "rope_local_base_freq"), 10**15),
    **dict.fromkeys(("factor", "attention_factor", "low_freq_factor", "high_freq_factor"), 10**6),
    **dict.fromkeys(("query_pre_attn_scalar", "swiglu_limit", "swiglu_alpha"), 10**6),
}


def check_limits(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if name in ("text_config", *_ROPE_KEYS) and value is not None:
            if not isinstance(value, dict):
                raise CheckpointError(f"{name} is {value!r:.40}, but must be a JSON object")
            check_limits(value)
        elif (limit := _COUNTS.get(name) or _AMOUNTS.get(name)) and value is not None:
            positive = type(value) in (int, float) and (value > 0 or name in _MAY_BE_ZERO)
            if not positive or (name in _COUNTS and value % 1):
                kind = "integer" if name in _COUNTS else "number"
                raise CheckpointError(f"{name} is {value!r:.40}, but must be a positive {kind}")
            if value > limit:
                raise CheckpointError(f"{name} is {value}, and cake's limit is {limit}")


def read_spec(settings: dict[str, Any]) -> tuple[Spec, bool]:
    """`settings` are a config.json's. Also returns whether the head is tied to the embedding."""
    family = find_family(settings.get("model_type"), gguf=False)
    check_limits(settings)
    try:
        return _read_spec(family, settings)
    except CheckpointError:
        raise
    except Exception as error:  # transformers raises every type
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise CheckpointError(
            f"its settings do not describe {family.name}: {reason:.400}"
        ) from None


def _read_spec(family: Family, settings: dict[str, Any]) -> tuple[Spec, bool]:
    from transformers import AutoConfig

    text = settings.get("text_config") or {}
    whole = AutoConfig.for_model(**deepcopy(settings))  # which it would change
    config = whole.get_text_config()
    if config.model_type not in _VISION_TEXT:
        family = find_family(config.model_type, gguf=False)
    elif config.model_type.startswith("qwen3"):  # whose code fixes what Qwen3's configs choose
        config.sliding_window, config.norm_topk_prob = None, True
        config.layer_types = ["full_attention"] * config.num_hidden_layers
    fields: Fields = _sizes(config) | {"storage": family.storage}
    if config.model_type == "qwen3_vl_moe_text":
        fields["storage"] = replace(family.storage, experts_transposed=True)
    for part in family.parts:
        fields |= part(config)
    spec = Spec(**fields, **_ropes(family, config, fields["head_size"]))
    spec = TypeAdapter(Spec).validate_python(asdict(spec))  # transformers checks only some types
    return _checked(spec), bool(whole.tie_word_embeddings or text.get("tie_word_embeddings"))


def _sizes(config: Any) -> Fields:
    if getattr(config, "use_bidirectional_attention", 0) or not getattr(config, "is_causal", 1):
        raise CheckpointError("its attention is not causal, so it does not generate text")
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in _ACTIVATIONS:
        raise CheckpointError(f"unsupported activation {activation!r}")
    heads = config.num_attention_heads
    return {
        "kinds": ("full",) * config.num_hidden_layers,
        "hidden": config.hidden_size,
        "intermediate": getattr(config, "intermediate_size", 0),
        "heads": heads,
        "key_heads": config.num_key_value_heads,
        "head_size": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "vocabulary": config.vocab_size,
        "context": _context(config),
        "norm_epsilon": config.rms_norm_eps,
        "activation": _ACTIVATIONS[activation],
    }


def _context(config: Any) -> int:
    """Qwen's way to a longer context is to add YaRN to the config, and change nothing else."""
    rope = config.rope_parameters
    yarn = rope.get("rope_type") == "yarn" and rope.get("factor")
    stretched = yarn * rope["original_max_position_embeddings"] if yarn else 0
    return int(max(config.max_position_embeddings, stretched))


def _checked(spec: Spec) -> Spec:
    if spec.heads % spec.key_heads:
        raise CheckpointError("the attention heads do not divide evenly among the key heads")
    if "recurrent" in spec.kinds and not spec.recurrence:
        raise CheckpointError("unsupported layer type 'linear_attention'")
    if "window" in spec.kinds and (spec.window or 0) < 1:
        raise CheckpointError("it has windowed layers but no sliding_window")
    if spec.window >= spec.context and not spec.window_rope:  # nothing ever leaves the window
        kinds = tuple("full" if kind == "window" else kind for kind in spec.kinds)
        return replace(spec, kinds=kinds, window=0)
    return spec


def _ropes(family: Family, config: Any, head_size: int) -> Fields:
    def rope(layer_type: str | None = None, length: int | None = None) -> Rope:
        found = _rope(config, head_size, layer_type, length)
        if not all(0 <= number < inf for number in (*found.frequencies, found.scale)):
            raise CheckpointError("its rope settings give frequencies that are not finite")
        turned = 2 * len(found.frequencies)
        if turned > head_size or (turned < head_size and not family.partial_rope):
            raise CheckpointError(f"rope over {turned} of a head's {head_size} is not supported")
        return found

    parameters = config.rope_parameters
    if "full_attention" in parameters:
        return {"rope": rope("full_attention"), "window_rope": rope("sliding_attention")}
    if parameters["rope_type"] == "longrope":
        short = parameters["original_max_position_embeddings"], rope()
        return {"rope": rope(length=config.max_position_embeddings), "short_rope": short}
    return {"rope": rope()}


def _rope(config: Any, head_size: int, layer_type: str | None, length: int | None) -> Rope:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in _ROPE_TYPES:
        raise CheckpointError(f"unsupported rope type {kind!r}")
    if kind == "default":
        turned = int(head_size * (parameters.get("partial_rotary_factor") or 1))
        powers = torch.arange(0, turned, 2) / turned
        return Rope(tuple((1 / parameters["rope_theta"] ** powers).tolist()))
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), float(scale))
