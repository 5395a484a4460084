"""A conversation, whichever dialect it came in and whichever model it is for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


class PromptError(Exception):
    """The request's text cannot become a prompt. The message is for its sender, not the log."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Json
    strict: bool = False  # its arguments must fit `parameters` even when the call is not forced


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Json


@dataclass(frozen=True)
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # of the call that a tool's turn answers
    name: str = ""


@dataclass(frozen=True)
class Chat:
    turns: Sequence[Turn]
    tools: Sequence[Tool] = ()  # only those that may be called now
    must_call: bool = False
    parallel: bool = True
    schema: Json | None = None  # what an answer that is not a call must fit
    effort: str | None = None  # "none" turns reasoning off, and None leaves it to the model
    budget: int | None = None  # the most tokens of reasoning
    prefill: str = ""  # how the answer begins
    options: Mapping[str, Any] = field(default_factory=dict)  # variables for the chat template
