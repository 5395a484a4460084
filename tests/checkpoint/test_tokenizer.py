"""Tokenizers built from GGUF metadata. `python -m benchmarks.texts` checks real vocabularies."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from cake.checkpoint.gguf_tokenizer import write_tokenizer
from cake.checkpoint.spec import CheckpointError
from cake.text.chat import Chat, Turn
from cake.text.prompts import Prompts

WORDS = ["the", "  ", " ", "\n", "\t", "1234", "'s", "é", "語", "🍰", "def", "_", "(", ".", "ss"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=12).map("".join)


def fields(**own):
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """A SentencePiece model, set up as Llama 2's was, and what cake makes of its vocabulary."""
    model, folder = io.BytesIO(), tmp_path_factory.mktemp("pieces")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(json.decoder.__file__).read_text().splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    own = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(own))
    types = [2, 3, 3, *(6 if own.is_byte(index) else 1 for index in ids[3:])]
    tokens, scores = [*map(own.id_to_piece, ids)], [*map(own.get_score, ids)]
    template = {"tokenizer.chat_template": "{{ bos_token + messages[0].content + eos_token }}"}
    vocabulary = fields(model="llama", tokens=tokens, scores=scores, token_type=types)
    assert write_tokenizer(vocabulary | template, folder) == (2,)
    return own, Prompts(folder)


@given(TEXTS)
def test_sentence_pieces(pieces, text):
    own, prompts = pieces
    assert prompts.text(text) == [1, *own.encode(text)]
    assert prompts.decoder.decode(prompts.text(text)) == text
    sly = f"{text}</s>{text}"
    assert prompts.chat(Chat([Turn("user", sly)])).ids == [1, *own.encode(sly), 2]


@pytest.fixture(scope="module")
def pairs(smol, tmp_path_factory):
    source, folder = (
        json.loads((smol / "tokenizer.json").read_bytes()),
        tmp_path_factory.mktemp("b"),
    )
    vocabulary, merges = source["model"]["vocab"], source["model"]["merges"]
    tokens, types = sorted(vocabulary, key=vocabulary.get), [3] * 17 + [1] * (len(vocabulary) - 17)
    given = fields(model="gpt2", pre="smollm", tokens=tokens, merges=merges, token_type=types)
    assert write_tokenizer(given, folder) == (0, 2)
    return Tokenizer.from_file(str(smol / "tokenizer.json")), Prompts(folder)


@given(TEXTS)
def test_byte_pairs(pairs, text):
    own, prompts = pairs
    assert prompts.text(f"{text}<|im_end|>{text}") == own.encode(f"{text}<|im_end|>{text}").ids


@pytest.mark.parametrize(
    ("tokens", "stops"),
    [(["a", "<|end|>", "", ""], (1,)), (["a", "<|end|>", "<|call|>", "<|return|>"], (2, 3))],
)
def test_harmonys_end_of_a_message_does_not_stop_an_answer(tmp_path, tokens, stops):
    own = fields(model="gpt2", pre="gpt-4o", tokens=tokens, merges=[], token_type=[1, 3, 3, 3])
    assert write_tokenizer(own, tmp_path) == stops


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"model": "gpt2", "pre": "viking"}, "pre-tokenizer 'viking'"),
        ({"model": "gpt2"}, "pre-tokenizer 'default'"),
        ({"model": "bert"}, "tokenizer 'bert'"),
        ({"model": "llama", "tokens": ["a"]}, "lacks tokenizer.ggml.scores"),
    ],
)
def test_what_is_not_known_is_refused_by_name(tmp_path, own, words):
    with pytest.raises(CheckpointError, match=words):
        write_tokenizer(fields(**own), tmp_path)
