"""Every wanted model, as the API and the control socket see them."""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import trio

from cake.api.records import Observer
from cake.checkpoint.spec import CheckpointError
from cake.cluster.costs import Placed
from cake.cluster.placement import PlanError
from cake.host.builds import CHOICES
from cake.master import discovery
from cake.master.cpus import Kept, keep_for
from cake.master.deployment import Deployment, Shared
from cake.master.nodes import Nodes
from cake.master.state import State, Wanted, Where
from cake.service.daemon import DRAIN_SECONDS, FatalError
from cake.service.errors import CommandError
from cake.service.logs import log
from cake.service.tasks import Changes
from cake.wire.messages import Choice

_RETRY_SECONDS = 30
_FINISHING_SECONDS = 30 * 60  # or a client that has stopped reading could hold up a switch for ever


class Cluster:
    def __init__(
        self,
        nodes: Nodes,
        search: discovery.Search | None,
        state: State,
        folder: Path,
        worker_wait: float,
        nursery: trio.Nursery,
    ) -> None:
        self._search, self._nursery = search, nursery
        self._deployments: dict[str, Deployment] = {}
        self.jobs: dict[str, int] = {}  # the job that is using each model
        self.borrowed: set[str] = set()  # models that are loaded only for a job
        self.observe: Observer | None = None  # told of each request as it ends
        self._answers, self._changes = 0, Changes()
        discovered_at = trio.current_time() + (discovery.WAIT if search else 0)
        self.shared = Shared(
            nodes,
            state,
            folder / "catalog",
            self._taken,
            self._kept,
            self._owed,
            discovered_at,
            worker_wait,
        )

    def models(self) -> list[Deployment]:
        return list(self._deployments.values())

    def find(self, model: str) -> Deployment | None:
        return self._deployments.get(model)

    def _taken(self, but: str) -> Iterator[Placed]:
        others = (model for model in self.models() if model.id != but)
        return (stage for model in others for stage in model.placed())

    def _kept(self, behind: str) -> Kept:
        earlier = takewhile(lambda model: model.id != behind, self.models())
        own = (model for model in self.models() if model.id not in (behind, *self.borrowed))
        lasting = [stage for model in own for stage in model.placed()]
        waiters = filter(None, (model.waiter for model in earlier))
        return keep_for(waiters, self.shared.nodes.up(), lasting)

    def _owed(self, but: str) -> list[Where]:
        """The last stages of the other models that have none now, but whose nodes are all up."""
        up = {node.key for node in self.shared.nodes.up()}
        layouts = (
            self.shared.state.layout(model.wanted)
            for model in self.models()
            if model.id != but and not model.plans and model.state != "failed"
        )
        whole = (layout for layout in layouts if {where.node for where in layout} <= up)
        return [where for layout in whole for where in layout if where.memory]

    def problem(self) -> str | None:
        wanted = (model for model in self.models() if model.id not in self.borrowed)
        return next(filter(None, (model.problem() for model in wanted)), None)

    def status(self) -> dict[str, Any]:
        local = next((node.report for node in self.shared.nodes.all if node.owner), None)
        notice = local.builds.notice if local else None
        unusable = local and local.state in ("failed", "gpu lost")
        return {
            "role": "master",
            "notice": notice,
            "problem": (notice if unusable else None) or self.problem(),
            "discovery": self._search and self._search.status(),
            "nodes": [node.status() for node in self.shared.nodes.all],
            "models": [model.status() for model in self.models()],
        }

    def choose_build(self, name: str, build: str, who: str) -> None:
        """A node that is not connected hears of it when it next is."""
        nodes, state = self.shared.nodes.all, self.shared.state
        if build not in CHOICES:
            raise CommandError(f"{build!r} is not a build; choose one of {', '.join(CHOICES)}")
        if not (node := next((node for node in nodes if node.name == name), None)):
            known = ", ".join(node.name for node in nodes) or "none"
            raise CommandError(f"there is no node named {name!r}; the nodes are: {known}")
        others = {name for other in nodes if other is not node for name in other.names}
        own, before = [name for name in node.names if name not in others], dict(state.builds)
        if not own:
            raise CommandError(f"{name} cannot be told from its namesake until it has connected")
        for stale in own:
            state.builds.pop(stale, None)
        state.builds[own[-1]] = choice = Choice(build, time.time_ns())
        try:
            state.save()
        except OSError as error:
            state.builds.clear()
            state.builds.update(before)
            raise CommandError(f"cannot save the choice: {error.strerror}") from None
        log.info("build chosen", node=node.name, build=build, by=who)
        self._nursery.start_soon(node.send, choice)
        self.shared.nodes.changes.announce()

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
            await _drain([model], "the model was unloaded", model.engine.idle)
        model.scope.cancel()
        if self._deployments.get(model.id) is model:
            del self._deployments[model.id]
            self.shared.state.release(model.wanted)

    @contextmanager
    def answering(self) -> Iterator[None]:
        """A response is still being written after its model has done with it."""
        self._answers += 1
        try:
            yield
        finally:
            self._answers -= 1
            self._changes.announce()

    async def finish(self) -> None:
        """Let the running requests end, however long they are."""
        log.info("finishing the running requests")
        reason = "the master is changing its build"
        await _drain(self.models(), reason, self._until_answered, _FINISHING_SECONDS)

    async def drain(self) -> None:
        await _drain(self.models(), "the master is shutting down", self._until_answered)

    async def _until_answered(self) -> None:
        await self._changes.until(lambda: not self._answers)


async def _drain(
    models: list[Deployment],
    reason: str,
    until_done: Callable[[], Awaitable[None]],
    patience: float = DRAIN_SECONDS,
) -> None:
    """Refuse new requests, give the others time to finish, and end the rest with an error."""
    for model in models:
        model.closing = True
    for seconds in (patience, 0.5):
        with trio.move_on_after(seconds):
            await until_done()
        for model in models:
            model.engine.fail_all(reason)
