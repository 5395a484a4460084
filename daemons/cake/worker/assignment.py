"""One stage's life: check, fetch, load, report ready, and last until the master hangs up."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from cake.net.identity import Identity
from cake.net.link import Link, LinkError, PeerError
from cake.service.logs import log
from cake.service.progress import ProgressLog
from cake.service.tasks import Changes, race
from cake.wire.messages import Failure, Progress, Ready
from cake.wire.stages import Assign, Load, Loaded, Piece
from cake.worker.cache import CacheError
from cake.worker.processes import Processes, StageProcess
from cake.worker.store import Store


class Assignment:
    def __init__(self, assign: Assign, link: Link, changes: Changes) -> None:
        self._assign, self._link, self._changes = assign, link, changes
        self._context = {
            "model": assign.model,
            "layers": f"{assign.first_layer}-{assign.last_layer}",
        }
        self._log, self._progress = ProgressLog(**self._context), Progress("assigned", 0, 0)
        self.process: StageProcess | None = None
        self.device = assign.device

    def status(self) -> dict[str, Any]:
        assign = self._assign
        layers = {"first_layer": assign.first_layer, "last_layer": assign.last_layer}
        pid = self.process.process.pid if self.process else None
        return {
            "model": assign.model,
            "device": assign.device,
            **layers,
            **vars(self._progress),
            "pid": pid,
        }

    async def run(
        self, target: str, store: Store, processes: Processes, identity: Identity
    ) -> None:
        log.info("assigned", model_digest=self._assign.model_digest, **self._context)
        try:
            async with store.provide(self._assign.tensors, self._link, self._tell) as tensors:
                if self._assign.load:
                    assign = replace(self._assign, tensors=tensors, device=target)
                    await self._run_stage(Load(assign, identity.secret), processes)
                else:
                    await self._link.send(Ready())
                    await self._until_hung_up()
            log.info("released", **self._context)
        except (LinkError, CacheError, OSError) as error:
            log.error("stage failed", error=str(error), **self._context)
            lasting = (
                error.lasting if isinstance(error, PeerError) else not isinstance(error, LinkError)
            )
            with trio.move_on_after(5), suppress(LinkError):
                await self._link.send(Failure(str(error), lasting))
                await self._until_hung_up()  # closing on unread pieces would lose the message

    async def _run_stage(self, load: Load, processes: Processes) -> None:
        try:
            async with processes.take(load.assignment) as self.process:
                await self.process.link.send(load)
                await race(partial(self._relay, self.process, processes), self._until_hung_up)
        finally:
            self.process = None

    def held(self) -> int:
        """The memory that the stage takes now. A CPU's pages are taken only once they are used."""
        if self.device != "cpu":
            return self._assign.memory if self._progress.phase == "ready" else 0
        return self.process.resident() if self.process else 0

    async def _tell(self, progress: Progress) -> None:
        self._progress = progress
        if self._log.note(progress):
            self._changes.announce()
            await self._link.send(progress)

    async def _relay(self, stage: StageProcess, processes: Processes) -> None:
        await processes.keep_spare()  # now, so that its imports do not slow the first request
        await self._tell(Progress("loading", 0, 0))
        while isinstance(message := await stage.link.receive(Progress, Loaded), Progress):
            await self._tell(message)
        await self._tell(replace(self._progress, phase="ready"))
        await self._link.send(message)
        await stage.link.receive()  # only a failure can come

    async def _until_hung_up(self) -> None:
        with suppress(LinkError):
            while True:
                await self._link.receive(Piece)
