"""Windows, experts and recurrent layers through real processes, against transformers."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.daemons import Site, eventually
from tests.families import random_model
from tests.models import VOCABULARY, save

TOKENS = 10


@pytest.fixture(scope="module")
def workers():
    with Site() as site:
        yield site, [site.worker(name) for name in "ab"]


def greedy(model, prompt):
    """The answer's ids and log-probabilities, each from a whole forward pass."""
    ids, scores = list(prompt), []
    for _ in range(TOKENS):
        logits = model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1]
        ids.append(int(logits.argmax()))
        scores.append(float(logits.log_softmax(0).max()))
    return ids[len(prompt) :], scores


def check(master, model, prompt):
    """Returns the answer, and how much of the prompt was cached."""
    ids, scores = greedy(model, prompt)
    options = {"max_tokens": TOKENS, "temperature": 0, "logprobs": 0}
    result = master.client.completions.create(
        model="m", prompt=prompt, extra_body={"ignore_eos": True}, **options
    )
    assert result.choices[0].logprobs.token_logprobs == pytest.approx(scores, abs=1e-3)
    return ids, result.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "qwen3_5_moe"])
def test_conversations_across_two_workers_reuse_their_first_turn(family, workers, smol, tmp_path):
    (site, pair), rng = workers, np.random.default_rng(0)
    model = random_model(family, vocab_size=VOCABULARY)
    options = ["--dtype=float32", "--no-local-worker", "--strategy=proportional"]
    master = site.master(save(model, tmp_path, smol), *options, workers=pair, name=family)

    def converse(first, more):
        answer, cached = check(master, model, first)
        assert cached == 0
        _, cached = check(master, model, first + answer + more)
        assert len(first) - 32 < cached <= len(first) + TOKENS

    try:
        eventually(lambda: not master.status()["problem"], seconds=300)  # kernels may compile
        assert len(master.model()["stages"]) == 2
        firsts = [rng.integers(17, VOCABULARY, length).tolist() for length in (150, 70, 97)]
        with ThreadPoolExecutor(len(firsts)) as pool:
            list(pool.map(converse, firsts, rng.integers(17, VOCABULARY, (3, 40)).tolist()))
    finally:
        master.stop()


@pytest.mark.skipif(not os.environ.get("TEST_LARGE_MODELS"), reason="downloads 6 GB")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("options", [[], ["--quantize=q4_0"]], ids=["bf16", "q4_0"])
def test_smollm3_answers_across_two_workers(site, options):
    options = [*options, "--context=1024", "--no-local-worker", "--strategy=proportional"]
    pair = [site.worker(name) for name in "ab"]
    master = site.master("HuggingFaceTB/SmolLM3-3B", *options, workers=pair)
    eventually(lambda: not master.status()["problem"], seconds=1500)
    assert len(master.model()["stages"]) == 2
    for question, answer in [("the capital of Japan", "Tokyo"), ("17 + 25", "42")]:
        messages = [
            {"role": "system", "content": "/no_think /system_override Answer in one word."},
            {"role": "user", "content": f"What is {question}?"},
        ]
        result = master.client.chat.completions.create(
            model="m", messages=messages, temperature=0, max_tokens=16
        )
        assert answer in result.choices[0].message.content
        assert result.choices[0].finish_reason == "stop"
