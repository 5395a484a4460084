"""Logits against transformers': whole, split, chunked and batched, on each back end."""

import pytest

from cake.checkpoint.families import FAMILIES
from cake.kernels.cpu.backend import Cpu
from cake.kernels.reference import Reference
from tests.families import CASES, WHOLE, random_model, save_bare, worst_error

BACKENDS = {"cpu": Cpu, "reference": lambda dtype: Reference("cpu", dtype)}
EXACT = 2e-5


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
