"""Logits against transformers': whole, split, chunked and batched, on each back end."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cake.checkpoint.catalog import open_checkpoint
from cake.checkpoint.families import FAMILIES
from cake.kernels.cpu.backend import Cpu
from cake.kernels.reference import Reference
from tests.families import (
    CASES,
    SHORT,
    SIZES,
    WHOLE,
    WINDOW,
    longrope,
    random_model,
    randomise,
    save_bare,
    text_config,
    worst_error,
)
from tests.ggufs import ARCHITECTURES, ASSUMED, write_gguf
from tests.models import save_gguf
from tests.weights import GGUF_KINDS

BACKENDS = {"cpu": Cpu, "reference": lambda dtype: Reference("cpu", dtype)}
EXACT = 2e-5


@pytest.fixture
def reference():
    return Reference("cpu", "float32")


def test_every_family_has_a_case():
    assert [family.name for family in FAMILIES] == list(CASES)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", CASES)
def test_a_family_matches_transformers(family, backend, tmp_path):
    model, ops = random_model(family), BACKENDS[backend]("float32")
    folder = save_bare(model, tmp_path / "model", max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert worst_error(model, folder, tmp_path, ops, cuts=[], steps=WHOLE) < EXACT
    assert worst_error(model, folder, tmp_path, ops, cuts=[1, 3]) < EXACT


@pytest.mark.parametrize("family", [name.removesuffix("_text") for name in ARCHITECTURES])
def test_a_family_from_a_split_gguf(family, reference, smol, tmp_path):
    model = random_model(family, **ASSUMED.get(family, {}))
    write_gguf(model, tmp_path / "m.gguf", smol, split_max_tensors=20)
    first, *others = sorted(tmp_path.glob("m-*.gguf"))
    assert others
    assert worst_error(model, first, tmp_path, reference) < EXACT


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"head_dim": 12, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {"sliding_window": 5, "norm_topk_prob": True}),  # which Llama's code ignores
        ("smollm3", {"use_sliding_window": True, "sliding_window": 33}),
        ("mistral", {"sliding_window": 512}),
        ("phi3", {"rope_parameters": {"rope_type": "default"}, "sliding_window": None}),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 4}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": True}),
        ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 2}),
        ("qwen3_5", {"rope_parameters": {"rope_type": "yarn"} | SHORT}),
    ],
)
def test_other_settings(family, changes, reference, tmp_path):
    model = random_model(family, **changes)
    assert worst_error(model, save_bare(model, tmp_path / "model"), tmp_path, reference) < EXACT


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe"])
def test_experts_saved_as_one_tensor(family, reference, tmp_path):
    model = random_model(family)
    folder = save_bare(model, tmp_path / "model", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(folder / "model.safetensors"))
    assert worst_error(model, folder, tmp_path, reference) < EXACT


def test_a_mistral_that_lists_its_layers_is_windowed_only_there(reference, tmp_path):
    settings = SIZES | WINDOW | {"layer_types": ["sliding_attention", "full_attention"] * 2}
    model = randomise(transformers.MinistralForCausalLM(transformers.MinistralConfig(**settings)))
    config = save_bare(model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "mistral"}))
    assert worst_error(model, config.parent, tmp_path, reference) < EXACT


def test_tied_weights_saved_under_the_heads_name(reference, tmp_path):
    model = random_model("qwen3")
    file = save_bare(model, tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file)
    assert worst_error(model, file.parent, tmp_path, reference) < EXACT


def test_the_reference_attends_a_few_rows_at_a_time(reference, tmp_path, monkeypatch):
    monkeypatch.setattr("cake.kernels.reference._SCORES_AT_ONCE", 2000)
    model = random_model("gpt_oss")
    assert worst_error(model, save_bare(model, tmp_path / "model"), tmp_path, reference) < EXACT


def test_longrope_follows_the_loaded_context_and_not_the_request(tmp_path):
    model = random_model("phi3", **longrope(6, original=128))
    folder = save_bare(model, tmp_path / "model")
    spec = open_checkpoint(str(folder), tmp_path, lambda *progress: None)[0].spec
    tables = {}
    for length in (128, 129):
        model(torch.zeros(1, length, dtype=torch.long))
        tables[length] = model.model.rotary_emb.inv_freq.tolist()
        assert spec.within(length).rope.frequencies == pytest.approx(tables[length])
    assert tables[128] != tables[129]


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_CLIP = _VISION | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
MULTIMODAL = {  # the text model's family, changes to it, and the vision model
    "llava": ("llama", {}, _CLIP),
    "qwen2_vl": ("qwen2", _SECTIONS | {"hidden_size": 64}, _QWEN | {"embed_dim": 16}),
    "qwen2_5_vl": ("qwen2", _SECTIONS | {"hidden_size": 64}, _QWEN),
    "qwen3_vl": ("qwen3", _SECTIONS, _QWEN),
    "mistral3": ("mistral", {}, _CLIP),
    "gemma3": ("gemma3", {}, _CLIP),
    "exaone4_5": ("exaone4", {}, _QWEN | {"num_key_value_heads": 2}),
    "qwen3_vl_moe": ("qwen3_moe", _SECTIONS, _QWEN),
    "qwen3_5": ("qwen3_5", {}, _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", {}, _QWEN),
}


def test_every_multimodal_type_has_a_case():
    assert [name for family in FAMILIES for name in family.multimodal] == list(MULTIMODAL)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_part_of_a_multimodal_checkpoint(name, reference, tmp_path):
    family, changes, vision = MULTIMODAL[name]
    text = json.loads(text_config(family, **changes).to_json_string(use_diff=False))
    if "_vl" in name:
        text["model_type"] = f"{name}_text"
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=dict(vision))
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config))
    folder = save_bare(model, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    assert any("vis" in stored for stored in tensors)
    if name == "qwen3_vl_moe":  # as its makers saved it
        tensors |= {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}
    save_file(tensors | {"mtp.fc.weight": torch.ones(2, 2)}, folder / "model.safetensors")
    assert worst_error(model, folder, tmp_path, reference) < EXACT


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "bound"), [("float32", EXACT), ("float16", 0.08), ("bfloat16", 0.08)]
)
def test_gguf_that_mixes_every_kind(backend, dtype, bound, smol, tmp_path):
    model = save_gguf(tmp_path / "m.gguf", smol, GGUF_KINDS)
    assert sum(parameter.dim() == 2 for parameter in model.parameters()) >= len(GGUF_KINDS)
    assert worst_error(model, tmp_path / "m.gguf", tmp_path, BACKENDS[backend](dtype)) < bound


@pytest.mark.parametrize("family", ["phi3", "mixtral", "gpt_oss", "qwen3_5_moe"])
def test_quantising_follows_every_arrangement_of_rows(family, reference, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}
    model = random_model(family, **sizes)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and "bias" not in name and "conv" not in name:
            # Whole numbers up to 127 in every block of either axis, which Q8_0 holds exactly.
            parameter.copy_((parameter * 512).round().clamp(-127, 127) / 512)
            rows, columns = (torch.arange(size) for size in parameter.shape[-2:])
            parameter[..., (rows[:, None] - columns) % 32 == 0] = 127 / 512
    folder = save_bare(model, tmp_path / "model")
    assert worst_error(model, folder, tmp_path, reference, quantize="q8_0") < 5 * EXACT
    checkpoint, _ = open_checkpoint(str(folder), tmp_path, lambda *progress: None, "q8_0")
    ups = [t for name, t in checkpoint.tensors.items() if re.search(r"(up|up\.\d)$", name)]
    assert {tensor.kind for tensor in ups} == {"Q8_0"}
