"""GGUF headers, split files, and choosing and refusing a file on the hub."""

import io
import shutil

import gguf
import numpy as np
import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from cake.checkpoint import library
from cake.checkpoint.catalog import open_checkpoint
from cake.checkpoint.gguf_header import read_header
from cake.checkpoint.locate import choose_gguf, locate
from cake.checkpoint.spec import CheckpointError
from tests.families import random_model
from tests.ggufs import write_gguf
from tests.hub import hub


def quiet(*progress):
    pass


@pytest.fixture(scope="module")
def model():
    return random_model("qwen3")


@pytest.fixture(scope="module")
def whole(model, smol, tmp_path_factory):
    return write_gguf(model, tmp_path_factory.mktemp("gguf") / "m.gguf", smol)


def test_a_header_reads_as_in_the_gguf_package(whole):
    with whole.open("rb") as file:
        fields, tensors = read_header(file, str(whole))
    theirs = gguf.GGUFReader(whole)
    assert fields == {n: f.contents() for n, f in theirs.fields.items() if "GGUF." not in n}
    assert [(n, t.kind, t.shape, t.offset, t.size) for n, t in tensors.items()] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in theirs.tensors
    ]


@given(st.dictionaries(st.integers(0, 14000), st.integers(0, 255), min_size=1, max_size=4))
def test_a_damaged_header_is_read_or_refused(whole, damage):
    data = bytearray(whole.read_bytes()[:20000])
    for place, value in damage.items():
        data[place] = value
    try:
        header = read_header(io.BytesIO(data), "m.gguf")
    except CheckpointError as error:
        header = error
    assert "m.gguf" in str(header) or "unsupported type number" in str(header)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"rope.scaling.type": "spiral"}, "rope type 'spiral'"),
        ({"attention.causal": False}, "qwen3.attention.causal = False"),
        ({"attention.temperature_scale": 0.5}, "attention.temperature_scale"),
        ({"attention.value_length": 8}, "keys and values of different sizes"),
        ({"rope.dimension_count": 8}, "rope over 8 of a head's 16"),
        ({"block_count": 2**30}, "cake's limit is 1024"),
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


FILES = [
    "README.md",
    "M-BF16.gguf",
    "M-F16.gguf",
    "M-IQ4_XS.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-Q6_K_L.gguf",
    "M.Q6_K.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf",
    "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "mmproj-F16.gguf",
    "large-q2_k.gguf",
    "small-q2_k.gguf",
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "M-Q4_K_M.gguf"),
        ("ud-q4_k_m", "M-UD-Q4_K_M.gguf"),
        ("F16", "M-F16.gguf"),
        ("Q6_K", "M.Q6_K.gguf"),
        ("Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
        ("M-BF16", "M-BF16.gguf"),
    ],
)
def test_a_tag_picks_one_file(tag, file):
    assert choose_gguf(FILES, tag) == file


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("Q4_K", "no GGUF file matches 'Q4_K'.*M-Q4_K_M"),
        ("Q2_K", "several.*large-q2_k.*small-q2_k"),
    ],
)
def test_a_tag_is_never_guessed(tag, message):
    with pytest.raises(CheckpointError, match=message):
        choose_gguf(FILES, tag)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    (folder := tmp_path / "repository/Q4_K_M").mkdir(parents=True)
    with hub({"org/m": folder.parent}, "t") as (url, _):
        monkeypatch.setenv("HF_TOKEN", "t")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", tmp_path / "cache")
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield folder


def test_a_tag_fetches_every_part_once_and_rm_deletes_them(repository, model, smol, tmp_path):
    write_gguf(model, repository / "m-Q4_K_M.gguf", smol, split_max_tensors=20)
    first = locate("org/m:q4_k_m", quiet)
    names = sorted(path.name for path in repository.iterdir())
    assert sorted(path.name for path in first.parent.iterdir()) == names
    size = sum(path.stat().st_size for path in repository.iterdir())
    shutil.rmtree(repository)
    assert locate("org/m:Q4_K_M", quiet) == first
    assert library.downloaded() == {f"org/m:Q4_K_M/{names[0]}": size}
    library.delete("org/m:Q4_K_M")
    assert not list((tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "rwkv6"}, "unknown architecture 'rwkv6'"),
        ({"extra": {"rope.scaling.type": "spiral"}}, "rope type 'spiral'"),
        (
            {"blocks": {"model.embed_tokens.weight": ("I32", np.zeros((333, 48), np.int32))}},
            "unsupported type I32",
        ),
    ],
)
def test_a_file_is_refused_before_it_is_downloaded(
    repository, model, smol, tmp_path, options, message
):
    write_gguf(model, repository / "m-Q4_K_M.gguf", smol, **options)
    with pytest.raises(CheckpointError, match=message):
        locate("org/m:Q4_K_M", quiet)
    assert not list((tmp_path / "cache").rglob("blobs/*"))
