"""One request as the engine holds it: its sequence, its spans on the wire, and its results.

A request's tokens wait in its sequence, which the context bounds, so a slow client holds up nobody.
"""

import math
from array import array
from collections import abc
from hashlib import blake2b

import trio

from cake.api.errors import ApiError
from cake.api.serving import Logprob, Request
from cake.scheduling.sequence import Chunk, Sequence
from cake.service.tasks import Changes
from cake.wire.guides import Turn
from cake.wire.stages import PAGE_TOKENS, Sampling, Score, Span


def _sampling(request: Request) -> Sampling:
    """A request's first choice is what it would have got with no others."""
    settings = dict(request.sampling)
    if request.choice:
        both = f"{settings.get('seed', 0)} {request.choice}".encode()
        settings["seed"] = int.from_bytes(blake2b(both, digest_size=8).digest())
    logprobs = (request.logprobs or 0) if request.prompt_logprobs else request.logprobs
    return Sampling(**settings, bias=tuple(request.logit_bias.items()), logprobs=logprobs)


class Generation:
    def __init__(self, request: Request) -> None:
        self.request, self.sampling = request, _sampling(request)
        self._prompt = self._read = len(request.prompt)
        self._end = self._prompt + request.max_tokens
        self.limit = max(self._end, self._prompt + 1)  # the last of a prompt always samples
        self.sequence = Sequence(
            list(request.prompt), self.limit, request.stop_ids, background=request.background
        )
        self._repeated = array("i", {*request.prompt} if self.sampling.penalizes else ())
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []
        self._note_scored()
        self.number, self._guided = 0, self._prompt  # to its grammar, and how far that has come
        self.error = ApiError(503, "the request was ended")
        self.changes, self.failures = Changes(), 0
        self.timed = self._prompt, trio.current_time()  # its length when tokens last came, and when

    @property
    def cached_tokens(self) -> int:
        return self.sequence.cached or 0

    @property
    def ready(self) -> bool:
        return self._read < min(len(self.sequence.tokens), self._end)

    async def next(self) -> int | None:
        sequence = self.sequence
        await self.changes.until(lambda: self._read < len(sequence.tokens) or sequence.finish)
        if self.ready:
            self._read += 1
            return sequence.tokens[self._read - 1]
        if sequence.finish == "aborted":
            raise self.error
        if sequence.finish == "length" and len(sequence.tokens) < self.limit:
            raise ApiError(503, "the nodes that are left cannot hold this request's context")
        return None

    def span(self, chunk: Chunk) -> Span:
        """Only right after the chunk was scheduled."""
        sequence, end = self.sequence, chunk.start + len(chunk.ids)
        pages, history, given = -(-end // PAGE_TOKENS), b"", list[int]()
        if chunk.samples and self.sampling.penalizes:
            answer = array("i", sequence.tokens[self._prompt :] + sequence.draft)
            history = (self._repeated + answer).tobytes()
        if sequence.reusable < self._prompt:
            given = self.request.prompt[chunk.start + 1 : end + 1]
        return Span(
            chunk.start,
            len(chunk.ids),
            tuple(sequence.table.pages[:pages]),
            chunk.samples,
            self.sampling if chunk.samples or given else None,
            tuple(sequence.table.window[:pages]),
            *chunk.slots,
            history,
            len(self._repeated),
            tuple(given),
            masked=bool(chunk.samples and self.request.grammar),
        )

    def turn(self, chunk: Chunk) -> Turn:
        """What its grammar must be asked for the chunk. Only right after it was scheduled."""
        assert self.request.grammar
        sequence, seen, self._guided = self.sequence, self._guided, len(self.sequence.tokens)
        tokens, guesses = tuple(sequence.tokens[seen:]), tuple(sequence.draft)
        return Turn(self.number, self.request.grammar.number, tokens, guesses, chunk.samples)

    def keep(self, chunk: Chunk, given: int, scores: abc.Sequence[Score]) -> bool:
        """Take a chunk's scores before its tokens. False means that they are not numbers.

        Those past a wrong guess are replaced before their tokens come.
        """
        if chunk.epoch != self.sequence.epoch:
            return True
        logprobs = [Logprob(*score) for score in scores]
        if any(math.isnan(logprob.logprob) for logprob in logprobs[:given]):
            return False
        if given:
            self.prompt_logprobs[chunk.start : chunk.start + given] = logprobs[:given]
            self._note_scored()
        if chunk.samples:
            self.logprobs[len(self.sequence.tokens) - self._prompt :] = logprobs[given:]
        return True

    def trim(self) -> None:
        del self.logprobs[min(len(self.sequence.tokens), self._end) - self._prompt :]

    def _note_scored(self) -> None:
        """A prefix hit would skip rows that have yet to be scored."""
        scored = len(self.prompt_logprobs)
        unscored = self.request.prompt_logprobs and scored < self._prompt - 1
        self.sequence.reusable = scored if unscored else self.limit
