import os

import pytest

from cake.kernels.cuda.card import Card
from tests.kernels.cuda.simulation import SimulatedCard, interpreted


@pytest.fixture
def card(monkeypatch, tmp_path):
    """The real card under `make gpu-check`, and otherwise the interpreter."""
    if os.environ.get("TEST_ON_CARD"):
        yield Card.find()
        return
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    with interpreted():
        yield SimulatedCard()
        monkeypatch.undo()  # later, it would put the interpreter's patches back for good
