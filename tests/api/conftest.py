import pytest
from structlog.testing import capture_logs

from tests.scripted import FAMILIES, Scripted, Stage, family_prompts, serving


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    stage = Stage({name: Scripted(name, family_prompts(folder, name)) for name in FAMILIES})
    stage.records = []
    with capture_logs(), serving(stage, observe=stage.records.append) as address:
        stage.url = f"http://{address}"
        yield stage


@pytest.fixture
def stage(scripted):
    """A server of scripted models, one for each family's markup."""
    for model in scripted.values():
        model.reset()
    return scripted
