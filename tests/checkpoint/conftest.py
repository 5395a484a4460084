import pytest

from tests.families import random_model
from tests.ggufs import write_gguf


@pytest.fixture(scope="module")
def model():
    return random_model("qwen3")


@pytest.fixture(scope="module")
def whole(model, smol, tmp_path_factory):
    return write_gguf(model, tmp_path_factory.mktemp("gguf") / "m.gguf", smol)
