"""From a request body to a stream of text, whichever way the client asked."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import trio

from cake.api.errors import ApiError
from cake.api.serving import Card, Model, Models, Request, Tokens
from cake.api.shapes import Body, ChatBody, CompletionBody, SamplingBody
from cake.text.prompts import PromptError
from cake.text.replies import Reply


def find_model(models: Models, name: str) -> Model:
    for model in models.models():
        if model.id == name:
            return model
    served = ", ".join(repr(model.id) for model in models.models()) or "no model"
    message = f"the model {name[:200]!r} is not loaded; this cluster serves {served}"
    raise ApiError(404, message, param="model", code="model_not_found")


class Answer:
    """Iterates over pieces of text. After the last, `finish` says why it ended."""

    def __init__(self, request: Request, tokens: Tokens, reply: Reply) -> None:
        self._stop_ids, self._tokens, self._reply = request.stop_ids, tokens, reply
        self.prompt_tokens, self.completion_tokens = len(request.prompt), 0
        self.finish: str | None = None

    @property
    def cached_tokens(self) -> int:
        return self._tokens.cached_tokens

    def __aiter__(self) -> "Answer":
        return self

    async def __anext__(self) -> str:
        while not self.finish:
            if text := self._read(await self._tokens.next()):
                return text
        raise StopAsyncIteration

    def _read(self, token: int | None) -> str:
        self.completion_tokens += token is not None
        if token is None or token in self._stop_ids:
            self.finish = "length" if token is None else "stop"
            return self._reply.stops.held
        text = self._reply.feed(token)
        if self._reply.stops.stopped:
            self.finish = "stop"
        return text


class Question:
    """A request that has been checked and tokenised."""

    def __init__(self, model: Model, body: Body, prompt: list[int], max_tokens: int | None) -> None:
        card = model.card()
        if not prompt:
            raise ApiError(400, "the prompt is empty", param="prompt")
        if len(prompt) >= card.context:
            raise _past_context(str(len(prompt)), card)
        if not 0 <= min(prompt) <= max(prompt) < card.vocabulary:
            raise ApiError(
                400, f"token ids must be from 0 to {card.vocabulary - 1}", param="prompt"
            )
        seed = secrets.randbits(64) if body.seed is None else body.seed % (1 << 64)
        chosen = body.model_dump(include=set(SamplingBody.model_fields), exclude_none=True)
        room, stop_ids = (
            card.context - len(prompt),
            frozenset() if body.ignore_eos else card.stop_ids,
        )
        sampling = {**card.sampling, **chosen, "seed": seed}
        self._request = Request(prompt, min(max_tokens or room, room), sampling, stop_ids)
        self._reply = Reply(
            card.prompts.decoder, body.stop, [] if isinstance(body, ChatBody) else prompt
        )
        self._model = model

    @contextmanager
    def ask(self) -> Iterator[Answer]:
        with self._model.generate(self._request) as tokens:
            yield Answer(self._request, tokens, self._reply)


async def prepare(models: Models, body: ChatBody | CompletionBody) -> Question:
    model = find_model(models, body.model)
    card = model.card()
    if isinstance(body, ChatBody):
        messages = [message.for_template() for message in body.messages]
        size = sum(len(message.content) + 1 for message in body.messages)
        prompt = await _tokenize(partial(card.prompts.chat, messages), size, card)
        return Question(model, body, prompt, body.max_completion_tokens or body.max_tokens)
    if isinstance(body.prompt, str):
        prompt = await _tokenize(partial(card.prompts.text, body.prompt), len(body.prompt), card)
        return Question(model, body, prompt, body.max_tokens)
    return Question(model, body, body.prompt, body.max_tokens)


async def _tokenize(encode: Callable[[], list[int]], characters: int, card: Card) -> list[int]:
    if (fewest := characters // card.prompts.longest_token) >= card.context:
        raise _past_context(f"at least {fewest}", card)
    try:
        return await trio.to_thread.run_sync(encode, abandon_on_cancel=True)
    except PromptError as error:
        raise ApiError(400, str(error), param="messages") from None


def _past_context(tokens: str, card: Card) -> ApiError:
    message = (
        f"the prompt has {tokens} tokens, but the context holds {card.context}, "
        "with the answer; shorten the prompt or raise --context"
    )
    return ApiError(400, message, code="context_length_exceeded")
