"""Reads a folder in transformers' layout: config.json, tokenizer.json and safetensors."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from cake.checkpoint import compressed
from cake.checkpoint.config import read_spec
from cake.checkpoint.families import find_family
from cake.checkpoint.names import match, stored_biases
from cake.checkpoint.spec import CheckpointError, Contents, Spec, Tensor

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
_PROCESSOR_TEMPLATE = "chat_template.json"  # where some multimodal checkpoints keep theirs
OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    _PROCESSOR_TEMPLATE,
    INDEX,
)
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Multi-token prediction, and a derived table that old checkpoints saved.
_UNUSED = re.compile(r"^(model\.)?mtp\.|rotary_emb\.inv_freq$")
_VISION = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
_NESTING = re.compile(r"^(model\.)?language_model\.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return [WEIGHTS]
    names = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
    if stray := [name for name in names if Path(name).name != name]:
        raise CheckpointError(f"{INDEX} names {stray[0]!r}, which is outside its folder")
    return names


def files(folder: Path) -> list[Path]:
    """Every file that the model depends on."""
    read_json(folder / CONFIG)
    needed = [folder / name for name in (CONFIG, TOKENIZER, *weight_files(folder))]
    return needed + [folder / name for name in OPTIONAL if (folder / name).exists()]


def folder_spec(folder: Path) -> tuple[Spec, bool]:
    """From config.json alone: the spec, and whether the head is tied to the embedding."""
    settings = read_json(folder / CONFIG)
    compressed.check(_quantization(settings))
    return read_spec(settings)


def _quantization(settings: dict[str, Any]) -> Any:
    return ((settings.get("text_config") or {}) | settings).get("quantization_config")


def _text_tensors(folder: Path, multimodal: bool) -> dict[str, Tensor]:
    """The text model's tensors, named as in a checkpoint that holds nothing else."""
    tensors = {}
    for file in weight_files(folder):
        for name, tensor in _read_header(folder / file).items():
            if _UNUSED.search(name) or (multimodal and _VISION.match(name)):
                continue
            if (plain := _NESTING.sub(r"\1", name)) in tensors:
                raise CheckpointError(f"tensor {name} is stored twice")
            tensors[plain] = tensor
    return tensors


def _without_blank_biases(spec: Spec, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some quantisers give a bias of zeros to every matrix that had none."""
    real = stored_biases(spec)
    spare = [name for name in stored if name.endswith(".bias") and name not in real]
    blank = {name for name in spare if compressed.blank(stored[name])}
    return {name: tensor for name, tensor in stored.items() if name not in blank}


def read_folder(folder: Path, tokenizer_folder: Path) -> Contents:
    from transformers import PreTrainedTokenizerFast

    settings, (spec, tied) = read_json(folder / CONFIG), folder_spec(folder)
    model_type = settings["model_type"]
    stored = _text_tensors(folder, model_type in find_family(model_type, gguf=False).multimodal)
    stored = compressed.gather(stored, _quantization(settings))
    if _quantization(settings):
        stored = _without_blank_biases(spec, stored)
    spec, tensors = match(spec, stored, gguf=False, tied=tied)
    # Not AutoTokenizer: its classes rebuild the pre-tokenizer and drop what tokenizer.json says.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    if not tokenizer.chat_template and (folder / _PROCESSOR_TEMPLATE).exists():
        tokenizer.chat_template = read_json(folder / _PROCESSOR_TEMPLATE).get("chat_template")
    tokenizer.save_pretrained(tokenizer_folder)
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    sources = generation, settings, settings.get("text_config") or {}
    stops = [*(source.get("eos_token_id") for source in sources), tokenizer.eos_token_id]
    ids = {
        i for stop in stops for i in (stop if isinstance(stop, list) else [stop]) if i is not None
    }
    sampling = {name: generation[name] for name in _SAMPLING if generation.get(name) is not None}
    return Contents(spec, tensors, tuple(sorted(ids)), sampling)


def _read_header(path: Path) -> dict[str, Tensor]:
    try:
        safe_open(path, framework="numpy")  # checks the header against the file, but hides offsets
    except SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {
        name: Tensor(
            entry["dtype"], tuple(entry["shape"]), str(path), 8 + length + first, end - first
        )
        for name, entry in header.items()
        for first, end in [entry["data_offsets"]]
    }
