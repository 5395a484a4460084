"""What cakectl can ask about jobs.

A file comes over the control socket, since the master may not be able to read it: `job_open`, any
number of `job_add`, then `submit`. Nothing of it runs, or outlasts a restart, before `submit`.
"""

import sqlite3
from contextlib import aclosing
from functools import partial
from typing import Any

import trio

from cake.master.commands import explained
from cake.master.cpus import refuse_impossible
from cake.master.jobs.lines import LineError
from cake.master.jobs.queue import Jobs
from cake.master.jobs.run import conflict
from cake.master.jobs.store import Job, Upload
from cake.master.state import Wanted
from cake.service.control import Handler, Send
from cake.service.errors import CommandError
from cake.service.logs import log
from cake.service.settings import CpuOptions

Arguments = dict[str, Any]

_PIECE = 4 << 20  # bytes of results in one reply


class JobCommands:
    def __init__(self, jobs: Jobs, defaults: Arguments) -> None:
        """`defaults` are the model options that the master was started with."""
        self._jobs, self._cluster, self._defaults = jobs, jobs.cluster, defaults

    def table(self) -> dict[str, Handler]:
        uploading = self.job_open, self.job_add, self.job_drop, self.submit
        others = self.jobs, self.job, self.job_results, self.cancel, self.job_delete
        return {h.__name__: partial(explained, partial(_stored, h)) for h in (*uploading, *others)}

    def _job(self, arguments: Arguments) -> Job:
        if not (job := self._jobs.all.get(arguments["id"])):
            raise CommandError(f"there is no job {arguments['id']}; see `cakectl jobs`")
        return job

    def _upload(self, arguments: Arguments) -> Upload:
        if not (upload := self._jobs.uploads.get(arguments["upload"])):
            raise CommandError("the master has dropped this upload; submit the file again")
        return upload

    async def job_open(self, arguments: Arguments, send: Send) -> None:
        """Checks the CPU request, so that a refusal does not wait for a long file."""
        request = self._defaults | CpuOptions.model_validate(arguments).model_dump()
        refuse_impossible(Wanted(id="", source="", **request), self._cluster.shared.nodes.all)
        upload = await self._jobs.store.begin()
        self._jobs.uploads[upload.id] = upload
        await send({"result": upload.id})

    async def job_add(self, arguments: Arguments, send: Send) -> None:
        """Takes (number, bytes) for each line, and gives the job's model."""
        upload = self._upload(arguments)
        await self._jobs.store.add(upload, arguments["lines"])
        await send({"result": upload.model})

    async def job_drop(self, arguments: Arguments, send: Send) -> None:
        self._jobs.uploads.pop(arguments["upload"], None)
        await self._jobs.store.purge(self._jobs.uploads)

    async def submit(self, arguments: Arguments, send: Send) -> None:
        upload = self._upload(arguments)
        if not upload.model:
            raise CommandError("the file holds no requests")
        request = CpuOptions.model_validate(arguments).model_dump()
        if loaded := self._cluster.find(upload.model):
            wanted = loaded.wanted.model_copy(update=request)
            if not loaded.closing and (reason := conflict(wanted, loaded.wanted)):
                raise CommandError(reason)
        else:
            names = {"id": upload.model, "source": arguments["source"]}
            wanted = Wanted.model_validate(self._defaults | names | request)
        refuse_impossible(wanted, self._cluster.shared.nodes.all)
        job = Job(id=upload.id, name=arguments["name"], wanted=wanted, total=upload.total)
        with trio.CancelScope(shield=True):
            await self._jobs.add(job)
            self._jobs.uploads.pop(upload.id, None)
        log.info("job submitted", job=job.id, model=wanted.id, lines=job.total)
        await send({"result": self._jobs.describe(job)})

    async def jobs(self, arguments: Arguments, send: Send) -> None:
        await send({"result": [self._jobs.describe(job) for job in self._jobs.all.values()]})

    async def job(self, arguments: Arguments, send: Send) -> None:
        """With `wait`, a few times a second until it ends."""
        job = self._job(arguments)
        while arguments.get("wait") and not job.outcome:
            changed = self._jobs.changes.upcoming
            await send({"result": self._jobs.describe(job)})
            with trio.move_on_after(0.5):
                await changed.wait()
        await send({"result": self._jobs.describe(job)})

    async def job_results(self, arguments: Arguments, send: Send) -> None:
        job = self._job(arguments)
        async with aclosing(self._jobs.store.results(job)) as pages:
            async for page in pages:
                for start in range(0, len(page), _PIECE):
                    await send(page[start : start + _PIECE])
        self._job(arguments)  # if it was deleted meanwhile, some results are missing

    async def cancel(self, arguments: Arguments, send: Send) -> None:
        job = self._job(arguments)
        if job.outcome not in (None, "cancelled"):
            raise CommandError(f"job {job.id} has already {job.outcome}")
        if not job.outcome:
            with trio.CancelScope(shield=True):
                await self._jobs.cancel(job)
        await send({"result": self._jobs.describe(job)})

    async def job_delete(self, arguments: Arguments, send: Send) -> None:
        job = self._job(arguments)
        if not job.outcome:
            raise CommandError(f"job {job.id} has not ended; run `cakectl cancel {job.id}` first")
        await self._jobs.delete(job)
        log.info("job deleted", job=job.id)


async def _stored(handler: Handler, arguments: Arguments, send: Send) -> None:
    try:
        await handler(arguments, send)
    except LineError as error:
        raise CommandError(f"nothing was submitted:\n{error}") from None
    except sqlite3.OperationalError as error:
        raise CommandError(f"the job store failed: {error}") from None
