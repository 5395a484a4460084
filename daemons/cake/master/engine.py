"""Drives the scheduler against a ring, and hands tokens to the requests that wait for them.

Requests outlive a ring: on the next one they are recomputed and carry on.
"""

import math
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice

import trio

from cake.api.errors import ApiError
from cake.api.serving import Request
from cake.cluster.placement import Plan
from cake.master.counts import TOTALS, Histogram, moved
from cake.master.generation import Generation
from cake.master.guides import Guides, Result
from cake.master.pipeline import Ring
from cake.scheduling.drafts import Guesser, RowCost
from cake.scheduling.pages import Pages
from cake.scheduling.scheduler import LONGEST_DRAFT, Scheduler
from cake.scheduling.sequence import Chunk, Sequence
from cake.service.logs import log
from cake.service.tasks import Changes, race
from cake.wire.guides import Turn
from cake.wire.stages import PAGE_TOKENS, Masks, Sampled, Span, Step

MOST_REQUESTS = 1024  # of each priority
_MOST_FAILURES = 5
_RECHECK_SECONDS = 0.05  # while a step is held back for a draft model

Guessers = Callable[[Request], AbstractContextManager[Guesser]]


class Engine:
    def __init__(self) -> None:
        self.guessers: Guessers | None = None
        self.guides = Guides()
        self.changes, self.context = Changes(), 0  # which is zero while there is no ring
        self.totals = Counter(dict.fromkeys(TOTALS, 0))
        self.first_token, self.between_tokens = Histogram(), Histogram()
        self.stages, self.last_sent = 1, 0.0
        self.step_seconds: float | None = None  # round the ring, for steps of a few rows
        self.row_cost = RowCost()
        self._generations: dict[Sequence, Generation] = {}
        self._open = Counter[bool]()  # by whether they are in the background
        self._scheduler: Scheduler | None = None
        self._sent: deque[tuple[list[Chunk], tuple[Span, ...], float]] = deque()
        self._fresh: list[Generation] = []  # with tokens that they have not been told of

    def status(self) -> dict[str, object]:
        scheduler = self._scheduler
        running = len(scheduler.running) if scheduler else 0
        pages = (scheduler.pages if scheduler else Pages(0, PAGE_TOKENS)).full
        return {
            "running": running,
            "waiting": sum(not sequence.finish for sequence in self._generations) - running,
            "background": self._open[True],
            "kv_tokens_used": (pages.total - pages.free) * PAGE_TOKENS,
            "kv_tokens_touched": pages.touched * PAGE_TOKENS,
            "totals": dict(self.totals),
        }

    @contextmanager
    def generate(self, request: Request) -> Iterator[Generation]:
        if self._open[request.background] >= MOST_REQUESTS:
            raise ApiError(429, f"the queue is full, with {MOST_REQUESTS} requests")
        generation = Generation(request)
        if request.grammar:
            generation.number = self.guides.number(generation)
        with ExitStack() as stack:
            if self.guessers:
                generation.sequence.guesser = stack.enter_context(self.guessers(request))
            self._generations[generation.sequence] = generation
            self._open[request.background] += 1
            self.totals["requests"] += 1
            stack.callback(self._close, generation)
            if self._scheduler:
                self._admit(generation, self._scheduler)
                self.changes.announce()
            yield generation

    def _close(self, generation: Generation) -> None:
        self._abort(generation, generation.error)
        del self._generations[generation.sequence]
        self._open[generation.request.background] -= 1
        self.changes.announce()

    def _admit(self, generation: Generation, scheduler: Scheduler) -> None:
        """A new plan may have less context than the request was promised."""
        sequence = generation.sequence
        if not sequence.finish and len(sequence.tokens) >= self.context:
            sequence.finish = "length"
            generation.changes.announce()
        if not sequence.finish:
            sequence.limit = min(generation.limit, self.context)
            scheduler.add(sequence)

    def count_failure(self) -> None:
        """Give up on the requests that had begun whenever a pipeline broke: one may be why."""
        for sequence, generation in self._generations.items():
            generation.failures += sequence.computed > 0
            sequence.rewind(0)
            if generation.failures > _MOST_FAILURES:
                self._fail(generation, 503, "the pipeline kept failing under this request")

    def fail_all(self, reason: str) -> None:
        for generation in self._generations.values():
            self._abort(generation, ApiError(503, reason))

    def _fail(self, generation: Generation, status: int, reason: str) -> None:
        if not generation.sequence.finish:
            log.warning("request failed", request=generation.request.id, status=status)
            self._abort(generation, ApiError(status, reason))

    def _abort(self, generation: Generation, error: ApiError) -> None:
        if generation.sequence.finish:
            return
        if self._scheduler:
            self._scheduler.finish(generation.sequence, "aborted")
        generation.sequence.finish, generation.error = "aborted", error
        generation.changes.announce()

    async def idle(self) -> None:
        """Wait until no request is open."""
        await self.changes.until(lambda: not self._generations)

    async def finish_running(self) -> None:
        """Start nothing more on this ring, and wait for what has started."""
        if scheduler := self._scheduler:
            scheduler.admitting = False
            await self.changes.until(lambda: not scheduler.running)

    async def serve(self, ring: Ring, plan: Plan) -> None:
        pages = Pages(plan.kv_tokens // PAGE_TOKENS, PAGE_TOKENS, *plan.stores)
        sizes = len(plan.stages), plan.usual_rows, plan.rows
        scheduler = Scheduler(pages, *sizes, self.totals, plan.draft_rows)
        self.context, self.stages, self.step_seconds = plan.context, len(plan.stages), None
        for generation in self._generations.values():
            self._admit(generation, scheduler)
        self._scheduler = scheduler
        try:
            await race(lambda: self._send(ring, scheduler), lambda: self._receive(ring, scheduler))
        finally:
            self._scheduler, self.context = None, 0
            self._sent.clear()
            self._hand_over()

    async def _send(self, ring: Ring, scheduler: Scheduler) -> None:
        """The next step leaves before clients get their tokens, so that it waits for none."""
        while True:
            if chunks := scheduler.schedule():
                await self._send_step(ring, chunks)
                continue
            self._hand_over()
            with trio.move_on_after(_RECHECK_SECONDS if scheduler.holding else math.inf):
                await self.changes.wait()

    async def _send_step(self, ring: Ring, chunks: list[Chunk]) -> None:
        generations = [self._generations[chunk.sequence] for chunk in chunks]
        spans = tuple(map(Generation.span, generations, chunks))
        guided = {
            generation: generation.turn(chunk)
            for generation, chunk, span in zip(generations, chunks, spans, strict=True)
            if span.masked
        }
        self.last_sent = trio.current_time()
        self._sent.append((chunks, spans, self.last_sent))
        ids = array("i", [token for chunk in chunks for token in chunk.ids])
        results = self.guides.masks([*guided.values()]) if guided else None
        await ring.send(Step(spans, ids.tobytes()))
        self._hand_over()
        if results:
            await self._send_masks(ring, guided, await results())

    async def _send_masks(
        self, ring: Ring, guided: dict[Generation, Turn], results: list[Result]
    ) -> None:
        masks: list[bytes] = []
        for (generation, turn), result in zip(guided.items(), results, strict=True):
            if isinstance(result, ApiError):
                self._fail(generation, result.status, str(result))
            masks += [b""] * turn.count if isinstance(result, ApiError) else result
        await ring.send_masks(Masks(tuple(masks)))

    async def _receive(self, ring: Ring, scheduler: Scheduler) -> None:
        while True:
            sampled = await ring.receive()
            chunks, spans, sent = self._sent.popleft()
            ring.count(sampled, rows := sum(span.count for span in spans))
            if rows <= LONGEST_DRAFT:  # a stall says little about the next step
                seconds = min(trio.current_time() - sent, 2 * (self.step_seconds or math.inf))
                self.step_seconds = moved(self.step_seconds, seconds)
                self.row_cost.learn(len(spans), rows, seconds)
            if sampled.scores or None in sampled.tokens:
                self._examine(ring, sampled, chunks, spans)
            for sequence in scheduler.apply(list(sampled.tokens)):
                self._fresh.append(generation := self._generations[sequence])
                generation.trim()
            self.changes.announce()

    def _examine(
        self, ring: Ring, sampled: Sampled, chunks: list[Chunk], spans: tuple[Span, ...]
    ) -> None:
        """Keep the scores, and name the stage at which any request's values went wrong."""
        scores, tokens = iter(sampled.scores), iter(sampled.tokens)
        for index, (chunk, span) in enumerate(zip(chunks, spans, strict=True)):
            scored = span.sampling and span.sampling.logprobs is not None
            own = list(islice(scores, len(span.given) + span.samples if scored else 0))
            spoiled = None in list(islice(tokens, span.samples))
            if not (generation := self._generations.get(chunk.sequence)):
                continue
            kept = generation.keep(chunk, len(span.given), own)
            if spoiled or not kept:
                where = ring.describe(dict(sampled.spoiled).get(index, -1))
                reason = f"{where} produced values that are not numbers; try --dtype float32"
                generation.error = ApiError(500, reason)  # if the scheduler comes to that token
                if not kept:
                    self._fail(generation, 500, reason)

    def _hand_over(self) -> None:
        for generation in self._fresh:
            if not generation.request.background:
                self._time(generation, trio.current_time())
            generation.changes.announce()
        self._fresh.clear()

    def _time(self, generation: Generation, now: float) -> None:
        (before, then), length = generation.timed, len(generation.sequence.tokens)
        if length > before == len(generation.request.prompt):
            self.first_token.add(now - then)
        elif length > before:
            self.between_tokens.add((now - then) / (length - before), length - before)
        generation.timed = length, now
