"""What the API needs from whoever serves the models."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from cake.text.prompts import Prompts


class Grammar:
    """Stands for a compiled grammar, which any number of one model's requests may use."""

    number: int


class Grammars(Protocol):
    async def compile(self, lark: str) -> Grammar:
        """See `text.grammars` for the dialect. Raises ApiError."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int  # which may be 0
    sampling: dict[str, Any]
    stop_ids: frozenset[int]
    id: str = ""  # for the log
    choice: int = 0  # choices of one prompt share a seed, and each has noise of its own
    logprobs: int | None = None  # how many alternatives to score, if scores are wanted
    prompt_logprobs: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: Grammar | None = None
    background: bool = False  # it yields to all other requests, and has a queue of its own


class Logprob(NamedTuple):
    """From the model's own distribution, before any bias, penalty, grammar or temperature."""

    logprob: float
    top: Sequence[tuple[int, float]]  # the likeliest tokens, best first


class Tokens(Protocol):
    @property
    def logprobs(self) -> Sequence[Logprob]:
        """If asked for, one for each token of the answer. It may be ahead of `next`."""

    @property
    def prompt_logprobs(self) -> Sequence[Logprob]:
        """If asked for, one for each prompt token but the first, once `next` has returned."""

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt an earlier request had already computed."""

    @property
    def ready(self) -> bool:
        """Whether `next` has a token that it need not wait for."""

    async def next(self) -> int | None:
        """The next sampled id, or None after the last. Raises ApiError if the answer is cut off."""


@dataclass(frozen=True)
class Card:
    """What a request needs to know about a model."""

    prompts: Prompts
    vocabulary: int
    context: int
    stop_ids: frozenset[int]
    sampling: Mapping[str, float]  # the model's own defaults
    grammars: Grammars


class Model(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def created(self) -> int: ...

    def card(self) -> Card:
        """Raises ApiError if the model cannot answer now."""

    def generate(self, request: Request) -> AbstractContextManager[Tokens]:
        """Leaving the block ends the request and frees its pages."""


class Models(Protocol):
    def models(self) -> Sequence[Model]: ...

    def problem(self) -> str | None:
        """Why some wanted model cannot answer, if one cannot."""
