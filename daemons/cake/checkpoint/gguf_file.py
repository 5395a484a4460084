"""Reads a GGUF file, with its own tokenizer and chat template."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf

from cake.checkpoint.families import find_family, read_spec, stored_names
from cake.checkpoint.spec import CheckpointError, Contents, Spec, Tensor

# config.json's names for GGUF's keys.
_REQUIRED = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rope_theta": "rope.freq_base",
}
_ROPE_DIVISORS = "rope_freqs.weight"
# Vocabularies that split digits apart first, which transformers' conversion leaves out.
_SINGLE_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
# Many files name only one of their stop tokens, so these are recognised by their text.
_ENDS_OF_TURN = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


def read_gguf(path: Path, tokenizer_folder: Path) -> Contents:
    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError) as error:
        raise CheckpointError(f"{path} is truncated, damaged or not GGUF: {error}") from None
    fields = {name: field.contents() for name, field in reader.fields.items()}
    if fields.get("split.count", 1) > 1:
        raise CheckpointError(f"{path} is one part of a split GGUF, which is not supported")
    family = find_family(fields.get("general.architecture"), gguf=True)
    tensors = {
        t.name: Tensor(
            t.tensor_type.name, tuple(t.shape.tolist()[::-1]), str(path), t.data_offset, t.n_bytes
        )
        for t in reader.tensors
    }
    prefix = family.gguf_architecture + "."
    own = {name.removeprefix(prefix): value for name, value in fields.items()}
    spec = _with_gguf_rope(read_spec(family, _settings(own, tensors)), own, reader)
    tensors.pop(_ROPE_DIVISORS, None)
    names = stored_names(family, spec, gguf=True)
    if names["head"] not in tensors:
        names["head"] = names["embedding"]
    return Contents(spec, tensors, names, _convert_tokenizer(path, fields, tokenizer_folder), {})


def _settings(fields: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    if missing := [
        key for key in (*_REQUIRED.values(), "tokenizer.ggml.tokens") if key not in fields
    ]:
        raise CheckpointError(f"the GGUF metadata lacks {missing[0]}")
    if fields.get("expert_count"):
        raise CheckpointError("mixtures of experts are not supported")
    settings = {name: fields[key] for name, key in (_REQUIRED | _OPTIONAL).items() if key in fields}
    factor = fields.get("rope.scaling.factor") or fields.get("rope.scale_linear")
    scaling = fields.get("rope.scaling.type", "linear" if factor else "none")
    if scaling not in ("none", "linear"):
        raise CheckpointError(f"unsupported rope type {scaling!r}")
    if scaling == "linear" and factor:
        settings["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    return settings | {
        "vocab_size": len(fields["tokenizer.ggml.tokens"]),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _with_gguf_rope(spec: Spec, fields: dict[str, Any], reader: gguf.GGUFReader) -> Spec:
    """GGUF orders q and k so that rope's pairs are adjacent, and stores llama3's scaling."""
    if fields.get("rope.dimension_count", spec.head_size) != spec.head_size:
        raise CheckpointError("rope over only part of a head is not supported")
    frequencies = spec.rope_frequencies
    for tensor in reader.tensors:
        if tensor.name == _ROPE_DIVISORS:
            frequencies = tuple(
                f / d for f, d in zip(frequencies, tensor.data.tolist(), strict=True)
            )
    return replace(spec, rope_frequencies=frequencies, rope_interleaved=True)


def _convert_tokenizer(path: Path, fields: dict[str, Any], target: Path) -> tuple[int, ...]:
    """Save the file's tokenizer in transformers' layout, and return its stop ids."""
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    with TemporaryDirectory() as alone:  # or a neighbouring tokenizer.json would be preferred
        (Path(alone) / "model.gguf").symlink_to(path)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(alone, gguf_file="model.gguf")
    if fields.get("tokenizer.ggml.pre") in _SINGLE_DIGITS:
        backend, digits = tokenizer.backend_tokenizer, pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    tokenizer.save_pretrained(target)
    named = {fields.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")}
    special = tokenizer.added_tokens_decoder.items()
    ends = {index for index, token in special if token.content in _ENDS_OF_TURN}
    return tuple(sorted(index for index in named | ends if index is not None))
