"""What the API needs from whoever serves the models."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from cake.text.prompts import Prompts


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: dict[str, Any]
    stop_ids: frozenset[int]


class Tokens(Protocol):
    @property
    def cached_tokens(self) -> int:
        """How much of the prompt an earlier request had already computed."""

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
