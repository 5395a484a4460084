"""Tiny random Llama models, saved by transformers and by the gguf package."""

import shutil
from itertools import cycle

import numpy as np
import torch
import transformers

from tests.ggufs import write_gguf
from tests.weights import decoded, random_bytes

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


def save_gguf(path, smol, kinds, architecture=None, vocabulary=600, **options):
    """Write random blocks of `kinds`, and return a transformers model of their exact values."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
    model = tiny_model(vocab_size=vocabulary, **sizes)
    rng, blocks = np.random.default_rng(0), {}
    matrices = [(name, value) for name, value in model.named_parameters() if value.dim() == 2]
    for (name, parameter), kind in zip(matrices, cycle(kinds), strict=False):
        blocks[name] = kind, random_bytes(rng, kind, *parameter.shape, size=0.05)
        parameter.copy_(torch.tensor(decoded(*blocks[name])))
    write_gguf(model, path, smol, architecture=architecture, blocks=blocks, **options)
    return model
