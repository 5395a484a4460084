"""A plan brought to life: every stage assigned, loaded and joined into a ring."""

import secrets
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import asdict
from itertools import pairwise
from typing import Any, TypeVar

import trio

from cake.checkpoint.catalog import Checkpoint
from cake.cluster.costs import Placed
from cake.cluster.placement import Plan
from cake.host.requests import describe_cpus
from cake.master.counts import StageCounts
from cake.master.node import Node
from cake.master.nodes import Nodes
from cake.master.transfer import send_weights
from cake.net.link import HANDSHAKE_SECONDS, Link, LinkError, PeerError, dial
from cake.service.progress import ProgressLog
from cake.service.tasks import Changes, background, race
from cake.wire.messages import Progress, Ready
from cake.wire.stages import PAGE_TOKENS, Assign, Blob, Loaded, Masks, Route, Sampled, Step, Want

_EXPLAINING_SECONDS = 3

Result = TypeVar("Result")


class StageError(Exception):
    """A stage failed, and with it the pipeline."""

    def __init__(self, message: str, node: str, lasting: bool) -> None:
        super().__init__(message)
        self.node, self.lasting = node, lasting


class Stage:
    def __init__(self, node: Node, placed: Placed) -> None:
        assert node.address
        assert node.session
        self.node, self.address, self.session = node, node.address, node.session
        self.placed, self.layers, self.id = placed, placed.layers, secrets.token_bytes(16)
        self.progress = Progress("assigned", 0, 0)
        self.ready, self.loaded, self.counts = False, Loaded("", ()), StageCounts()

    def __str__(self) -> str:
        return f"layers {self.layers[0]}-{self.layers[-1]} on {self.node.name}"

    def status(self) -> dict[str, Any]:
        parts = vars(self.progress) | vars(self.loaded) | vars(self.counts)
        return describe_stage(self.node, self.placed) | parts

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (LinkError, OSError) as error:
            lasting = isinstance(error, PeerError) and error.lasting
            raise StageError(f"{self}: {error}", self.placed.slot.node, lasting) from None


def describe_stage(node: Node, placed: Placed) -> dict[str, Any]:
    slot = placed.slot
    return {
        "node": node.name,
        "device": slot.device,
        "cpus": describe_cpus(slot.claim.cpus),
        "first_layer": placed.layers[0],
        "last_layer": placed.layers[-1],
        "memory": placed.need._asdict() | {"offered": min(slot.memory, slot.pool_memory)},
    }


class Ring:
    """Steps go in at the first stage, and their results come out of the last in the same order."""

    def __init__(self, stages: list[Stage], links: list[Link], row_bytes: int) -> None:
        self._stages, self._links, self._row_bytes = stages, links, row_bytes

    def describe(self, stage: int) -> str:
        return str(self._stages[stage])

    def count(self, sampled: Sampled, rows: int) -> None:
        for index, stage in enumerate(self._stages):
            last = stage is self._stages[-1]
            sent = 4 * len(sampled.tokens) if last else rows * self._row_bytes
            stage.counts.add(sampled.times[2 * index], sampled.times[2 * index + 1], sent)

    async def send(self, step: Step) -> None:
        await self._using(0, self._links[0].send(step))

    async def send_masks(self, masks: Masks) -> None:
        await self._using(-1, self._links[-1].send(masks))

    async def receive(self) -> Sampled:
        return await self._using(-1, self._links[-1].receive(Sampled))

    async def _using(self, stage: int, operation: Awaitable[Result]) -> Result:
        """A failing stage drops its links before its worker says why, so that is waited for."""
        try:
            return await operation
        except LinkError:
            await trio.sleep(_EXPLAINING_SECONDS)
            with self._stages[stage].blamed():
                raise


class Pipeline:
    def __init__(
        self, model: str, checkpoint: Checkpoint, plan: Plan, dtype: str, nodes: Nodes
    ) -> None:
        self._model, self._checkpoint, self._dtype, self._nodes = model, checkpoint, dtype, nodes
        up = {node.key: node for node in nodes.up()}
        self.plan, self.stages = (
            plan,
            [Stage(up[placed.slot.node], placed) for placed in plan.stages],
        )
        self._changes = Changes()

    async def fetch(self) -> None:
        """Only get the weights onto the workers' disks."""
        async with background() as nursery:
            await self._start(nursery, load=False)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Ring]:
        """The block is interrupted by a StageError if any stage fails."""
        with ExitStack() as stack:
            async with background() as nursery:
                await self._start(nursery, load=True)
                routes = [Route(a.node.ways_to(b.node), b.id) for a, b in pairwise(self.stages)]
                links = []
                for stage, route in zip(self.stages, [*routes, Route()], strict=True):
                    with stage.blamed():
                        link = await dial(stage.address, self._nodes.identity, stage.id)
                        links.append(stack.enter_context(link))
                        await link.send(route)
                        await link.receive(Ready, within=3 * HANDSHAKE_SECONDS)
                yield Ring(self.stages, links, 4 * self._checkpoint.spec.hidden)

    async def _start(self, nursery: trio.Nursery, load: bool) -> None:
        for stage in self.stages:
            nursery.start_soon(self._hold, stage, load)
        await self._changes.until(lambda: all(stage.ready for stage in self.stages))

    async def _hold(self, stage: Stage, load: bool) -> None:
        async def watch_session() -> None:
            await self._nodes.changes.until(lambda: stage.node.session != stage.session)
            raise LinkError(stage.node.error or "the worker restarted")

        with stage.blamed():
            await race(watch_session, lambda: self._assign(stage, load))

    async def _assign(self, stage: Stage, load: bool) -> None:
        assign = self._assignment(stage, load)
        tensors = {b.digest: self._checkpoint.tensors[name] for name, b in assign.tensors.items()}
        progress = ProgressLog(model=self._model, node=stage.node.name)
        with await self._nodes.open(stage.node, stage.address) as link:
            await link.send(assign)
            async with background() as nursery:
                while True:
                    message = await link.receive(Progress, Want, Ready, Loaded)
                    if isinstance(message, Want):
                        nursery.start_soon(send_weights, link, message, tensors)
                    elif isinstance(message, Progress):
                        stage.progress = message
                        progress.note(message)
                    else:
                        stage.loaded = message if isinstance(message, Loaded) else stage.loaded
                        stage.ready = True
                        self._changes.announce()

    def _assignment(self, stage: Stage, load: bool) -> Assign:
        checkpoint, blobs = self._checkpoint, {}
        for name, tensor in checkpoint.needed(stage.layers).items():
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
            device=stage.placed.slot.device,
            dtype=self._dtype,
            pages=self.plan.kv_tokens // PAGE_TOKENS,
            step_tokens=self.plan.rows,
            memory=sum(stage.placed.need),
            load=load,
            window_pages=self.plan.stores.window_pages,
            states=self.plan.stores.states,
            **stage.placed.slot.claim._asdict(),
        )
