"""A whole tiny model of every family on the kernels, against transformers."""

import pytest

from cake.kernels.cuda.backend import Cuda
from cake.kernels.cuda.tuned import Tuned
from tests.families import CASES, CHUNKED, WHOLE, random_model, save_bare, worst_error

pytestmark = pytest.mark.triton

# The interpreter is slow, so there it is a long step for two sequences, a short one, and a token.
BRIEF = [(63, 2), (65, 3), (66, 3)]


@pytest.mark.parametrize("family", CASES)
def test_logits(card, family, tmp_path):
    model = random_model(family)
    folder = save_bare(model, tmp_path / "model")
    if card.device.type == "cpu":
        assert worst_error(model, folder, tmp_path, Tuned(card, "float32"), steps=BRIEF) < 5e-5
        return
    for steps in ([(1, 0), *CHUNKED], WHOLE):
        ops = Cuda(card, "float32")
        assert worst_error(model, folder, tmp_path, ops, steps=steps) < 5e-5
        assert ops.notes == []
