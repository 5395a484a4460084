"""A plan brought to life: every stage assigned, loaded and joined into a ring."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from cake.checkpoint.catalog import Checkpoint
from cake.master.nodes import Node, Nodes
from cake.master.transfer import send_weights
from cake.net.link import HANDSHAKE_SECONDS, Link, LinkError, dial
from cake.service.progress import ProgressLog
from cake.service.tasks import Changes, background, race
from cake.wire.messages import Assign, Blob, Progress, Ready, Route, Sampled, Step, Want


class StageError(Exception):
    """A stage failed, and with it the pipeline. The message names the node."""


class Stage:
    def __init__(self, node: Node, device: str, layers: range) -> None:
        self.node, self.device, self.layers = node, device, layers
        self.id, self.session = secrets.token_bytes(16), node.session or ""
        self.progress = Progress("assigned", 0, 0)
        self.ready = False

    def status(self) -> dict[str, Any]:
        layers = {"first_layer": self.layers[0], "last_layer": self.layers[-1]}
        return {"node": self.node.name, "device": self.device, **layers, **asdict(self.progress)}

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (LinkError, OSError) as error:
            raise StageError(
                f"layers {self.layers[0]}-{self.layers[-1]} on {self.node.name}: {error}"
            ) from None


@dataclass(frozen=True)
class Plan:
    stages: list[Stage]
    context: int
    pages: int
    step_tokens: int
    dtype: str


class Ring:
    """Steps go in at the first stage, and their results come out of the last in the same order."""

    def __init__(self, stages: list[Stage], links: list[Link]) -> None:
        self._stages, self._links = stages, links

    async def send(self, step: Step) -> None:
        with self._stages[0].blamed():
            await self._links[0].send(step)

    async def receive(self) -> Sampled:
        with self._stages[-1].blamed():
            return await self._links[-1].receive(Sampled)


class Pipeline:
    def __init__(self, model: str, checkpoint: Checkpoint, plan: Plan, nodes: Nodes) -> None:
        self._model, self._checkpoint, self._plan, self._nodes = model, checkpoint, plan, nodes
        self._changes = Changes()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Ring]:
        """The block is interrupted by a StageError if any stage fails."""
        stages = self._plan.stages
        with ExitStack() as stack:
            async with background() as nursery:
                for stage in stages:
                    nursery.start_soon(self._hold, stage)
                await self._changes.until(lambda: all(stage.ready for stage in stages))
                routes = [*(_route(*pair) for pair in pairwise(stages)), Route()]
                links = []
                for stage, route in zip(stages, routes, strict=True):
                    with stage.blamed():
                        link = await dial(stage.node.address, self._nodes.identity, stage.id)
                        links.append(stack.enter_context(link))
                        await link.send(route)
                        await link.receive(Ready, within=HANDSHAKE_SECONDS + 2)
                yield Ring(stages, links)

    async def _hold(self, stage: Stage) -> None:
        async def watch_session() -> None:
            await self._nodes.changes.until(lambda: stage.node.session != stage.session)
            raise LinkError(stage.node.error or "the worker restarted")

        with stage.blamed():
            await race(watch_session, lambda: self._assign(stage))

    async def _assign(self, stage: Stage) -> None:
        assign = self._assignment(stage)
        tensors = {b.digest: self._checkpoint.tensors[name] for name, b in assign.tensors.items()}
        progress = ProgressLog(model=self._model, node=stage.node.name)
        with await dial(stage.node.address, self._nodes.identity) as link:
            await link.send(assign)
            async with background() as nursery:
                while True:
                    message = await link.receive(Progress, Want, Ready)
                    if isinstance(message, Want):
                        nursery.start_soon(send_weights, link, message, tensors)
                    elif isinstance(message, Progress):
                        stage.progress = message
                        progress.note(message)
                    else:
                        stage.ready = True
                        self._changes.announce()

    def _assignment(self, stage: Stage) -> Assign:
        checkpoint, plan, blobs = self._checkpoint, self._plan, {}
        for name in checkpoint.spec.shapes(stage.layers):
            tensor = checkpoint.tensors[name]
            place = (tensor.path, tensor.offset) if stage.node.owner else (None, 0)
            blobs[name] = Blob(
                checkpoint.digests[name], tensor.size, tensor.kind, tensor.shape, *place
            )
        return Assign(
            session=stage.session,
            stage=stage.id,
            model=self._model,
            model_digest=checkpoint.digest,
            spec=asdict(checkpoint.spec),
            first_layer=stage.layers[0],
            last_layer=stage.layers[-1],
            tensors=blobs,
            device=stage.device,
            dtype=plan.dtype,
            pages=plan.pages,
            step_tokens=plan.step_tokens,
        )


def _route(stage: Stage, following: Stage) -> Route:
    """What the master dials on loopback, another machine dials at the master's address."""
    host, port = following.node.address
    if following.node.address.is_loopback and not stage.node.address.is_loopback:
        host = stage.node.master_host
    return Route((host, port), following.id)
