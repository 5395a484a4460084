import pytest
from hypothesis import HealthCheck, settings

from cake.checkpoint.locate import locate
from tests.daemons import Site, described
from tests.lan import open_lan
from tests.models import SMOL, save, tiny_model

_UNTIMED = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, **_UNTIMED)
settings.register_profile("long", derandomize=False, max_examples=2000, **_UNTIMED)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The files that mostly wait go first, so that the others compute meanwhile."""
    first = ["test_healing.py", "test_switching.py"]
    items.sort(key=lambda item: (item.path.name not in first, item.path.parent.name != "master"))


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    """SmolLM2-135M-Instruct's folder, downloaded on first use."""
    return described(locate(SMOL, lambda *progress: None), tmp_path_factory.mktemp("catalog"))


@pytest.fixture(scope="session")
def tiny(smol, tmp_path_factory):
    """A four-layer model that loads at once and never stops by itself."""
    model = tiny_model(max_position_embeddings=8192, tie_word_embeddings=True)
    folder = save(model, tmp_path_factory.mktemp("tiny"), smol)
    return described(folder, tmp_path_factory.mktemp("catalog"))


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def lan():
    with open_lan() as lan:
        yield lan


@pytest.fixture
def home(lan):
    """The master's host, from which the test itself connects."""
    with lan.host().entered() as host:
        yield host
