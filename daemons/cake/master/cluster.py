"""Every wanted model, as the API and the control socket see them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import trio

from cake.checkpoint.spec import CheckpointError
from cake.cluster.costs import Placed
from cake.cluster.placement import PlanError
from cake.master import discovery
from cake.master.deployment import Deployment, Shared
from cake.master.nodes import Nodes
from cake.master.state import State, Wanted
from cake.service.daemon import DRAIN_SECONDS, FatalError
from cake.service.logs import log

_RETRY_SECONDS = 30


class Cluster:
    def __init__(
        self,
        nodes: Nodes,
        search: discovery.Search | None,
        folder: Path,
        worker_wait: float,
        nursery: trio.Nursery,
    ) -> None:
        self._search, self._nursery = search, nursery
        self._deployments: dict[str, Deployment] = {}
        discovered_at = trio.current_time() + (discovery.WAIT if search else 0)
        self.shared = Shared(
            nodes, State(folder), folder / "catalog", self._taken, discovered_at, worker_wait
        )

    def models(self) -> list[Deployment]:
        return list(self._deployments.values())

    def find(self, model: str) -> Deployment | None:
        return self._deployments.get(model)

    def _taken(self, but: str) -> Iterator[Placed]:
        others = (model for model in self.models() if model.id != but)
        return (stage for model in others for plan in model.plans for stage in plan.stages)

    def problem(self) -> str | None:
        return next(filter(None, (model.problem() for model in self.models())), None)

    def status(self) -> dict[str, Any]:
        return {
            "role": "master",
            "problem": self.problem(),
            "discovery": self._search and self._search.status(),
            "nodes": [node.status() for node in self.shared.nodes.all],
            "models": [model.status() for model in self.models()],
        }

    def start(self, wanted: Wanted, vital: bool = False) -> Deployment:
        """The master gives up if a `vital` model cannot be read at the start."""
        self._deployments[wanted.id] = model = Deployment(wanted, self.shared)
        self._nursery.start_soon(self._keep_serving, model, vital)
        return model

    async def _keep_serving(self, model: Deployment, vital: bool) -> None:
        with model.scope:
            while True:
                try:
                    await model.run()
                    continue
                except (CheckpointError, PlanError) as error:
                    if vital and not model.has_served:
                        raise FatalError(str(error)) from None
                    model.enter("failed", str(error))
                except Exception as error:  # one model's fault must not end the others
                    log.error("deployment crashed", model=model.id, exc_info=True)
                    model.enter("failed", f"an internal error: {type(error).__name__}")
                finally:
                    model.plans = []
                await trio.sleep(_RETRY_SECONDS)

    async def stop(self, model: Deployment) -> None:
        with trio.CancelScope(shield=True):
            await _drain([model], "the model was unloaded")
        model.scope.cancel()
        if self._deployments.get(model.id) is model:
            del self._deployments[model.id]

    async def drain(self) -> None:
        await _drain(self.models(), "the master is shutting down")


async def _drain(models: list[Deployment], reason: str) -> None:
    """Refuse new requests, give the others time to finish, and end the rest with an error."""
    for model in models:
        model.closing = True
    for seconds in (DRAIN_SECONDS, 0.5):
        with trio.move_on_after(seconds):
            for model in models:
                await model.engine.idle()
        for model in models:
            model.engine.fail_all(reason)
