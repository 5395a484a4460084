"""Writes the benchmark's two models of random weights, each about 1 GB as Q4_K_M.

    python -m benchmarks --model "$(python -m benchmarks.random_models experts)" \\
        --workloads decode prefill

A model is a transformers folder with SmolLM2's tokenizer, so llama.cpp's converter makes the GGUF
file that both servers run. A token's embedding outweighs what the layers add, so tokens spread
over the experts as a trained model's do, and the answer does not settle on one token.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.peer import download

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMON: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 2048,
    "max_position_embeddings": 32768,
}
# The layers of Qwen3-30B-A3B with fewer experts, and those of Qwen3.5-2B.
MODELS: dict[str, dict[str, Any]] = {
    "experts": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "recurrent": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
}


def _random(settings: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**_COMMON, **settings, eos_token_id=2)
    with torch.device("meta"):  # which skips transformers' own slow initialisation
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.to_empty(device="cpu").requires_grad_(False)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            offset = config.model_type == "qwen3_5_text" and "linear_attn" not in name
            parameter.fill_(0 if offset else 1)
        else:
            spread = 1 if "embed" in name else 0.3 * parameter.shape[-1] ** -0.5
            parameter.copy_(torch.randn(parameter.shape) * spread)
    return model


def write(settings: dict[str, Any], folder: Path) -> None:
    draft = folder.with_suffix(".part")
    shutil.rmtree(draft, ignore_errors=True)
    _random(settings).save_pretrained(draft, max_shard_size="1GB")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(download(_TOKENIZER) / name, draft / name)
    draft.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.random_models")
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/cake-bench")
    options = parser.parse_args()
    folder = options.folder / f"random-{options.model}"
    if not folder.exists():
        write(MODELS[options.model], folder)
    print(folder)


if __name__ == "__main__":
    main()
