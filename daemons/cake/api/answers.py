"""Runs all of a question's choices against a model."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import trio

from cake.api.choices import Choice, Event
from cake.api.errors import ApiError
from cake.api.questions import Prepared
from cake.api.records import Record
from cake.api.serving import Model, Tokens

# It is given a choice's new events, which may be none once the choice has its `finish`.
Listener = Callable[[Choice, list[Event]], Awaitable[None]]

_MOST_AT_ONCE = 64  # events


class Answer:
    def __init__(self, model: Model, prepared: Prepared, record: Record) -> None:
        self.id, self.question = record.id, prepared.question
        self._model, self._prepared, self._record = model, prepared, record
        requests = [
            replace(request, id=record.id, choice=choice, background=record.background)
            for request in prepared.requests
            for choice in range(self.question.n)
        ]
        self.choices = [Choice(index, prepared, request) for index, request in enumerate(requests)]
        self.prompt_tokens = sum(len(request.prompt) for request in prepared.requests)
        self._running: list[tuple[Tokens, ExitStack]] = []

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices[:: self.question.n])

    @contextmanager
    def asked(self) -> Iterator[None]:
        """Every choice is queued, or none is."""
        with ExitStack() as stack:
            stack.callback(self._count)
            for choice in self.choices:
                own = stack.enter_context(ExitStack())
                self._running.append((own.enter_context(self._model.generate(choice.request)), own))
            yield

    def _count(self) -> None:
        record = self._record
        record.prompt_tokens, record.cached_tokens = self.prompt_tokens, self.cached_tokens
        record.completion_tokens = self.completion_tokens

    async def run(self, listen: Listener, *beside: Callable[[], Awaitable[None]]) -> None:
        """`beside` run for as long as it does. The first choice to fail ends them all."""
        failures: list[ApiError] = []

        async def follow(choice: Choice, tokens: Tokens, own: ExitStack) -> None:
            try:
                with own:
                    await self._follow(choice, tokens, own, listen)
            except ApiError as error:
                failures.append(error)
                choices.cancel_scope.cancel()

        async with trio.open_nursery() as others:
            for function in beside:
                others.start_soon(function)
            async with trio.open_nursery() as choices:
                for choice, running in zip(self.choices, self._running, strict=True):
                    choices.start_soon(follow, choice, *running)
            others.cancel_scope.cancel()
        if failures:
            raise failures[0]

    async def _follow(
        self, choice: Choice, tokens: Tokens, own: ExitStack, listen: Listener
    ) -> None:
        """Tokens that came together, as a draft's do, are told together, which saves writes."""
        token, scored, read = await tokens.next(), choice.request.logprobs is not None, 0
        choice.cached_tokens = tokens.cached_tokens
        events = await self._echo(choice, tokens) if self.question.echo else []
        while True:
            logprob = tokens.logprobs[read] if scored and token is not None else None
            events += choice.feed(token, logprob)
            if choice.finish:
                own.close()  # its pages need not wait for the client
                return await listen(choice, events)
            read += 1
            if choice.is_over_budget and (closing := self._closing(choice)):
                events += [event for token in closing for event in choice.feed(token)]
                tokens, read = self._move_on(choice, own), 0
            if events and (not tokens.ready or len(events) >= _MOST_AT_ONCE):
                await listen(choice, events)
                events = []
            token = await tokens.next()

    async def _echo(self, choice: Choice, tokens: Tokens) -> list[Event]:
        source = self.question.source
        assert isinstance(source, list)
        prompt = source[choice.index // self.question.n]
        text = prompt if isinstance(prompt, str) else None
        logprobs = tokens.prompt_logprobs if choice.request.prompt_logprobs else ()
        return await trio.to_thread.run_sync(choice.echo, text, logprobs)

    def _closing(self, choice: Choice) -> list[int]:
        """The tokens that end its reasoning, if they leave room for an answer."""
        closing = self._prepared.card.prompts.end_of_reasoning
        return closing if len(choice.tokens) + len(closing) < choice.request.max_tokens else []

    def _move_on(self, choice: Choice, own: ExitStack) -> Tokens:
        """Ask again from the end of the reasoning, where the prefix is cached."""
        request, grammar = choice.request, self._prepared.after_reasoning
        prompt, left = request.prompt + choice.tokens, request.max_tokens - len(choice.tokens)
        own.close()
        rest = replace(request, prompt=prompt, max_tokens=left, grammar=grammar)
        return own.enter_context(self._model.generate(rest))
