"""Reads a GGUF file, or the several parts of a split one."""

import struct
from pathlib import Path
from typing import Any

from cake.checkpoint import content, defaults
from cake.checkpoint.gguf_header import Header, read_header
from cake.checkpoint.gguf_names import parts
from cake.checkpoint.gguf_settings import ROPE_TABLES, gguf_spec
from cake.checkpoint.gguf_tokenizer import check_tokenizer, write_tokenizer
from cake.checkpoint.names import match
from cake.checkpoint.spec import CheckpointError, Contents, Spec, Tensor


def files(path: Path) -> list[Path]:
    if path.suffix in (".safetensors", ".json"):
        raise CheckpointError(f"it is only a part of a model; name its folder, {path.parent}")
    return [path.with_name(name) for name in parts(path.name)]


def describe(headers: list[Header], *, with_data: bool) -> tuple[Spec, dict[str, Tensor]]:
    """The headers alone are enough to refuse a model. Its rope may need the data."""
    fields, stored = headers[0].fields, dict[str, Tensor]()
    for index, header in enumerate(headers):
        place = header.fields.get("split.no", 0), header.fields.get("split.count") or 1
        if not all(isinstance(number, int) for number in place):
            raise CheckpointError("split.no and split.count in the GGUF metadata must be integers")
        if place != (index, len(headers)):
            raise CheckpointError(
                f"a file is part {place[0] + 1} of {place[1]} of a split GGUF; keep the parts "
                f"together, named like NAME-00001-of-{place[1]:05}.gguf"
            )
        if twice := stored.keys() & header.tensors.keys():
            raise CheckpointError(f"tensor {min(twice)} is stored twice")
        stored |= header.tensors
    found = {name: stored.pop(name) for name in ROPE_TABLES if name in stored}
    tables = {name: _floats(name, tensor) for name, tensor in found.items() if with_data}
    spec = gguf_spec(fields, stored, tables)
    check_tokenizer(fields)
    # The blocks after the last layer predict further tokens.
    blocks = range(spec.layers, fields[f"{fields['general.architecture']}.block_count"])
    extra = tuple(f"blk.{block}." for block in blocks)
    stored = {name: tensor for name, tensor in stored.items() if not name.startswith(extra)}
    return match(spec, stored, gguf=True, tied=True)


def read_gguf(path: Path, tokenizer_folder: Path) -> Contents:
    headers = [_local_header(file) for file in files(path)]
    spec, tensors = describe(headers, with_data=True)
    stops = write_tokenizer(headers[0].fields, tokenizer_folder)
    return Contents(spec, tensors, stops, _sampling(headers[0].fields))


def _local_header(path: Path) -> Header:
    with path.open("rb") as file:
        header = read_header(file, str(path))
    size = path.stat().st_size
    if cut := [name for name, t in header.tensors.items() if t.offset + t.size > size]:
        raise CheckpointError(f"{path} is truncated: it ends before the end of tensor {cut[0]}")
    return header


def _floats(name: str, tensor: Tensor) -> list[float]:
    if tensor.kind != "F32" or tensor.size > content.PIECE:
        raise CheckpointError(f"tensor {name} of type {tensor.kind} has shape {tensor.shape}")
    data = b"".join(content.pieces(tensor.path, tensor.offset, tensor.size))
    values = list(struct.unpack(f"<{tensor.size // 4}f", data))
    if not all(value > 0 for value in values):
        raise CheckpointError(f"tensor {name} is damaged: its factors must be positive")
    return values


def _sampling(fields: dict[str, Any]) -> dict[str, float]:
    """The converter copies these from generation_config.json, as float32."""
    keys = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
    found = {
        name: fields.get(f"general.sampling.{keys.get(name, name)}") for name in defaults.NAMES
    }
    return defaults.sampling(found, "the GGUF metadata")
