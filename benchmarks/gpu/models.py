"""Llama-shaped GGUF files of random weights, with a tokenizer of their own."""

from dataclasses import dataclass
from itertools import count, islice, product
from math import prod
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from cake.kernels.formats import LAYOUTS, Array

CONTEXT = 8192
_SPREAD = 0.02  # of the weights, as at the start of training


@dataclass(frozen=True)
class Shape:
    """Llama 3 8B's by default."""

    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256

    @property
    def keys(self) -> int:
        return self.hidden // self.heads * self.key_heads

    def layer(self) -> dict[str, tuple[int, int]]:
        square, keys = (self.hidden, self.hidden), (self.keys, self.hidden)
        wide = (self.intermediate, self.hidden)
        attention = {"attn_q": square, "attn_k": keys, "attn_v": keys, "attn_output": square}
        return attention | {"ffn_gate": wide, "ffn_up": wide, "ffn_down": wide[::-1]}

    @property
    def layer_weights(self) -> int:
        return sum(prod(shape) for shape in self.layer().values())

    def prefill_operations(self, tokens: int) -> int:
        return 2 * self.layers * tokens * (self.layer_weights + self.hidden * tokens)


def _blocks(kind: str, weights: int) -> Array:
    """Random stored blocks as [block, byte], with scales that give the usual spread."""
    rng, ggml_type = np.random.default_rng(0), gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[ggml_type]
    some = min(weights, 1 << 24) // block
    if kind in LAYOUTS:
        data = rng.integers(0, 256, (some, size), np.uint8)
        scales = data.reshape(-1).view(LAYOUTS[kind].record)["scales"]
        scales[:] = rng.choice([-1, 1], scales.shape)
        scales *= _SPREAD / gguf.dequantize(data[:64], ggml_type).std()
    else:
        data = gguf.quantize(rng.standard_normal((some, 1), np.float32) * _SPREAD, ggml_type)
    return np.resize(data, (weights // block, size))


def _kind(mix: str, name: str, layer: int) -> str:
    """Q4_K_M keeps the head, and half of the layers' value and down matrices, in six bits."""
    if mix != "Q4_K_M":
        return mix
    return "Q6_K" if name == "output" or (name in ("attn_v", "ffn_down") and layer % 2) else "Q4_K"


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    words = ("".join(word) for n in count(2) for word in product(ascii_lowercase, repeat=n))
    tokens = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, *islice(words, size - len(tokens))])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (size - 1))
    writer.add_token_merges(["a a"])
    writer.add_eos_token_id(0)


def write(path: Path, shape: Shape, mix: str) -> int:
    """Returns the bytes of weights that one token reads."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_tokenizer(writer, shape.vocabulary)
    table, gain = (shape.vocabulary, shape.hidden), np.ones(shape.hidden, np.float32)
    matrices = [(name, table, _kind(mix, name, 0)) for name in ("token_embd", "output")]
    writer.add_tensor("output_norm.weight", gain)
    for n in range(shape.layers):
        writer.add_tensor(f"blk.{n}.attn_norm.weight", gain)
        writer.add_tensor(f"blk.{n}.ffn_norm.weight", gain)
        matrices += [(f"blk.{n}.{m}", size, _kind(mix, m, n)) for m, size in shape.layer().items()]
    most = max(prod(size) for _, size, _ in matrices) + 256 * len(matrices)
    pools, read = {kind: _blocks(kind, most) for kind in {kind for _, _, kind in matrices}}, 0
    for index, (name, size, kind) in enumerate(matrices):
        ggml_type = gguf.GGMLQuantizationType[kind]
        # Each starts elsewhere in the pool, since equal tensors would be sent and held only once.
        data = pools[kind][index:][: prod(size) // gguf.GGML_QUANT_SIZES[ggml_type][0]]
        writer.add_tensor(f"{name}.weight", data.reshape(size[0], -1), raw_dtype=ggml_type)
        read += data.nbytes * (name != "token_embd")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    # The workloads want one, though the prompts here are random ids.
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(path.parent / "tokenizer.json"))
    return read
