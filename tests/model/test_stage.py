"""Logits against transformers': whole, split, chunked and batched, on each back end."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from cake.checkpoint.catalog import open_checkpoint
from cake.checkpoint.spec import KINDS
from cake.kernels.cpu.backend import Cpu
from cake.kernels.reference import Reference
from cake.model.stage import Stage
from cake.model.weights import Weights
from cake.wire.stages import Span
from tests import weights
from tests.models import save, save_gguf, tiny_model

BACKENDS = {"cpu": Cpu, "reference": lambda dtype: Reference("cpu", dtype)}
SHORT = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT


def worst_error(model, path, catalog, ops, cuts):
    checkpoint, _ = open_checkpoint(str(path), catalog, lambda *progress: None)
    spec = checkpoint.spec
    stages = [
        Stage(ops, spec, range(*ends), Weights(ops, checkpoint.tensors, lambda done: None), 8, 99)
        for ends in pairwise([0, *cuts, spec.layers])
    ]
    tokens = np.random.default_rng(0).integers(0, spec.vocabulary, (2, 90))
    expected = model(torch.tensor(tokens)).logits.numpy()
    tables, worst = [(5, 0, 3), (7, 1, 2)], 0
    for before, after in pairwise([(0, 0), (40, 3), (41, 70), (89, 71), (90, 90)]):
        spans = [Span(a, z - a, table) for a, z, table in zip(before, after, tables, strict=True)]
        rows = [(index, p) for index in range(2) for p in range(before[index], after[index])]
        values = np.array([tokens[row] for row in rows])
        for stage in stages:
            values = stage.forward(values, spans, range(len(rows)))
        wanted = np.array([expected[row] for row in rows])
        worst = max(worst, np.linalg.norm(values - wanted) / np.linalg.norm(wanted))
    return worst


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("changes", "cuts"),
    [
        ({}, []),
        ({"tie_word_embeddings": True, "attention_bias": True}, [1, 3]),
        ({"mlp_bias": True, "head_dim": 32, "rope_parameters": LLAMA3}, [2]),
        ({"rope_parameters": {"rope_type": "yarn"} | SHORT}, [2]),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, []),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, []),
    ],
)
def test_sharded_safetensors(backend, changes, cuts, smol, tmp_path):
    model = tiny_model(vocab_size=333, **changes)
    folder = save(model, tmp_path / "model", smol, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert worst_error(model, folder, tmp_path, BACKENDS[backend]("float32"), cuts) < 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "bound"), [("float32", 1e-5), ("float16", 0.08), ("bfloat16", 0.08)]
)
def test_gguf_that_mixes_every_kind(backend, dtype, bound, smol, tmp_path):
    assert set(KINDS) == set(weights.KINDS)
    model = save_gguf(tmp_path / "m.gguf", smol, KINDS)
    assert worst_error(model, tmp_path / "m.gguf", tmp_path, BACKENDS[backend](dtype), [1]) < bound
