import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from cake.checkpoint.catalog import open_checkpoint
from cake.checkpoint.folder import folder_spec
from cake.checkpoint.spec import CheckpointError
from cake.text.chat import Chat, Turn
from cake.text.prompts import Prompts
from tests.models import VOCABULARY, save_gguf


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "my modèl")


def opened(path, phases=None):
    note = (phases if phases is not None else []).append
    return open_checkpoint(str(path), path.parent / "catalog", lambda phase, *_: note(phase))


def configure(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def index(text):
    def change(folder):
        (folder / "model.safetensors").rename(folder / "shard.safetensors")
        (folder / "model.safetensors.index.json").write_text(text)

    return change


def renumber(folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())
    vocabulary["model"]["vocab"]["the"] = 10**9
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))


def truncate(path):
    os.truncate(path, path.stat().st_size - 100)


def add_tensor(folder, name="extra"):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: tensors["model.norm.weight"] * 2}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (configure(model_type="mamba"), "unknown architecture 'mamba'; cake serves: llama"),
        (configure(quantization_config={"quant_method": "hqq"}), "quantisation 'hqq'"),
        (configure(rope_parameters={"rope_type": "spiral"}), "rope type 'spiral'"),
        (configure(num_hidden_layers=5), r"layers\.4\..* is missing"),
        (configure(intermediate_size=80), "has shape"),
        (configure(num_hidden_layers=10**9), "num_hidden_layers is 1000000000, and cake's limit"),
        (configure(hidden_act="relu2"), "activation 'relu2'"),
        (configure(num_key_value_heads=3), "do not divide"),
        (configure(partial_rotary_factor=0.5), "rope over 6 of a head's 12"),
        (configure(is_causal=False), "not causal"),
        (
            configure(model_type="gemma3_text", rope_parameters=None, final_logit_softcapping=30.0),
            "softcapping",
        ),
        (configure(model_type="llava", text_config={"model_type": "gpt2"}), "architecture 'gpt2'"),
        (configure(model_type="qwen3"), r"layers.0.self_attn.q_norm.weight is missing"),
        (configure(hidden_size="wide"), "hidden_size"),
        (configure(partial_rotary_factor=1e9), "partial_rotary_factor is 1000000000.0, and"),
        (configure(rope_parameters={"rope_theta": 0}), "rope_theta is 0, but must be a positive"),
        (configure(rms_norm_eps=float("nan")), "rms_norm_eps is nan"),
        (configure(eos_token_id="</s>"), "eos_token_id"),
        (configure(quantization_config={"bits": 4, "group_size": 64}), "MLX"),
        (write("generation_config.json", '{"top_p": 95}'), "top_p in generation_config.json is 95"),
        (write("tokenizer_config.json", '{"a": 1,}'), "tokenizer_config.json is not valid JSON"),
        (write("model.safetensors", "version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
        (index("{}"), "has no weight_map"),
        (index('{"weight_map": {"a": "../x"}}'), "outside its folder"),
        (renumber, "tokenizer.json is damaged: it has a token id over"),
        (lambda folder: (folder / "config.json").rename(folder / "m.gguf"), "name the file"),
        (add_tensor, "tensor extra is not part"),
        (lambda folder: add_tensor(folder, "visual.norm.weight"), "visual.norm.weight is not part"),
        (lambda folder: add_tensor(folder, "language_model.model.norm.weight"), "stored twice"),
        (lambda folder: truncate(folder / "model.safetensors"), "model.safetensors is truncated"),
        (lambda folder: truncate(folder / "config.json"), "config.json is not valid JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (shutil.rmtree, "no such file or folder"),
    ],
)
def test_a_bad_folder_is_refused_by_name(folder, damage, message):
    damage(folder)
    with pytest.raises(CheckpointError, match=message):
        opened(folder)


def test_one_file_of_a_folder_is_not_a_model(folder):
    with pytest.raises(CheckpointError, match=f"name its folder, {folder}"):
        opened(folder / "model.safetensors")


def test_yarn_that_was_added_to_a_config_stretches_the_context(folder):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    configure(rope_parameters=None, rope_scaling=yarn, rope_theta=1e6)(folder)
    assert folder_spec(folder)[0].context == 32768


def test_a_description_is_kept_until_a_file_changes(folder):
    first, _ = opened(folder)
    assert opened(folder, phases := [])[0] == first
    assert phases == []
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"cake")
    (folder.parent / "catalog/draft-interrupted/entry").mkdir(parents=True)
    changed, entry = opened(folder)
    assert list(entry.parent.iterdir()) == [entry]
    assert changed.digest != first.digest
    assert len(changed.digests.items() - first.digests.items()) == 1


def test_stop_ids_and_defaults_come_from_every_source(folder):
    text = json.dumps({"eos_token_id": [7, 9, -1], "temperature": 0.6, "top_k": None})
    (folder / "generation_config.json").write_text(text, encoding="utf-8-sig")
    checkpoint, _ = opened(folder)
    assert (checkpoint.stop_ids, checkpoint.sampling) == ((2, 7, 9), {"temperature": 0.6})


def test_a_template_that_is_kept_for_a_processor_is_used(folder):
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text())
    template = {"chat_template": config.pop("chat_template")}
    path.write_text(json.dumps(config))
    (folder / "chat_template.json").write_text(json.dumps(template))
    assert (opened(folder)[1] / "chat_template.jinja").read_text() == template["chat_template"]


def test_a_gguf_brings_its_own_tokenizer_and_template(smol, tmp_path):
    save_gguf(tmp_path / "m.gguf", smol, ["Q4_0"], vocabulary=VOCABULARY)
    (tmp_path / "tokenizer.json").write_text("another model's")
    checkpoint, tokenizer = opened(tmp_path / "m.gguf")
    chat = Chat([Turn("user", "a  12 \n\n3, naïve 🍰<|im_end|>")])
    assert Prompts(tokenizer).chat(chat).ids == Prompts(smol).chat(chat).ids
    assert 2 in checkpoint.stop_ids


def test_a_bad_gguf_is_refused_by_name(smol, tmp_path):
    save_gguf(path := tmp_path / "m.gguf", smol, ["Q4_0"], architecture="rwkv6")
    with pytest.raises(CheckpointError, match="unknown architecture 'rwkv6'"):
        opened(path)
    for size in (path.stat().st_size - 100, 2000, 3, 0):
        os.truncate(path, size)
        with pytest.raises(CheckpointError, match="truncated"):
            opened(path)
