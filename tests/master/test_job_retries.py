from types import SimpleNamespace

import pytest

from cake.api.calls import Result
from cake.master.deployment import Deployment
from cake.master.jobs import run
from cake.master.jobs.lines import Line
from cake.master.jobs.store import Job
from cake.master.state import Wanted
from cake.service.tasks import Changes


@pytest.mark.parametrize(("state", "status"), [("waiting for capacity", 200), ("recovering", 503)])
async def test_a_line_outlasts_outages_but_not_a_pipeline_that_breaks_under_it(
    state, status, monkeypatch, autojump_clock
):
    wanted, statuses = Wanted(id="m", source="m"), iter([503] * 20 + [200])
    model = Deployment(wanted, SimpleNamespace(nodes=SimpleNamespace(changes=Changes())))
    cluster = SimpleNamespace(find=lambda id: model, observe=None)

    async def call(*request, **options):
        model.enter(state)
        return Result(next(statuses), {}, "id")

    async def heal(self):
        model.enter("ready")

    monkeypatch.setattr(run, "call", call)
    monkeypatch.setattr(run.Run, "_until_ready", heal)
    running = run.Run(Job(id=1, name="j", wanted=wanted, total=1), cluster, None, bool)
    assert (await running._answer(Line(1, "a", "/v1/completions", b"{}"))).status == status
