"""Reads a folder in transformers' layout: config.json, tokenizer.json and safetensors."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from cake.checkpoint.families import find_family, read_spec, stored_names
from cake.checkpoint.spec import CheckpointError, Contents, Spec, Tensor

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INDEX,
)
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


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


def folder_spec(folder: Path) -> Spec:
    settings = read_json(folder / CONFIG)
    return read_spec(find_family(settings.get("model_type"), gguf=False), settings)


def read_folder(folder: Path, tokenizer_folder: Path) -> Contents:
    from transformers import PreTrainedTokenizerFast

    settings, spec = read_json(folder / CONFIG), folder_spec(folder)
    tensors = {
        name: tensor
        for file in weight_files(folder)
        for name, tensor in _read_header(folder / file).items()
        if not name.endswith("rotary_emb.inv_freq")  # old checkpoints saved this derived table
    }
    names = stored_names(find_family(settings["model_type"], gguf=False), spec, gguf=False)
    if settings.get("tie_word_embeddings") and names["head"] not in tensors:
        names["head"] = names["embedding"]
    # Not AutoTokenizer: its classes rebuild the pre-tokenizer and drop what tokenizer.json says.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    tokenizer.save_pretrained(tokenizer_folder)
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    stops = generation.get("eos_token_id"), settings.get("eos_token_id"), tokenizer.eos_token_id
    ids = {
        i for stop in stops for i in (stop if isinstance(stop, list) else [stop]) if i is not None
    }
    sampling = {name: generation[name] for name in _SAMPLING if generation.get(name) is not None}
    return Contents(spec, tensors, names, tuple(sorted(ids)), sampling)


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
