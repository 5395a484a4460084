"""The soak's two models, what it asks them, and their answers while nothing disturbs them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from string import ascii_lowercase

import httpx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, logging

from tests.families import random_model
from tests.soak.checks import texts_of

MODELS = {"recurrent": "qwen3_5", "windowed": "gemma3"}  # only the second can take drafts
_VOCABULARY = 257  # the bytes, and an end
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 9}
_STYLES = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.3},
    {"temperature": 1, "n": 2},
    {"temperature": 0, "presence_penalty": 1, "stop": ["e", "q"]},
]


@dataclass
class Question:
    path: str
    body: dict
    answer: list[str] | None = None  # the text of each choice


def save_model(family, folder, layers=8):
    """Its tokens are bytes, so that it needs no download, and mostly letters, which can be read."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    sizes = {
        "vocab_size": _VOCABULARY,
        "num_hidden_layers": layers,
        "eos_token_id": _VOCABULARY - 1,
    }
    model = random_model(family, tie_word_embeddings=False, **sizes)
    model.lm_head.weight[[id for id, token in enumerate(tokens) if token in ascii_lowercase]] *= 4
    logging.disable_progress_bar()
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=tokens[-1], chat_template=_TEMPLATE
    ).save_pretrained(folder)
    return folder


def make_questions(rng, count):
    """Short and long, plain and chat, and half of them with a beginning that others share."""

    def words(length):
        return "".join(rng.choices(f"{ascii_lowercase}     é", k=length))

    beginnings, questions = ["", "", words(40), words(100)], []
    for number in range(count):
        text = rng.choice(beginnings) + words(rng.choice([1, 5, 20, 40, 130]))
        body = {"model": rng.choice(list(MODELS)), "seed": number, **rng.choice(_STYLES)}
        body |= {"max_tokens": rng.choice([1, 8, 24, 40, 72]), "ignore_eos": True}
        if rng.random() < 0.5:
            questions.append(Question("/v1/completions", body | {"prompt": text}))
            continue
        if rng.random() < 0.3 and "stop" not in body:
            shape = {"type": "json_schema", "json_schema": {"name": "c", "schema": _SCHEMA}}
            body |= {"response_format": shape, "ignore_eos": False}
        body["messages"] = [{"role": "user", "content": text}]
        questions.append(Question("/v1/chat/completions", body))
    return questions


def answered(questions, url, home, rng):
    """Those whose answers survive a nudge to the logits either way.

    Rounding depends on what else is in a step, so it could decide a nearer tie differently.
    """
    nudge = [rng.uniform(-1e-3, 1e-3) for _ in range(_VOCABULARY)]

    def ask(question, sign):
        bias = {token: sign * value for token, value in enumerate(nudge) if sign}
        with home.entered():
            body = question.body | {"logit_bias": bias}
            response = client.post(url + question.path, json=body)
        assert response.status_code == 200, response.text
        return texts_of(response.json())

    def is_firm(question):
        question.answer = ask(question, 0)
        return ask(question, 1) == ask(question, -1) == question.answer

    with httpx.Client(timeout=300, trust_env=False) as client, ThreadPoolExecutor(16) as pool:
        return [q for q, firm in zip(questions, pool.map(is_firm, questions), strict=True) if firm]
