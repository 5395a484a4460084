"""One job's run: get its model, and keep that model's pipeline full until every line is done."""

import sqlite3
import time
from collections.abc import Callable
from contextlib import aclosing

import trio

from cake.api.calls import Result, call
from cake.host.requests import describe_request
from cake.master.cluster import Cluster
from cake.master.deployment import Deployment
from cake.master.jobs.lines import Line, Output, output_line
from cake.master.jobs.store import Job, Store
from cake.master.state import Wanted
from cake.service.logs import log
from cake.service.tasks import Changes, background

_OPEN_REQUESTS = 128
_ATTEMPTS = 5  # for a line that a ready model keeps failing under
_PATIENCE = 5  # seconds for the memory of an earlier job's model to show as free
_DISK_SECONDS = 10


class JobError(Exception):
    """The job cannot run. The message says why, for the user."""


def conflict(wanted: Wanted, loaded: Wanted) -> str | None:
    """A job that makes no CPU request takes the model as it is."""
    if wanted.cpus in (None, loaded.cpus) and wanted.pin in (False, loaded.pin):
        return None
    has, asks = (describe_request(one.cpus, one.pin) for one in (loaded, wanted))
    how = f"the CPU request '{has}'" if has else "no CPU request"
    return (
        f"{loaded.id} is already loaded with {how}, but the job asks for '{asks}'; "
        "unload it first, or leave out --cpus and --pin"
    )


class Run:
    def __init__(
        self, job: Job, cluster: Cluster, store: Store, has_rivals: Callable[[], bool]
    ) -> None:
        """`has_rivals` tells whether other jobs are running, which will free memory in time."""
        self.job, self._cluster, self._store = job, cluster, store
        self._has_rivals = has_rivals
        self.scope, self.ended = trio.CancelScope(), trio.Event()
        self.waiting_for: str | None = "its model"
        self._looking = trio.Lock()

    async def run(self) -> None:
        """Raises JobError. A full disk only holds the job up."""
        while self.job.done < self.job.total:
            try:
                return await self._run_lines()
            except sqlite3.OperationalError as error:
                log.error("cannot save a job's results", job=self.job.id, error=str(error))
                self.waiting_for = f"the job store: {error}"
                await trio.sleep(_DISK_SECONDS)
        return None

    async def _run_lines(self) -> None:
        await self._until_ready()
        self.job.started = self.job.started or time.time()
        await self._store.save(self.job)
        room, outputs, arrivals = trio.Semaphore(_OPEN_REQUESTS), list[Output](), Changes()

        async def answer(line: Line) -> None:
            outputs.append(output_line(line, await self._answer(line)))
            arrivals.announce()

        async def record() -> None:
            """The answers that come during one transaction share the next."""
            while True:
                await arrivals.until(lambda: outputs)
                batch, outputs[:] = outputs.copy(), []
                await self._store.record(self.job, batch)
                for _ in batch:
                    room.release()

        async with background() as nursery, aclosing(self._store.pending(self.job)) as lines:
            nursery.start_soon(record)
            nursery.start_soon(self._watch_model)
            async for line in lines:
                await room.acquire()
                nursery.start_soon(answer, line)
            for _ in range(_OPEN_REQUESTS):  # until the last is recorded
                await room.acquire()

    async def _answer(self, line: Line) -> Result:
        """What is the cluster's fault, and not the line's, is waited out."""
        attempts, cluster = 0, self._cluster
        while True:
            result = await call(
                cluster, line.url, line.body, background=True, observe=cluster.observe
            )
            attempts += result.status == 503 and not self._model().is_stuck
            if result.status not in (429, 503) or attempts == _ATTEMPTS:
                return result
            await trio.sleep(0.5)
            await self._until_ready()

    async def _watch_model(self) -> None:
        """A new plan may make the job wait, or give it other CPUs, without any line failing."""
        while True:
            await trio.sleep(1)
            await self._until_ready()

    async def _until_ready(self) -> None:
        async with self._looking:
            hopeful_at = trio.current_time()
            while problem := (model := self._model()).problem():
                cause = f": {model.error}" if model.error else ""
                self.waiting_for = f"its model, which is {model.state}{cause}"
                if not self._is_hopeless(model):
                    hopeful_at = trio.current_time()
                elif model.state == "failed" or trio.current_time() > hopeful_at + _PATIENCE:
                    raise JobError(model.error or problem)
                await trio.sleep(0.1)
            stages = model.status()["stages"]
            self.job.cpus = {stage["node"]: stage["cpus"] for stage in stages if stage["cpus"]}
            self.waiting_for = None

    def _model(self) -> Deployment:
        wanted = self.job.wanted
        if not (model := self._cluster.find(wanted.id)):
            self._cluster.borrowed.add(wanted.id)
            return self._cluster.start(wanted)
        if not model.closing and (reason := conflict(wanted, model.wanted)):
            raise JobError(reason)
        return model

    def _is_hopeless(self, model: Deployment) -> bool:
        """Once a job has begun, it waits for as long as the cluster takes to heal."""
        untried = model.id in self._cluster.borrowed and not self.job.started
        crowded = model.state != "failed" and self._has_rivals()
        return untried and model.is_stuck and not model.closing and not crowded
