"""A tiny random model of each family, and a harness that compares a back end with transformers.

Every case has windows, several pages and a second sequence in play, and sizes that are no
multiple of anything convenient. To run a family on a back end:

    model = random_model("gemma3")
    assert worst_error(model, save_bare(model, folder), catalog, ops) < 1e-5
"""

import copy
from itertools import pairwise

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models

from cake.checkpoint.catalog import open_checkpoint
from cake.kernels.backend import PAGE
from cake.model.stage import Stage
from cake.model.weights import Weights
from cake.wire.stages import Span

SIZES = {
    "vocab_size": 333,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOW = {"sliding_window": 21}
SHORT = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2}
_DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}


def longrope(pairs, original=64):
    """With `original` below a prompt's length, transformers too uses the long table."""
    return {
        "original_max_position_embeddings": original,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.75,
            "short_factor": [1 + pair / 10 for pair in range(pairs)],
            "long_factor": [1.0 + pair for pair in range(pairs)],
        },
    }


# Each family's settings beyond SIZES.
CASES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "smollm3": {},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 2} | WINDOW,
    "qwen3": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "yarn"} | SHORT},
    "mistral": WINDOW,
    "phi3": {"hidden_size": 64} | WINDOW | longrope(6),
    "gemma3": {"num_hidden_layers": 6, "query_pre_attn_scalar": 24, "rope_parameters": _GEMMA_ROPES}
    | WINDOW,
    "olmo2": {},
    "exaone4": WINDOW,
    "mixtral": _EXPERTS,
    "qwen3_moe": {"moe_intermediate_size": 40, "mlp_only_layers": [1]} | _EXPERTS,
    "gpt_oss": {"swiglu_limit": 2.0} | WINDOW | _EXPERTS,
    "qwen3_5": _DELTA,
    "qwen3_5_moe": {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 56}
    | _DELTA
    | _EXPERTS,
}


def text_config(family, **changes):
    nested = family in ("gemma3", "qwen3_5", "qwen3_5_moe")
    settings = copy.deepcopy(SIZES | CASES[family] | changes)
    return transformers.AutoConfig.for_model(family + "_text" * nested, **settings)


def randomise(model, seed=0):
    """Gains and biases too, which start as ones and zeros and would then hide a mix-up."""
    torch.manual_seed(seed)
    offset = "gemma3" in model.config.model_type or "qwen3_5" in model.config.model_type
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        gain = "norm" in name and (not offset or "linear_attn" in name)
        wide = parameter.dim() > 1 and "conv" not in name and "bias" not in name
        parameter.normal_(float(gain), 1.4 / parameter.shape[-1] ** 0.5 if wide else 0.3)
    return model


def random_model(family, seed=0, **changes):
    config = text_config(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomise(model, seed)


def save_bare(model, folder, **options):
    """With a tokenizer of one word, which is quick to read."""
    model.save_pretrained(folder, **options)
    Tokenizer(models.WordLevel({"a": 0}, "a")).save(str(folder / "tokenizer.json"))
    return folder


def load_stages(checkpoint, ops, cuts, pages=8, rows=99):
    spec = checkpoint.spec
    return [
        Stage(
            ops, spec, layers, Weights(ops, checkpoint.needed(layers), int), pages, rows, pages, 4
        )
        for layers in (range(*ends) for ends in pairwise([0, *cuts, spec.layers]))
    ]


def _span(spec, sequence, step, start, end):
    """Pages are out of order, those behind the window are gone, and the state changes slots."""
    pages = [(5, 0, 3), (7, 1, 2)][sequence]
    gone = max(0, start - spec.window + 1) // PAGE
    window_pages = (6,) * gone + [(2, 7, 4), (0, 3, 1)][sequence][gone:]
    state_from, state = (2 * sequence + (step + later) // 2 % 2 for later in (0, 1))
    return Span(
        start, end - start, pages, window_pages=window_pages, state_from=state_from, state=state
    )


CHUNKED = [(40, 3), (41, 70), (42, 71), (89, 72), (90, 90)]  # where each step leaves two sequences
WHOLE = [(90, 0)]


def worst_error(model, path, catalog, ops, cuts=(1,), steps=CHUNKED, quantize=None):
    """The largest relative error of a step's logits. Later stages start at the layers `cuts`."""
    checkpoint, _ = open_checkpoint(str(path), catalog, lambda *progress: None, quantize)
    spec, stages = checkpoint.spec, load_stages(checkpoint, ops, cuts)
    tokens = np.random.default_rng(0).integers(0, min(spec.vocabulary, 300), (2, 90))
    expected, errors = model(torch.tensor(tokens)).logits.numpy(), []
    for step, ends in enumerate(pairwise([(0, 0), *steps])):
        runs = [(n, a, z) for n, (a, z) in enumerate(zip(*ends, strict=True)) if a < z]
        spans = [_span(spec, n, step, a, z) for n, a, z in runs]
        rows = [(n, position) for n, a, z in runs for position in range(a, z)]
        values = np.array([tokens[row] for row in rows])
        for stage in stages:
            values = stage.forward(values, spans, range(len(rows)))
        wanted = np.array([expected[row] for row in rows])
        errors.append(np.linalg.norm(values - wanted) / np.linalg.norm(wanted))
    return np.max(errors)  # which, unlike max, keeps a NaN
