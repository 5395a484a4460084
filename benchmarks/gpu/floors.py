"""What a device can do at best, and what transformers gets from it."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.gpu.models import CONTEXT, Shape


def _seconds(work: Callable[[], torch.Tensor], repeats: int = 1) -> float:
    """Reading a number of the result waits for the device."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.view(-1)[0].item()
        times.append((time.perf_counter() - start) / repeats)
    return median(times[1:])


def bandwidth(device: str, size: int = 1 << 30) -> float:
    """Bytes a second, counting those read and those written."""
    source, target = (torch.zeros(size, dtype=torch.uint8, device=device) for _ in range(2))
    return 2 * size / _seconds(lambda: target.copy_(source), 20)


def matrix_rate(device: str, dtype: torch.dtype, size: int = 8192) -> float:
    """Operations a second. Zeros would draw less power, and so run faster than real weights."""
    a, b = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(2))
    return 2 * size**3 / _seconds(lambda: a @ b, 10)


def transformers_decoding(device: str, dtype: torch.dtype, shape: Shape, tokens: int = 48) -> float:
    """Tokens a second from `generate`, after the first."""
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        max_position_embeddings=CONTEXT,
        eos_token_id=None,
    )
    make: Callable[..., Any] = transformers.AutoModelForCausalLM.from_config
    with torch.device(device):
        model = make(config, dtype=dtype).eval()
        prompt = torch.arange(32)[None]

    def seconds(count: int) -> float:
        return _seconds(lambda: model.generate(prompt, max_new_tokens=count, do_sample=False))

    return tokens / (seconds(tokens + 1) - seconds(1))
