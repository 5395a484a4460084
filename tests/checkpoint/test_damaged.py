"""Whatever is wrong in a checkpoint's metadata, it gives a usable model or names the cause."""

import json
import shutil
from dataclasses import asdict
from functools import cache
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake.checkpoint.catalog import open_checkpoint
from cake.checkpoint.spec import CheckpointError
from cake.master.demand import demand_of
from tests.families import random_model, save_bare

ODD = [None, 0, -1, 3, 0.5, 1e9, 10**9, 10**30, float("nan"), float("inf"), True, "", "4", [], {}]
ODD += [[None], [[1]], {"a": 1}]
FAMILIES = "llama", "phi3", "gemma3", "gpt_oss", "qwen3_moe", "qwen3_5_moe"
GENERATION = {"eos_token_id": [2], "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}


def outcome(path):
    """The checkpoint, or None if it is refused by name, and not by the last resort."""
    with TemporaryDirectory(dir=path.parent) as catalog:
        try:
            checkpoint, _ = open_checkpoint(str(path), path / catalog, lambda *progress: None)
        except CheckpointError as error:
            assert str(error).startswith("cannot serve"), error
            assert len(str(error)) < 1000
            return None
    spec = checkpoint.spec
    json.dumps([asdict(spec), checkpoint.sampling], allow_nan=False)
    assert (
        min(spec.context, spec.norm_epsilon, demand_of(spec, checkpoint.tensors, "").embedding) > 0
    )
    assert all(0 <= id < spec.vocabulary for id in checkpoint.stop_ids)
    return checkpoint


def places(document):
    """The keys that lead to each value, with only the first of a long list or table."""
    for key in list(document)[:60] if isinstance(document, dict) else range(len(document[:1])):
        yield (key,)
        if isinstance(document[key], dict | list):
            yield from ((key, *rest) for rest in places(document[key]))


def changed(text, place, value):
    """`...` removes the value."""
    inner = document = json.loads(text)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    if value is ...:
        del inner[place[-1]]
    return json.dumps(document).encode()


def outcome_with(file, content, model):
    original = file.read_bytes()
    try:
        file.write_bytes(content)
        return outcome(model)
    finally:
        file.write_bytes(original)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(family):
        folder = save_bare(
            random_model(family), tmp_path_factory.mktemp("m"), max_shard_size="200KB"
        )
        (folder / "generation_config.json").write_text(json.dumps(GENERATION))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "a", "chat_template": "a"}')
        return folder

    return saved


@settings(max_examples=80)
@given(st.sampled_from(FAMILIES), st.sampled_from([*ODD, ...]), st.data())
def test_any_value_in_a_config(saved, family, value, data):
    file = saved(family) / "config.json"
    place = data.draw(st.sampled_from([*places(json.loads(file.read_text()))]))
    outcome_with(file, changed(file.read_text(), place, value), file.parent)


@settings(max_examples=50)
@given(st.sampled_from([*ODD, ...]), st.booleans(), st.data())
def test_any_value_or_cut_in_any_json_file(saved, value, cut, data):
    file = data.draw(st.sampled_from(sorted(saved("llama").glob("*.json"))))
    text = file.read_bytes()
    if cut:
        short = text[: data.draw(st.integers(0, len(text.strip()) - 1))]
        assert outcome_with(file, short, file.parent) is None
    else:
        place = data.draw(st.sampled_from([*places(json.loads(text))]))
        outcome_with(file, changed(text, place, value), file.parent)


@settings(max_examples=30)
@given(st.sampled_from([*ODD, ..., "F16", "I32"]), st.data())
def test_any_value_in_a_safetensors_header(saved, value, data):
    file = min(saved("llama").glob("*.safetensors"))
    content, clean = file.read_bytes(), outcome(file.parent)
    end = 8 + int.from_bytes(content[:8], "little")
    place = data.draw(st.sampled_from([*places(json.loads(content[8:end]))]))
    header = changed(content[8:end], place, value)
    content = len(header).to_bytes(8, "little") + header + content[end:]
    found = outcome_with(file, content, file.parent)
    assert found is None or found.digest == clean.digest


@pytest.fixture(scope="module")
def gguf(whole):
    """The file, its description, where its tokens start, and where its table of tensors lies."""
    content, clean = whole.read_bytes(), outcome(whole)
    table = content.index(b"token_embd.weight") - 8, clean.tensors["embedding"].offset
    return whole, clean, content.index(b"<|endoftext|>"), table


@settings(max_examples=60)
@given(st.booleans(), st.integers(0, 255), st.data())
def test_any_byte_in_a_gguf_header_never_gives_other_weights(gguf, in_table, value, data):
    path, clean, tokens, table = gguf
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(*((table[0], table[1] - 1) if in_table else (0, tokens))))] = (
        value
    )
    found = outcome_with(path, content, path)
    assert found is None or found.digests == clean.digests


def test_files_as_notepad_saves_them_change_nothing(saved, tmp_path):
    folder, entries = shutil.copytree(saved("llama"), tmp_path / "mon modèle"), []
    (folder / "chat_template.jinja").write_text("{{ messages }}\n:")
    for catalog in ("before", "after"):
        checkpoint, entry = open_checkpoint(str(folder), tmp_path / catalog, lambda *progress: None)
        entries.append((checkpoint, (entry / "chat_template.jinja").read_bytes()))
        for file in folder.glob("*.j*"):
            file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert entries[0] == entries[1]
    assert repr(checkpoint.sampling["top_k"]) == "20"
