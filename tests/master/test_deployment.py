from types import SimpleNamespace

import pytest

from cake.api.errors import ApiError
from cake.api.serving import Request
from cake.master.deployment import Deployment
from cake.master.state import Wanted
from cake.service.tasks import Changes


@pytest.mark.parametrize("end", ["unloaded", "failed"])
async def test_a_request_that_was_being_prepared_as_its_model_went_is_refused(end):
    shared = SimpleNamespace(nodes=SimpleNamespace(changes=Changes()))
    model, request = (
        Deployment(Wanted(id="m", source="m"), shared),
        Request([1], 1, {}, frozenset()),
    )
    model.enter("ready")
    with model.generate(request):
        assert model.engine.status()["waiting"] == 1
    if end == "unloaded":
        model.scope.cancel()
    else:
        model.enter("failed", "no reason")
    with pytest.raises(ApiError, match=end):
        model.generate(request)
