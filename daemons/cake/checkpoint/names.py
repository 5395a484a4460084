"""Matching a checkpoint's tensors to a spec. Nothing may be missing, left over or misshapen."""

from collections.abc import Iterator
from dataclasses import replace

from cake.checkpoint import compressed
from cake.checkpoint.spec import (
    DENSE_KINDS,
    JOINS,
    CheckpointError,
    Shape,
    Spec,
    Tensor,
    is_matrix,
    layer_of,
)

# Each slot's names in safetensors and in GGUF. A space separates the names that are in use, and
# "#" is an expert's number. ".weight" follows, unless a name ends in "!".
_ENDS = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
}
_LAYER = ("model.layers", "blk")
_SLOTS = {
    "before_attention": ("input_layernorm", "attn_norm"),
    "after_attention": ("post_attention_layernorm", "post_attention_norm"),
    "before_mlp": ("pre_feedforward_layernorm", "ffn_norm"),
    "between": ("post_attention_layernorm", "ffn_norm post_attention_norm"),
    "after_mlp": ("post_feedforward_layernorm", "post_ffw_norm"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "qkv": ("self_attn.qkv_proj", "attn_qkv"),
    "output": ("self_attn.o_proj", "attn_output"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "sinks": ("self_attn.sinks!", "attn_sinks"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "gate_up": ("mlp.gate_up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "router": ("mlp.gate mlp.router block_sparse_moe.gate", "ffn_gate_inp"),
    "experts.gate": ("mlp.experts.gate_proj!", "ffn_gate_exps"),
    "experts.up": ("mlp.experts.up_proj!", "ffn_up_exps"),
    "experts.gate_up": ("mlp.experts.gate_up_proj!", "ffn_gate_up_exps"),
    "experts.down": ("mlp.experts.down_proj!", "ffn_down_exps"),
    "experts.gate.#": ("mlp.experts.#.gate_proj block_sparse_moe.experts.#.w1", "ffn_gate.#"),
    "experts.up.#": ("mlp.experts.#.up_proj block_sparse_moe.experts.#.w3", "ffn_up.#"),
    "experts.down.#": ("mlp.experts.#.down_proj block_sparse_moe.experts.#.w2", "ffn_down.#"),
    "shared.gate": ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    "shared.up": ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    "shared.down": ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    "shared.score": ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    "delta.qkv": ("linear_attn.in_proj_qkv", "attn_qkv"),
    "delta.z": ("linear_attn.in_proj_z", "attn_gate"),
    "delta.qkv_z": ("", "attn_qkv_gate"),
    "delta.beta": ("linear_attn.in_proj_b", "ssm_beta"),
    "delta.step": ("linear_attn.in_proj_a", "ssm_alpha"),
    "delta.beta_step": ("", "ssm_beta_alpha"),
    "delta.convolution": ("linear_attn.conv1d", "ssm_conv1d"),
    "delta.rate": ("linear_attn.A_log!", "ssm_a!"),
    "delta.step_bias": ("linear_attn.dt_bias!", "ssm_dt.bias!"),
    "delta.norm": ("linear_attn.norm", "ssm_norm"),
    "delta.output": ("linear_attn.out_proj", "ssm_out"),
}


def match(
    spec: Spec, stored: dict[str, Tensor], *, gguf: bool, tied: bool
) -> tuple[Spec, dict[str, Tensor]]:
    """The spec with the arrangement that was found, and the tensors under our names."""
    spec = _arranged(spec, stored, gguf)
    tensors, unused = {}, set(stored)
    for name, shape in _expected(spec):
        choices = list(_stored_names(spec, name, gguf))
        if name == "head" and tied:
            choices += _stored_names(spec, "embedding", gguf)
        elif name == "embedding" and tied and not gguf:  # either of the two may have been saved
            choices += _stored_names(spec, "head", gguf)
        theirs = next((choice for choice in choices if choice in stored), None)
        if theirs is None:
            raise CheckpointError(f"tensor {choices[0]} is missing")
        tensors[name] = _fitted(spec, name, shape, theirs, stored[theirs])
        parts = [part for part in compressed.PARTS if theirs + part in stored]
        tensors |= {name + part: stored[theirs + part] for part in parts}
        unused -= {theirs + part for part in ("", *parts)}
    if unused:
        raise CheckpointError(f"tensor {min(unused)} is not part of this architecture")
    return spec, tensors


def stored_biases(spec: Spec) -> set[str]:
    """Their names in safetensors."""
    ours = (name for name, _ in _expected(spec) if name.endswith(".bias"))
    return {theirs for name in ours for theirs in _stored_names(spec, name, gguf=False)}


def _expected(spec: Spec) -> Iterator[tuple[str, Shape]]:
    """A layer at a time, since wrong settings can call for millions."""
    for layer in range(spec.layers):
        yield from spec.shapes(range(layer, layer + 1)).items()


def _stored_names(spec: Spec, name: str, gguf: bool) -> Iterator[str]:
    if name in _ENDS:
        yield f"{_ENDS[name][gguf]}.weight"
        return
    slot, bias = name.partition(".")[2].removesuffix(".bias"), name.endswith(".bias")
    stem, _, expert = slot.rpartition(".")
    if expert.isdigit():
        slot = f"{stem}.#"
    elif slot == "before_mlp" and not spec.norms_after:
        slot = "between"
    for stored in _SLOTS[slot][gguf].replace("#", expert).split():
        suffixes = ("", "_bias") if stored.endswith("!") else (".weight", ".bias")
        yield f"{_LAYER[gguf]}.{layer_of(name)}.{stored.rstrip('!')}{suffixes[bias]}"


def _arranged(spec: Spec, stored: dict[str, Tensor], gguf: bool) -> Spec:
    """Each choice is read off the first layer that has the slot."""
    first = {slot: n for n in reversed(range(spec.layers)) for slot in spec.parts(n)}

    def present(slot: str, like: str) -> bool:
        names = _stored_names(spec, f"{first[like]}.{slot}", gguf) if like in first else ()
        return any(name in stored for name in names)

    joined = [j for j, (part, *_) in JOINS.items() if present(j, part) and not present(part, part)]
    apart = present("experts.down.0", "experts.down")
    transposed = spec.storage.experts_transposed and not apart
    if transposed and not spec.storage.experts_alternate:  # Qwen3-VL's are saved both ways
        layer = first["experts.down"]
        down = stored.get(next(_stored_names(spec, f"{layer}.experts.down", gguf)))
        transposed = not down or down.shape != spec.parts(layer)["experts.down"]
    found = {"joined": tuple(joined), "experts_apart": apart, "experts_transposed": transposed}
    return replace(spec, storage=replace(spec.storage, **found))  # type: ignore[arg-type]


def _fitted(spec: Spec, name: str, shape: Shape, theirs: str, tensor: Tensor) -> Tensor:
    transposed = spec.storage.transposes(name, shape, tensor.kind)
    expected = (shape[0], shape[2], shape[1]) if transposed else shape
    if [n for n in tensor.shape if n != 1] != [n for n in expected if n != 1]:
        raise CheckpointError(f"tensor {theirs} has shape {tensor.shape}, expected {expected}")
    tensor = replace(tensor, shape=shape, transposed=transposed)
    if not (compressed.readable(tensor) if is_matrix(name, shape) else tensor.kind in DENSE_KINDS):
        raise CheckpointError(f"tensor {theirs} has unsupported type {tensor.kind}")
    return tensor
