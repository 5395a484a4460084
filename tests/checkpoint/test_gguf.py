"""GGUF headers and split files."""

import io
import shutil

import gguf
import pytest

from cake.checkpoint.catalog import open_checkpoint
from cake.checkpoint.gguf_header import read_header
from cake.checkpoint.spec import CheckpointError
from tests.ggufs import write_gguf


def quiet(*progress):
    pass


def test_a_header_reads_as_in_the_gguf_package(whole):
    with whole.open("rb") as file:
        fields, tensors = read_header(file, str(whole))
    theirs = gguf.GGUFReader(whole)
    assert fields == {n: f.contents() for n, f in theirs.fields.items() if "GGUF." not in n}
    assert [(n, t.kind, t.shape, t.offset, t.size) for n, t in tensors.items()] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in theirs.tensors
    ]


@pytest.mark.parametrize(
    ("after", "skip", "data", "message"),
    [
        (b"GGUF", 4, b"\0\0\0\1", "more than 500,000 tensors"),
        (b"tokenizer.ggml.token_type", 8, b"\0\0\xff", "more than 4,194,304 values"),
        (b"tokenizer.ggml.pre", 4, b"\0\0\0\0\1", "larger than 64 MiB"),
        (b"blk.0.attn_q.weight", 20, b"\1", "attn_k.weight does not start where"),  # F16 for F32
    ],
)
def test_a_damaged_count_or_type_is_refused(whole, after, skip, data, message):
    content = bytearray(whole.read_bytes())
    place = content.index(after) + len(after) + skip
    content[place : place + len(data)] = data
    with pytest.raises(CheckpointError, match=message):
        read_header(io.BytesIO(content), "m.gguf")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"rope.scaling.type": "spiral"}, "rope type 'spiral'"),
        ({"attention.causal": False}, "qwen3.attention.causal = False"),
        ({"attention.temperature_scale": 0.5}, "attention.temperature_scale"),
        ({"attention.value_length": 8}, "keys and values of different sizes"),
        ({"rope.dimension_count": 8}, "rope over 8 of a head's 16"),
        ({"block_count": 2**30}, "cake's limit is 1024"),
        ({"attention.head_count_kv": [2, 2, 1, 2]}, r"head_count_kv = \[2, 2, 1, 2\]"),
        ({"attention.head_count": 0}, "num_attention_heads is 0"),
        ({"block_count": 5}, "blk.4.attn_q.weight is missing"),
        ({"block_count": 3}, "blk.3.attn_k.weight is not part"),
    ],
)
def test_metadata_is_refused_by_name(model, smol, tmp_path, extra, message):
    path = write_gguf(model, tmp_path / "m.gguf", smol, extra=extra)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(str(path), tmp_path, quiet)


def test_a_split_file_is_one_model_and_needs_every_part(model, whole, smol, tmp_path):
    write_gguf(model, tmp_path / "m.gguf", smol, split_max_tensors=20)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    digests = {open_checkpoint(str(p), tmp_path, quiet)[0].digest for p in (whole, first, third)}
    assert len(digests) == 1
    with pytest.raises(CheckpointError, match="part 1 of 3"):
        open_checkpoint(str(shutil.copy(first, tmp_path / "alone.gguf")), tmp_path, quiet)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        open_checkpoint(str(first), tmp_path, quiet)
