"""Tiny random Llama models, saved by transformers and by the gguf package."""

import json
import shutil

import gguf
import numpy as np
import torch
import transformers

from tests.weights import random_bytes

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152


def tiny_model(seed=0, **changes):
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 4, "head_dim": 12}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = transformers.LlamaConfig(**({"vocab_size": VOCABULARY} | sizes | heads | changes))
    torch.manual_seed(seed)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 0.2)
    return model


def save(model, folder, smol, **options):
    """With SmolLM2's tokenizer and chat template."""
    model.save_pretrained(folder, **options)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol / name, folder / name)
    return folder


def save_gguf(path, smol, kinds, architecture="llama", vocabulary=600):
    """Write random blocks of `kinds`, and return a transformers model of their exact values."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
    model = tiny_model(vocab_size=vocabulary, **sizes)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(2)
    writer.add_context_length(512)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(512)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(model.config.rms_norm_eps)
    _add_tokenizer(writer, smol, vocabulary)
    rng, names = np.random.default_rng(0), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for index, (name, parameter) in enumerate(model.named_parameters()):
        kind = kinds[index % len(kinds)] if parameter.dim() == 2 else "F32"
        data, ggml_type = parameter.numpy(), gguf.GGMLQuantizationType[kind]
        if parameter.dim() == 2:
            data = random_bytes(rng, kind, *parameter.shape, size=0.05)
            values = gguf.dequantize(data, ggml_type)
            if "q_proj" in name or "k_proj" in name:  # GGUF keeps rope's pairs side by side
                values = values.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(values.shape)
            parameter.copy_(torch.tensor(values))
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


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
