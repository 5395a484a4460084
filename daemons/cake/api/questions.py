"""The one request that every dialect is translated into, and its way to token ids and a grammar."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import trio

from cake.api.errors import ApiError, ContextError
from cake.api.serving import Card, Grammar, Model, Models, Request
from cake.text.chat import Chat, PromptError
from cake.text.constraints import grammar, needs_grammar
from cake.text.prompts import Prompt, Start, TooLongError

MOST_CHOICES = 256  # over all of a request's prompts
_MOST_COUNTED = 1 << 20  # tokens


@dataclass(frozen=True)
class Question:
    model: str
    source: Chat | Sequence[str | list[int]]
    sampling: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    n: int = 1
    logprobs: int | None = None
    echo: bool = False

    @property
    def chat(self) -> Chat | None:
        return self.source if isinstance(self.source, Chat) else None


@dataclass(frozen=True)
class Prepared:
    """A question that has been checked and tokenised, with a request for each of its prompts."""

    question: Question
    card: Card
    requests: list[Request]
    start: Start = "free"
    after_reasoning: Grammar | None = None  # for an answer whose reasoning is cut short


def find_model(models: Models, name: str) -> Model:
    for model in models.models():
        if model.id == name:
            return model
    served = ", ".join(repr(model.id) for model in models.models()) or "no model"
    message = f"the model {name[:200]!r} is not loaded; this cluster serves {served}"
    raise ApiError(404, message, param="model", code="model_not_found")


async def prepare(question: Question, card: Card) -> Prepared:
    prepared = await trio.to_thread.run_sync(_prepare, question, card, abandon_on_cancel=True)
    if not (chat := question.chat) or not needs_grammar(chat):
        return prepared
    if question.ignore_eos:
        raise ApiError(400, "ignore_eos cannot go with a schema, or a forced or strict tool")
    request = replace(prepared.requests[0], grammar=await _compile(chat, card, prepared.start))
    after = await _compile(chat, card, "reasoned") if chat.budget is not None else None
    return replace(prepared, requests=[request], after_reasoning=after)


async def count_tokens(chat: Chat, card: Card) -> int:
    """Also of a prompt that is past the context, which is when a client most wants to know."""
    limit = max(card.context, _MOST_COUNTED)
    prompt = await trio.to_thread.run_sync(_tokenize, chat, card, limit, abandon_on_cancel=True)
    return len(prompt.ids)


def _tokenize(source: Chat | str | list[int], card: Card, limit: int) -> Prompt:
    try:
        if isinstance(source, Chat):
            return card.prompts.chat(source, limit)
        ids = card.prompts.text(source, limit) if isinstance(source, str) else source
        return Prompt(ids, "free")
    except TooLongError as error:
        raise ContextError(error.at_least, card.context, exact=False) from None
    except PromptError as error:
        raise ApiError(400, str(error), param="messages") from None


def _prepare(question: Question, card: Card) -> Prepared:
    _check_ids(list(question.logit_bias), card, "logit_bias")
    if not isinstance(chat := question.source, Chat):
        if len(chat) * question.n > MOST_CHOICES:
            raise ApiError(400, f"prompts times n is over the limit of {MOST_CHOICES}", param="n")
        prompts = (_tokenize(source, card, card.context) for source in chat)
        return Prepared(question, card, [_request(question, card, ids) for ids, _ in prompts])
    ids, start = _tokenize(chat, card, card.context)
    request, markup = _request(question, card, ids), card.prompts.markup
    if chat.effort == "none" and start == "free" and (ban := markup.opening_token) is not None:
        request = replace(request, logit_bias={**request.logit_bias, ban: -100})
    return Prepared(question, card, [request], start)


def _request(question: Question, card: Card, prompt: list[int]) -> Request:
    if not prompt:
        raise ApiError(400, "the prompt is empty", param="prompt")
    if (room := card.context - len(prompt)) < 1:
        raise ContextError(len(prompt), card.context)
    _check_ids(prompt, card, "prompt")
    seed = secrets.randbits(64) if question.seed is None else question.seed % (1 << 64)
    return Request(
        prompt,
        room if question.max_tokens is None else min(question.max_tokens, room),
        {**card.sampling, **question.sampling, "seed": seed},
        frozenset() if question.ignore_eos else card.stop_ids,
        logprobs=question.logprobs,
        prompt_logprobs=question.echo and question.logprobs is not None,
        logit_bias=question.logit_bias,
    )


def _check_ids(ids: list[int], card: Card, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < card.vocabulary:
        message = f"{param}: token ids must be from 0 to {card.vocabulary - 1}"
        raise ApiError(400, message, param=param)


async def _compile(chat: Chat, card: Card, start: Start) -> Grammar:
    try:
        lark = await trio.to_thread.run_sync(grammar, chat, card.prompts.markup, start)
    except PromptError as error:
        raise ApiError(400, str(error)) from None
    return await card.grammars.compile(lark)
