"""Builds a GGUF file's tokenizer and chat template, to tokenise as llama.cpp does.

GGUF only names how text is split before merging, so a name that is not known here is refused.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from cake.checkpoint.spec import CheckpointError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_QWEN2 = _CL100K.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s", r"[^\s\p{M}")
_O200K = rf"{_CASED}{_ENDINGS}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_TEKKEN = _O200K.replace(f"{_ENDINGS}?", "").replace("{1,3}", "")
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

# These look a word up whole before they merge, and start a prompt with the BOS token.
_WHOLE_WORDS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), (_CL100K,)),
    **dict.fromkeys(("tekken", "pixtral"), (_TEKKEN,)),
}
# Each pattern splits what the one before it left.
_SPLITS: dict[str, tuple[str, ...]] = {
    **_WHOLE_WORDS,
    **dict.fromkeys(("dbrx", "smaug-bpe"), (_CL100K,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), (_QWEN2,)),
    **dict.fromkeys(("gpt-2", "olmo", "mpt", "exaone4"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("codeshell", "exaone", "minerva-7b"), (r"\p{N}", _GPT2)),
    "qwen35": (_QWEN35,),
    "gpt-4o": (_O200K,),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"),
}
# Many files name only one of their stop tokens, so these are recognised by their text.
_ENDS_OF_TURN = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<|return|>", "<|call|>", "[|endofturn|]"),
}
_LISTS: dict[str, Any] = {"tokens": str, "merges": str, "token_type": int, "scores": int | float}

Fields = dict[str, Any]


def check_tokenizer(fields: Fields) -> None:
    """Needs only the header, so a download can be refused before it starts."""
    kind, splitter = fields.get("tokenizer.ggml.model"), fields.get("tokenizer.ggml.pre")
    if kind not in ("llama", "gpt2"):
        raise CheckpointError(f"unsupported tokenizer {kind!r}; cake reads 'llama' and 'gpt2'")
    if kind == "gpt2" and str(splitter) not in _SPLITS:
        raise CheckpointError(
            f"unsupported pre-tokenizer {splitter or 'default'!r}; "
            f"cake knows {', '.join(sorted(_SPLITS))}"
        )
    for key in ("tokens", "merges" if kind == "gpt2" else "scores"):
        if f"tokenizer.ggml.{key}" not in fields:
            raise CheckpointError(f"the GGUF metadata lacks tokenizer.ggml.{key}")
    for key, item in _LISTS.items():
        if (values := fields.get(name := f"tokenizer.ggml.{key}")) is None:
            continue
        if type(values) is not list or (values and not isinstance(values[0], item)):
            raise CheckpointError(f"{name} in the GGUF metadata has the wrong type")
        if key != "merges" and len(values) != len(fields["tokenizer.ggml.tokens"]):
            raise CheckpointError(f"{name} in the GGUF metadata has the wrong length")


def write_tokenizer(fields: Fields, folder: Path) -> tuple[int, ...]:
    """Save it in transformers' layout, and return its stop ids."""
    check_tokenizer(fields)
    own = {name.removeprefix("tokenizer.ggml."): value for name, value in fields.items()}
    texts = _distinct(own["tokens"])
    types: list[int] = own.get("token_type") or [_NORMAL] * len(texts)
    named = {
        name: index
        for name in ("bos", "eos", "eot", "eom", "unknown")
        if type(index := own.get(f"{name}_token_id")) is int and 0 <= index < len(texts)
    }
    pieces = own["model"] == "llama"
    named = ({"unknown": 0, "bos": 1, "eos": 2} if pieces else {}) | named
    stops = _stop_ids(texts, types, named)
    if pieces:
        tokenizer = _sentence_pieces(own, texts, types, texts[named["unknown"]])
    else:
        tokenizer = _byte_pairs(own, texts)
    tokenizer.add_tokens(_added(own, texts, types, stops))
    if own.get("add_bos_token", pieces or own.get("pre") in _WHOLE_WORDS) and "bos" in named:
        first = {"id": "first", "ids": [named["bos"]], "tokens": [texts[named["bos"]]]}
        tokenizer.post_processor = processors.TemplateProcessing("first $A", None, [first])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config: Fields = {f"{n}_token": texts[named[n]] for n in ("bos", "eos") if n in named}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | _templates(fields)))
    return stops


def _distinct(texts: list[str]) -> list[str]:
    """A vocabulary maps text to ids, so a repeated or empty token needs a name of its own."""
    first = {text: index for index, text in reversed(list(enumerate(texts)))}
    return [
        text if text and first[text] == index else f"[unused {index}]"
        for index, text in enumerate(texts)
    ]


def _stop_ids(texts: list[str], types: list[int], named: dict[str, int]) -> tuple[int, ...]:
    ends = {
        text: index
        for index, (text, kind) in enumerate(zip(texts, types, strict=True))
        if text in _ENDS_OF_TURN and kind != _NORMAL
    }
    found = {*ends.values(), *(named[name] for name in ("eos", "eot", "eom") if name in named)}
    if "<|return|>" in ends:  # in Harmony, this one ends only one message of an answer
        found.discard(ends.get("<|end|>", -1))
    return tuple(sorted(found))


def _added(own: Fields, texts: list[str], types: list[int], stops: tuple[int, ...]) -> list[Any]:
    """Phi-3's markers swallow the white space after them, which GGUF does not record."""
    strips = own.get("general.architecture") == "phi3" and own["model"] == "llama"
    return [
        AddedToken(
            text,
            special=kind != _USER_DEFINED or index in stops,
            normalized=False,
            rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for index, (text, kind) in enumerate(zip(texts, types, strict=True))
        if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]


def _byte_pairs(own: Fields, texts: list[str]) -> Tokenizer:
    vocabulary = {text: index for index, text in enumerate(texts)}
    pairs = (merge.partition(" ")[::2] for merge in own["merges"])
    merges = [
        (a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=own["pre"] in _WHOLE_WORDS))
    if own.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    splits = [splitters.Split(Regex(pattern), "isolated") for pattern in _SPLITS[own["pre"]]]
    to_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = splitters.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_pieces(own: Fields, texts: list[str], types: list[int], unknown: str) -> Tokenizer:
    """Any two pieces merge if they spell a token, the best scored first.

    Runs of spaces all score the same and grow from the left, so the longer goes first.
    """
    vocabulary, scores = {text: index for index, text in enumerate(texts)}, own["scores"]
    ranked = sorted(
        (index for index, kind in enumerate(types) if kind == _NORMAL),
        key=lambda index: (-scores[index], -len(texts[index])),
    )
    merges = [
        (text[:cut], text[cut:])
        for text in map(texts.__getitem__, ranked)
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in vocabulary and text[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    into: list[Any] = [normalizers.Replace(" ", "▁")]
    back: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if own.get("add_space_prefix", True):
        into, back = [normalizers.Prepend("▁"), *into], [*back, decoders.Strip(" ", 1, 0)]
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(into), decoders.Sequence(back)
    return tokenizer


def _templates(fields: Fields) -> Fields:
    found = {
        "default": fields.get("tokenizer.chat_template"),
        "tool_use": fields.get("tokenizer.chat_template.tool_use"),
    }
    listed = [{"name": name, "template": text} for name, text in found.items() if text]
    if not all(isinstance(entry["template"], str) for entry in listed):
        raise CheckpointError("tokenizer.chat_template in the GGUF metadata is not text")
    return {"chat_template": listed} if found["default"] else {}
