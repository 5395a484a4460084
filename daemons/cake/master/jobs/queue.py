"""Every job: which of them run now, and the models that are loaded only for them.

Jobs on one model run in order. So do all jobs with no CPU request, which would only slow each
other. A job with a request starts beside the others as soon as its CPUs are free.
"""

import sqlite3
import time
from pathlib import Path
from typing import Any

import trio

from cake.host.requests import describe_request
from cake.master.cluster import Cluster
from cake.master.jobs.run import JobError, Run, conflict
from cake.master.jobs.store import Job, Store, Upload
from cake.service.logs import log
from cake.service.tasks import Changes, background

_FINISHED_IN_STATUS = 5
_UPLOAD_SECONDS = 3600  # of silence, after which an upload is dropped


class Jobs:
    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self.cluster = cluster
        self.store = Store(folder / "jobs.sqlite")
        self.all = self.store.jobs
        self.uploads: dict[int, Upload] = {}
        self._runs: dict[int, Run] = {}
        self._nursery: trio.Nursery | None = None
        self.changes = Changes()

    def status(self) -> list[dict[str, Any]]:
        """The unfinished jobs, and the last few others."""
        ended = [job.id for job in self.all.values() if job.outcome][-_FINISHED_IN_STATUS:]
        return [self.describe(j) for j in self.all.values() if not j.outcome or j.id in ended]

    def describe(self, job: Job) -> dict[str, Any]:
        run = self._runs.get(job.id)
        waiting_for = None if job.outcome else run.waiting_for if run else "earlier jobs"
        live = "queued" if not run else "waiting" if waiting_for else "running"
        return job.model_dump(exclude={"wanted", "outcome"}) | {
            "model": job.wanted.id,
            "state": job.outcome or live,
            "cpu_request": describe_request(job.wanted.cpus, job.wanted.pin),
            "waiting_for": waiting_for,
        }

    async def run(self, stopping: trio.Event) -> None:
        """A stopping master drops the lines that are open. They run again after its next start."""
        async with background() as self._nursery:
            self._nursery.start_soon(self._sweep)
            self._dispatch()
            try:
                await stopping.wait()
            finally:
                self._nursery = None

    async def _sweep(self) -> None:
        while True:
            for upload in list(self.uploads.values()):
                if time.monotonic() > upload.touched + _UPLOAD_SECONDS:
                    del self.uploads[upload.id]
            try:
                await self.store.purge(self.uploads)
            except sqlite3.Error as error:
                log.error("cannot tidy the job store", error=str(error))
            await trio.sleep(_UPLOAD_SECONDS)

    def _dispatch(self) -> None:
        """Follows every change to the jobs."""
        self.changes.announce()
        for job in self._due():
            if self._nursery and job.id not in self._runs:
                run = Run(job, self.cluster, self.store, self._any_running)
                self._runs[job.id], self.cluster.jobs[job.wanted.id] = run, job.id
                self._nursery.start_soon(self._carry_out, run)

    def _any_running(self) -> bool:
        return any(not run.waiting_for for run in self._runs.values())

    def _due(self, without: Job | None = None) -> list[Job]:
        """The jobs that should be running."""
        open_jobs = [j for j in self.all.values() if j.id in self._runs or not j.outcome]
        due, models, sharing = [], set(), False
        for job in sorted(open_jobs, key=lambda job: job.id not in self._runs):
            if job is not without:
                if job.wanted.id not in models and (job.wanted.cpus or not sharing):
                    due.append(job)
                models.add(job.wanted.id)
                sharing |= not job.wanted.cpus
        return due

    async def _carry_out(self, run: Run) -> None:
        job, error = run.job, None
        log.info("job started", job=job.id, model=job.wanted.id, lines=job.total - job.done)
        try:
            with run.scope:
                await run.run()
        except JobError as cause:
            error = str(cause)
        except Exception as cause:  # one job's fault must not end the master
            log.error("job crashed", job=job.id, exc_info=True)
            error = f"an internal error: {type(cause).__name__}"
        await self._unload_unneeded(job)
        if not job.outcome:
            job.outcome, job.error = "failed" if error else "completed", error
            job.finished = time.time()
        try:
            await self.store.save(job)
        except sqlite3.Error as cause:  # its results are safe, and a restart finds it done
            log.error("cannot save a job", job=job.id, error=str(cause))
        log.info(f"job {job.outcome}", job=job.id, done=job.done, failed=job.failed, error=error)
        del self._runs[job.id], self.cluster.jobs[job.wanted.id]
        run.ended.set()
        self._dispatch()

    async def _unload_unneeded(self, ending: Job) -> None:
        """A model stays loaded if a job that is due wants it as it is."""
        model = self.cluster.find(ending.wanted.id)
        if not model or model.id not in self.cluster.borrowed:
            return
        users = (job for job in self._due(ending) if job.wanted.id == model.id and not job.outcome)
        if all(conflict(job.wanted, model.wanted) for job in users):
            await self.cluster.stop(model)
            self.cluster.borrowed.discard(model.id)

    async def add(self, job: Job) -> None:
        await self.store.save(job)
        self.all[job.id] = job
        self._dispatch()

    async def cancel(self, job: Job) -> None:
        """Returns once its requests have stopped. The results so far are kept."""
        ending = job.model_copy(update={"outcome": "cancelled", "finished": time.time()})
        await self.store.save(ending)
        job.outcome, job.finished = job.outcome or ending.outcome, ending.finished
        if run := self._runs.get(job.id):
            run.scope.cancel()
            await run.ended.wait()
        else:  # the job before it may have left its model for it
            await self._unload_unneeded(job)
        self._dispatch()

    async def delete(self, job: Job) -> None:
        if run := self._runs.get(job.id):
            await run.ended.wait()
        await self.store.forget(job)
        self.all.pop(job.id, None)
        await self.store.purge(self.uploads)
