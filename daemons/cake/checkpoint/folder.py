"""Reads a folder in transformers' layout: config.json, tokenizer.json and safetensors."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from cake.checkpoint import compressed, defaults
from cake.checkpoint.config import read_spec
from cake.checkpoint.families import find_family
from cake.checkpoint.names import match, stored_biases
from cake.checkpoint.spec import MOST_TENSORS, CheckpointError, Contents, Spec, Tensor

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
_PROCESSOR_TEMPLATE = "chat_template.json"  # where some multimodal checkpoints keep theirs
_GENERATION = "generation_config.json"
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
OPTIONAL = (_GENERATION, *_TOKENIZER_EXTRAS, _PROCESSOR_TEMPLATE)
_MOST_ID = 1 << 22
# Multi-token prediction, and a derived table that old checkpoints saved.
_UNUSED = re.compile(r"^(model\.)?mtp\.|rotary_emb\.inv_freq$")
_VISION = re.compile(r"(model\.)?(visual|vision_tower|multi_modal_projector)\.")
_NESTING = re.compile(r"^(model\.)?language_model\.")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(_read_text(path))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def weight_files(folder: Path) -> list[str]:
    """As in transformers, one file wins over an index, which may be left from an earlier save."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    places = read_json(folder / INDEX).get("weight_map")
    if not isinstance(places, dict) or set(map(type, places.values())) != {str}:
        raise CheckpointError(f"{INDEX} has no weight_map from tensors to files")
    names = sorted(set(places.values()))
    if stray := [name for name in names if Path(name).name != name]:
        raise CheckpointError(f"{INDEX} names {stray[0]!r}, which is outside its folder")
    return names


def files(folder: Path) -> list[Path]:
    """Every file that the model depends on."""
    if not (folder / CONFIG).exists() and (gguf := min(folder.glob("*.gguf"), default=None)):
        raise CheckpointError(f"it has no {CONFIG}; for GGUF, name the file, such as {gguf}")
    weights = weight_files(folder)
    needed = CONFIG, TOKENIZER, *weights, *([] if weights == [WEIGHTS] else [INDEX])
    return [folder / name for name in needed] + _present(folder, OPTIONAL)


def _present(folder: Path, names: Iterable[str]) -> list[Path]:
    """With the chat templates that have a name, such as the one for tools."""
    paths = [folder / name for name in names if (folder / name).exists()]
    return paths + sorted(folder.glob("additional_chat_templates/*.jinja"))


def folder_spec(folder: Path) -> tuple[Spec, bool]:
    """From config.json alone: the spec, and whether the head is tied to the embedding."""
    settings = read_json(folder / CONFIG)
    found = read_spec(settings)
    compressed.check(_quantization(settings))
    return found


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
        if len(tensors) > MOST_TENSORS:
            raise CheckpointError(
                f"it has more than {MOST_TENSORS:,} tensors, which is cake's limit"
            )
    return tensors


def _without_blank_biases(spec: Spec, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some quantisers give a bias of zeros to every matrix that had none."""
    real = stored_biases(spec)
    spare = [name for name in stored if name.endswith(".bias") and name not in real]
    blank = {name for name in spare if compressed.blank(stored[name])}
    return {name: tensor for name, tensor in stored.items() if name not in blank}


def read_folder(folder: Path, tokenizer_folder: Path) -> Contents:
    settings, (spec, tied) = read_json(folder / CONFIG), folder_spec(folder)
    model_type = settings["model_type"]
    stored = _text_tensors(folder, model_type in find_family(model_type, gguf=False).multimodal)
    stored = compressed.gather(stored, _quantization(settings))
    if _quantization(settings):
        stored = _without_blank_biases(spec, stored)
    spec, tensors = match(spec, stored, gguf=False, tied=tied)
    generation = read_json(folder / _GENERATION) if (folder / _GENERATION).exists() else {}
    stops = _write_tokenizer(folder, tokenizer_folder) | _stop_ids(generation, _GENERATION)
    stops |= _stop_ids(settings, CONFIG) | _stop_ids(settings.get("text_config") or {}, CONFIG)
    return Contents(spec, tensors, tuple(sorted(stops)), defaults.sampling(generation, _GENERATION))


def _stop_ids(settings: dict[str, Any], source: str) -> set[int]:
    given = settings.get("eos_token_id")
    ids = [id for id in (given if isinstance(given, list) else [given]) if id is not None]
    if any(type(id) is not int for id in ids):
        raise CheckpointError(f"eos_token_id in {source} is {given!r:.40}, not token ids")
    return set(ids)


def _write_tokenizer(folder: Path, target: Path) -> set[int]:
    """Returns its stop id. transformers reads copies, as it would keep a byte order mark."""
    from transformers import PreTrainedTokenizerFast

    paths = _present(folder, (TOKENIZER, *_TOKENIZER_EXTRAS))
    for path in paths:
        (copy := target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(_read_text(path), encoding="utf-8")
    processor = folder / _PROCESSOR_TEMPLATE
    try:
        # Not AutoTokenizer: its classes rebuild the pre-tokenizer, whatever tokenizer.json says.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(target, local_files_only=True)
        if not tokenizer.chat_template and processor.exists():
            tokenizer.chat_template = read_json(processor).get("chat_template")
        if max(tokenizer.get_vocab().values(), default=0) > _MOST_ID:  # saving lists every gap
            raise CheckpointError(f"{TOKENIZER} is damaged: it has a token id over {_MOST_ID:,}")
        tokenizer.save_pretrained(target)
    except (CheckpointError, OSError):
        raise
    except Exception as error:  # of any type, and it does not say in which file
        named = [path.name for path in paths if path.suffix == ".json" and read_json(path)]
        raise CheckpointError(
            f"{' or '.join(named) or TOKENIZER} is damaged: {error!r:.300}"
        ) from None
    return {tokenizer.eos_token_id} - {None}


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
