"""What cakectl can ask of a master. Long commands stream `{"model": status}` as they go."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import permutations
from operator import itemgetter
from typing import Any

import trio
from pydantic import ValidationError

from cake.api.calls import call
from cake.checkpoint import catalog, library
from cake.checkpoint.spec import CheckpointError
from cake.cluster.placement import PlanError
from cake.master.cluster import Cluster
from cake.master.cpus import refuse_impossible
from cake.master.deployment import Deployment
from cake.master.node import Node
from cake.master.state import Wanted
from cake.service.control import CALLER, Handler, Send
from cake.service.errors import CommandError
from cake.service.logs import log
from cake.service.tasks import background

Arguments = dict[str, Any]


class Commands:
    def __init__(self, cluster: Cluster, defaults: Arguments) -> None:
        """`defaults` are the model options that the master was started with."""
        self._cluster, self._defaults, self._state = cluster, defaults, cluster.shared.state

    def table(self) -> dict[str, Handler]:
        handlers = self.chat, self.load, self.unload, self.plan, self.pull, self.models, self.rm
        every = *handlers, self.engine_build, self.links
        return {handler.__name__: partial(explained, handler) for handler in every}

    def _wanted(self, arguments: Arguments) -> Wanted:
        given = {name: value for name, value in arguments.items() if value is not None}
        wanted = Wanted.model_validate(self._defaults | given)
        refuse_impossible(wanted, self._cluster.shared.nodes.all)
        return wanted

    async def chat(self, arguments: Arguments, send: Send) -> None:
        cluster, path = self._cluster, "/v1/chat/completions"
        with cluster.answering():
            result = await call(
                cluster, path, arguments["body"], emit=send, observe=cluster.observe
            )
        if result.status != 200:
            raise CommandError(result.body["error"]["message"])

    async def load(self, arguments: Arguments, send: Send) -> None:
        """A model that is refused is not kept as wanted. If the caller leaves, loading goes on."""
        wanted = self._wanted(arguments)
        running = self._cluster.find(wanted.id)
        if running and (running.closing or running.wanted != wanted):
            raise CommandError(f"{wanted.id} is loaded with other options; unload it first")
        self._state.models[wanted.id] = wanted
        self._state.save()
        self._cluster.borrowed.discard(wanted.id)
        model = running or self._cluster.start(wanted)
        log.info("load asked for", model=wanted.id)
        async with _watching(model, send):
            while model.problem() and not model.is_stuck:  # noqa: ASYNC110
                await trio.sleep(0.05)
        if problem := model.problem():
            if not running:
                await self._forget(model)
            raise CommandError(model.error or problem)

    async def unload(self, arguments: Arguments, send: Send) -> None:
        if not (model := self._cluster.find(arguments["id"])):
            raise CommandError(f"{arguments['id']} is not loaded; see `cakectl models`")
        if job := self._cluster.jobs.get(model.id):
            raise CommandError(f"job {job} is using {model.id}; run `cakectl cancel {job}` first")
        log.info("unload asked for", model=model.id)
        await self._forget(model)

    async def _forget(self, model: Deployment) -> None:
        self._state.models.pop(model.id, None)
        self._state.save()
        await self._cluster.stop(model)

    async def plan(self, arguments: Arguments, send: Send) -> None:
        model = Deployment(self._wanted(arguments), self._cluster.shared)
        async with _watching(model, send), model.planning(*await model.read()) as planner:
            nodes, layout = self._cluster.shared.nodes.up(), self._state.layout(model.wanted)
            result = planner.describe(planner.plan_near(nodes, layout))
        await send({"result": result})

    async def pull(self, arguments: Arguments, send: Send) -> None:
        model = Deployment(Wanted.model_validate(arguments), self._cluster.shared)
        async with _watching(model, send):
            await model.read()

    async def models(self, arguments: Arguments, send: Send) -> None:
        sizes = await trio.to_thread.run_sync(library.downloaded)
        loaded = {model.id: (model.state, model.wanted.source) for model in self._cluster.models()}
        sources = {source for _, source in loaded.values()}
        entries = loaded | {name: ("downloaded", name) for name in sizes if name not in sources}
        listed = [
            {"id": name, "state": state, "size": sizes.get(source)}
            for name, (state, source) in entries.items()
        ]
        await send({"result": listed})

    async def rm(self, arguments: Arguments, send: Send) -> None:
        name = arguments["id"]
        wanted = (model.wanted for model in self._cluster.models())
        if using := [model.id for model in wanted if name in (model.source, model.draft)]:
            raise CommandError(f"{name} is in use; run `cakectl unload {using[0]}` first")
        await trio.to_thread.run_sync(library.delete, name)
        await trio.to_thread.run_sync(catalog.prune, self._cluster.shared.catalog)
        log.info("model deleted", model=name)

    async def engine_build(self, arguments: Arguments, send: Send) -> None:
        self._cluster.choose_build(arguments["node"], arguments["build"], CALLER.get())

    async def links(self, arguments: Arguments, send: Send) -> None:
        found = []

        async def try_link(node: Node, other: Node) -> None:
            reached = await node.reach(other)
            way = {"from": node.name, "to": other.name}
            found.append(way | {"seconds": reached.seconds, "error": reached.error})

        async with trio.open_nursery() as nursery:
            for pair in permutations(self._cluster.shared.nodes.up(), 2):
                nursery.start_soon(try_link, *pair)
        await send({"result": sorted(found, key=itemgetter("from", "to"))})


async def explained(
    handler: Callable[[Arguments, Send], Any], arguments: Arguments, send: Send
) -> None:
    try:
        await handler(arguments, send)
    except (CheckpointError, PlanError, ValidationError, OSError) as error:
        raise CommandError(str(error)) from None


@asynccontextmanager
async def _watching(model: Deployment, send: Send) -> AsyncIterator[None]:
    async def report() -> None:
        while True:
            with trio.move_on_after(5, shield=True):  # a cut frame would spoil the reply
                await send({"model": model.status()})
            await trio.sleep(0.1)

    async with background() as nursery:
        nursery.start_soon(report)
        yield
