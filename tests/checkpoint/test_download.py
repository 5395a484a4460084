"""Choosing, refusing, fetching and deleting a model from a stand-in for the hub."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from cake.checkpoint import library
from cake.checkpoint.download import progress_bar
from cake.checkpoint.gguf_names import choose
from cake.checkpoint.locate import locate
from cake.checkpoint.spec import CheckpointError
from tests.families import save_bare
from tests.ggufs import write_gguf
from tests.hub import hub


def quiet(*progress):
    pass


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
    "MTP/mtp-M-Q8_0.gguf",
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
    assert choose(FILES, tag) == file


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("Q4_K", "no GGUF file matches 'Q4_K'.*M-Q4_K_M"),
        ("Q2_K", "several.*large-q2_k.*small-q2_k"),
    ],
)
def test_a_tag_is_never_guessed(tag, message):
    with pytest.raises(CheckpointError, match=message):
        choose(FILES, tag)


@pytest.fixture
def repository(tmp_path, monkeypatch):
    (folder := tmp_path / "repository/Q4_K_M").mkdir(parents=True)
    with hub({"org/m": folder.parent}, "t") as (url, _):
        monkeypatch.setenv("HF_TOKEN", "t")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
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


def test_a_file_stays_downloaded_when_another_comes_from_a_later_commit(repository, whole):
    for tag in ("Q4_0", "Q8_0"):
        shutil.copy(whole, repository.parent / f"m-{tag}.gguf")
    first = locate("org/m:Q4_0", quiet)
    (repository.parent / ".commit").write_text("d" * 40)
    assert locate("org/m:Q8_0", quiet).parent != first.parent
    shutil.rmtree(repository.parent)
    assert locate("org/m:Q4_0", quiet) == first
    assert list(library.downloaded()) == ["org/m:m-Q4_0.gguf", "org/m:m-Q8_0.gguf"]
    library.delete("org/m:Q4_0")
    assert list(library.downloaded()) == ["org/m:m-Q8_0.gguf"]


def test_what_a_killed_download_left_is_dropped(repository, whole):
    shutil.copy(whole, repository.parent / "m.gguf")
    blobs = locate("org/m:m.gguf", quiet).resolve().parent
    for name in ("abc.0123abcd.incomplete", "abc.4567abcd.incomplete"):
        (blobs / name).touch()
    os.utime(blobs / "abc.0123abcd.incomplete", (0, 0))
    locate("org/m:m.gguf", quiet)
    assert [path.name for path in blobs.glob("*.incomplete")] == ["abc.4567abcd.incomplete"]


def test_shards_are_fetched_unless_one_file_has_replaced_them(repository, model):
    save_bare(model, repository.parent, max_shard_size="200KB")
    shards = {path.name for path in repository.parent.glob("*.safetensors")}
    assert {path.name for path in locate("org/m", quiet).glob("*.safetensors")} == shards
    library.delete("org/m")
    for name in shards:
        (repository.parent / name).unlink()
    with pytest.raises(CheckpointError, match=f"has no {min(shards)}"):
        locate("org/m", quiet)
    model.save_pretrained(repository.parent)
    assert (repository.parent / "model.safetensors.index.json").exists()
    assert [path.name for path in locate("org/m", quiet).glob("*.safetensors")] == [
        "model.safetensors"
    ]


def test_progress_from_xet_storage_never_goes_back():
    seen = []
    bar = progress_bar("", lambda _, done, total: seen.append((done, total)))
    options = {"reconstruction_desc": "", "total": 100, "log_level": 30, "tqdm_class": bar}
    rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
    with XetDownloadProgressReporter(**options) as reporter:
        for received, written in ((30, 10), (60, 20), (80, 100)):
            counts = {"total_transfer_bytes_completed": received, "total_bytes_completed": written}
            reporter.update_progress(SimpleNamespace(total_bytes=100, **counts, **rates))
            reporter.transfer_bar.refresh()
            reporter.reconstruction_bar.refresh()
    assert (seen, seen[-1]) == (sorted(seen), (100, 100))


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
