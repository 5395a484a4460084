"""Checks tokenizers and chat formats against the vectors and templates in llama.cpp's source.

Run it as `python -m benchmarks.texts`. It exits with 1 if anything differs.
"""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.peer import RELEASE
from cake.checkpoint.gguf_header import read_header
from cake.checkpoint.gguf_tokenizer import write_tokenizer
from cake.text.chat import Call, Chat, Tool, Turn
from cake.text.markup import MARKERS
from cake.text.prompts import Prompts
from cake.text.reader import Reader

_VOCABULARIES = (
    *("llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35"),
    *("gpt-2", "mpt", "starcoder", "refact", "command-r", "deepseek-coder"),
)
# Each template's style, and whether it writes calls itself.
_TEMPLATES = {
    "HuggingFaceTB-SmolLM3-3B": ("hermes", False),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", True),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", True),
    "Qwen-QwQ-32B": ("hermes", True),
    "Qwen-Qwen3-0.6B": ("hermes", True),
    "Qwen3-Coder": ("xml", True),
    "Qwen3.5-4B": ("xml", True),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("hermes", False),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("hermes", False),
    "google-gemma-2-2b-it": ("hermes", False),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama", True),
    "meta-llama-Llama-3.2-3B-Instruct": ("llama", True),
    "microsoft-Phi-3.5-mini-instruct": ("hermes", False),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral-list", True),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", True),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", True),
    "unsloth-mistral-Devstral-Small-2507": ("mistral", True),
    "openai-gpt-oss-120b": ("harmony", True),
}
_ARGUMENTS = {"key": 'A1 "é"\n', "count": 3, "flags": [True], "force": True}
_TYPES = {"key": "string", "count": "integer", "flags": "array", "force": "boolean"}
_PROPERTIES = {key: {"type": kind, "description": key} for key, kind in _TYPES.items()}
_TOOL = Tool("find", "T0", {"type": "object", "properties": _PROPERTIES})


def _vector_faults(path: Path, folder: Path) -> Iterator[str]:
    with path.open("rb") as file:
        write_tokenizer(read_header(file, str(path)).fields, folder)
    prompts = Prompts(folder)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines, first = Path(f"{path}.out").read_text().splitlines(), prompts.text("")
    for text, line in zip(texts, lines, strict=True):
        if prompts.text(text) != [*first, *map(int, line.split())]:
            yield f"{text[:60]!r} is tokenised otherwise"
        elif prompts.decoder.decode([*map(int, line.split())]) != text:
            yield f"{text[:60]!r} is decoded otherwise"


def _byte_prompts(template: str, folder: Path) -> Prompts:
    """With a token for each byte, and for each marker that the template writes."""
    markers = ["<s>", "</s>", *(marker for marker in MARKERS if marker in template)]
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*markers, *ByteLevel.alphabet()],
        "token_type": [3] * len(markers) + [1] * 256,
        "merges": [],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    fields = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    write_tokenizer(fields | {"tokenizer.chat_template": template}, folder)
    return Prompts(folder)


def _template_faults(path: Path, folder: Path) -> Iterator[str]:
    prompts = _byte_prompts(path.read_text(), folder)
    markup = prompts.markup
    if (found := (markup.style, markup.shows.calls)) != _TEMPLATES[path.stem]:
        yield f"it is taken for {found}"
    calls = Call("a", "find", _ARGUMENTS), Call("b", "find", {"key": "A2"})
    turns = [Turn("system", "S0"), Turn("user", "U0"), Turn("user", "U1")]
    turns += [Turn("assistant", calls=calls), Turn("tool", "R1", call_id="a")]
    turns += [Turn("tool", "R2", call_id="b")]
    later = [Turn("system", "S1"), Turn("user", "U2"), Turn("assistant", "A3"), Turn("user", "U3")]
    for chat in (Chat(turns, [_TOOL]), Chat(turns + later, [_TOOL])):
        text = prompts.decoder.decode(prompts.chat(chat).ids, skip_special_tokens=False)
        if lost := [word for word in re.findall(r"\b[A-Z]\d\b", repr(chat)) if word not in text]:
            yield f"the prompt lacks {lost}"
    if (read := _read_back(prompts, Chat(turns, [_TOOL]))) != _ARGUMENTS:
        yield f"its own call is read as {read!r}"


def _read_back(prompts: Prompts, chat: Chat) -> object:
    """The arguments of the first call, from the text that the template wrote for it."""
    ids = prompts.chat(chat).ids
    text = prompts.decoder.decode(ids, skip_special_tokens=False)
    openers = re.finditer(r'<tool_call>|\[TOOL_CALLS\]|to=functions|>\s*\{"name"', text)
    start = max(found.start() for found in openers if found.start() < text.index("A1"))
    reply = text[start:].removeprefix(">")
    for marker in MARKERS:
        reply = reply.replace(marker, prompts.markup.seen(marker))
    pieces = Reader(prompts.markup, replace(chat, turns=[]), "free").feed(reply, last=True)
    kinds = [piece.kind for piece in pieces]
    if "called" not in kinds:
        return pieces
    return json.loads("".join(piece.text for piece in pieces[1 : kinds.index("called")]))


def main() -> None:
    source = Path.home() / f".cache/cake-bench/llama_cpp_python-{RELEASE}/vendor/llama.cpp/models"
    if not source.exists():
        sys.exit(f"{source} is missing; `make bench` fetches it")
    checks = [(_vector_faults, source / f"ggml-vocab-{name}.gguf") for name in _VOCABULARIES]
    checks += [(_template_faults, source / f"templates/{name}.jinja") for name in _TEMPLATES]
    failed = False
    for check, path in checks:
        with TemporaryDirectory() as folder:
            faults = list(check(path, Path(folder)))
        print(f"{path.name}: {'; '.join(faults) or 'ok'}", flush=True)
        failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
