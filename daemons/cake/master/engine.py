"""Drives the scheduler against a ring, and hands tokens to the requests that wait for them.

Requests outlive a ring: on the next one they are recomputed and carry on. A request's tokens
wait in its sequence, which the context bounds, so a slow client holds up nobody.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from cake.api.errors import ApiError
from cake.api.serving import Request
from cake.cluster.placement import Plan
from cake.master.pipeline import Ring
from cake.scheduling.drafts import Lookup
from cake.scheduling.pages import Pages
from cake.scheduling.scheduler import Chunk, Scheduler, Sequence
from cake.service.tasks import Changes, race
from cake.wire.stages import PAGE_TOKENS, Sampling, Span, Step

MOST_REQUESTS = 1024
_MOST_FAILURES = 5


class Generation:
    def __init__(self, request: Request, drafts: bool) -> None:
        self.prompt_tokens = self._read = len(request.prompt)
        self.limit = self.prompt_tokens + request.max_tokens
        self.sampling = Sampling(**request.sampling)
        # A penalty is worked out from the tokens that are certain, so it cannot run ahead.
        lookup = Lookup() if drafts and not self.sampling.penalizes else None
        self.sequence = Sequence(list(request.prompt), self.limit, request.stop_ids, lookup)
        self.error = ApiError(
            500, "the model produced values that are not numbers; try --dtype float32"
        )
        self.changes, self.failures = Changes(), 0

    @property
    def cached_tokens(self) -> int:
        return self.sequence.cached or 0

    async def next(self) -> int | None:
        sequence = self.sequence
        await self.changes.until(lambda: self._read < len(sequence.tokens) or sequence.finish)
        if self._read < len(sequence.tokens):
            self._read += 1
            return sequence.tokens[self._read - 1]
        if sequence.finish == "aborted":
            raise self.error
        if sequence.finish == "length" and self._read < self.limit:
            raise ApiError(503, "the nodes that are left cannot hold this request's context")
        return None

    def span(self, chunk: Chunk) -> Span:
        tokens, history = self.sequence.tokens, b""
        if chunk.samples and self.sampling.penalizes:
            history = struct.pack(f"<{len(tokens)}i", *tokens)
        pages = self.sequence.table.pages[: -(-(chunk.start + len(chunk.ids)) // PAGE_TOKENS)]
        sampling = self.sampling if chunk.samples else None
        return Span(
            chunk.start,
            len(chunk.ids),
            tuple(pages),
            chunk.samples,
            sampling,
            history=history,
            prompt=self.prompt_tokens,
        )


class Engine:
    def __init__(self, drafts: bool) -> None:
        self._drafts = drafts
        self._generations: dict[Sequence, Generation] = {}
        self._scheduler: Scheduler | None = None
        self._changes, self._context = Changes(), 0

    def status(self) -> dict[str, int]:
        scheduler = self._scheduler
        running = len(scheduler.running) if scheduler else 0
        pages = scheduler.pages if scheduler else Pages(0, PAGE_TOKENS)
        return {
            "running": running,
            "waiting": sum(not sequence.finish for sequence in self._generations) - running,
            "kv_tokens_used": (pages.total - pages.free) * PAGE_TOKENS,
            "kv_tokens_touched": pages.touched * PAGE_TOKENS,
        }

    @contextmanager
    def generate(self, request: Request) -> Iterator[Generation]:
        if len(self._generations) >= MOST_REQUESTS:
            raise ApiError(429, f"the queue is full, with {MOST_REQUESTS} requests")
        generation = Generation(request, self._drafts)
        self._generations[generation.sequence] = generation
        if self._scheduler:
            self._admit(generation, self._scheduler)
            self._changes.announce()
        try:
            yield generation
        finally:
            self._abort(generation, generation.error)
            del self._generations[generation.sequence]
            self._changes.announce()

    def _admit(self, generation: Generation, scheduler: Scheduler) -> None:
        """A new plan may have less context than the request was promised."""
        sequence = generation.sequence
        if not sequence.finish and len(sequence.tokens) >= self._context:
            sequence.finish = "length"
            generation.changes.announce()
        if not sequence.finish:
            sequence.limit = min(generation.limit, self._context)
            scheduler.add(sequence)

    def count_failure(self) -> None:
        """Give up on the requests that had begun whenever a pipeline broke: one may be why."""
        for sequence, generation in self._generations.items():
            generation.failures += sequence.computed > 0
            sequence.rewind(0)
            if generation.failures > _MOST_FAILURES:
                self._abort(
                    generation, ApiError(503, "the pipeline kept failing under this request")
                )

    def fail_all(self, reason: str) -> None:
        for generation in self._generations.values():
            self._abort(generation, ApiError(503, reason))

    def _abort(self, generation: Generation, error: ApiError) -> None:
        if generation.sequence.finish:
            return
        if self._scheduler:
            self._scheduler.finish(generation.sequence, "aborted")
        generation.sequence.finish, generation.error = "aborted", error
        generation.changes.announce()

    async def idle(self) -> None:
        """Wait until every client has had the whole of its answer."""
        await self._changes.until(lambda: not self._generations)

    async def finish_running(self) -> None:
        """Start nothing more on this ring, and wait for what has started."""
        if scheduler := self._scheduler:
            scheduler.admitting = False
            await self._changes.until(lambda: not scheduler.running)

    async def serve(self, ring: Ring, plan: Plan) -> None:
        pages = Pages(plan.kv_tokens // PAGE_TOKENS, PAGE_TOKENS)
        scheduler, self._context = Scheduler(pages, len(plan.stages), plan.rows), plan.context
        for generation in self._generations.values():
            self._admit(generation, scheduler)
        self._scheduler = scheduler
        try:
            await race(lambda: self._send(ring, scheduler), lambda: self._receive(ring, scheduler))
        finally:
            self._scheduler = None

    async def _send(self, ring: Ring, scheduler: Scheduler) -> None:
        while True:
            if not (chunks := scheduler.schedule()):
                await self._changes.wait()
                continue
            spans = tuple(self._generations[chunk.sequence].span(chunk) for chunk in chunks)
            ids = [token for chunk in chunks for token in chunk.ids]
            await ring.send(Step(spans, struct.pack(f"<{len(ids)}i", *ids)))

    async def _receive(self, ring: Ring, scheduler: Scheduler) -> None:
        while True:
            for sequence in scheduler.apply(list((await ring.receive()).tokens)):
                self._generations[sequence].changes.announce()
            self._changes.announce()
