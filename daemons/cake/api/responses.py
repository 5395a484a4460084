"""OpenAI's /v1/responses. Nothing is stored, so each request carries its whole conversation."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from cake.api.answers import Answer
from cake.api.errors import ApiError
from cake.api.openai import Format, TopLogprobs
from cake.api.outputs import OutputWriter
from cake.api.questions import Question
from cake.api.shapes import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Arguments,
    Body,
    Effort,
    Function,
    Many,
    Shape,
    Text,
    ToolName,
    Writer,
    offer,
)
from cake.text.chat import Call, Chat, Json, Tool, Turn
from cake.text.fitting import merged

_ECHOED = {
    *("model", "instructions", "max_output_tokens", "temperature", "top_p", "metadata"),
    *("tools", "tool_choice", "parallel_tool_calls", "reasoning", "top_logprobs"),
}


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class _Item(Shape):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Text = ""
    call_id: Text = ""
    namespace: str | None = None
    name: str | None = None
    arguments: Arguments = Field(default_factory=dict)
    output: Text = ""

    def turn(self) -> Turn:
        if self.type == "reasoning":
            return Turn("assistant", reasoning=self.content)
        if self.type == "function_call":
            call = Call(self.call_id, _qualified(self.namespace, self.name or ""), self.arguments)
            return Turn("assistant", calls=(call,))
        if self.type == "function_call_output":
            return Turn("tool", self.output, call_id=self.call_id)
        return Turn("system" if self.role == "developer" else self.role, self.content)


class _Function(Function):
    type: Literal["function"]


class _Namespace(Shape):
    type: Literal["namespace"]
    name: ToolName
    tools: Many[_Function] = Field(max_length=MOST_TOOLS)


class _Named(Shape):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class _Allowed(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[_Named]


class _TextOptions(Shape):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Shape):
    effort: Effort | None = None


class _Caching(Shape):
    prewarm: Literal[False] | None = None


def _items(value: Any) -> Any:
    return [{"content": value}] if isinstance(value, str) else value


class ResponsesBody(Body):
    lacked: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "n": (1,),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation"), ()),
        **dict.fromkeys(("stop", "response_format", "max_tokens"), ()),
    }

    input: Annotated[
        Many[_Item], Field(min_length=1, max_length=MOST_MESSAGES), BeforeValidator(_items)
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Many[Annotated[_Function | _Namespace, Field(discriminator="type")]] | None = Field(
        None, max_length=MOST_TOOLS
    )
    tool_choice: Literal["none", "auto", "required"] | _Named | _Allowed | None = None
    parallel_tool_calls: bool | None = None
    text: _TextOptions | None = None
    reasoning: _Reasoning | None = None
    include: Many[str] | None = None
    top_logprobs: TopLogprobs | None = None
    metadata: dict[str, str] | None = Field(None, fail_fast=True)
    prompt_cache_options: _Caching | None = None

    def functions(self) -> dict[str, tuple[str | None, _Function]]:
        """By the name that the model sees, each with its namespace."""
        found = [
            (entry.name if isinstance(entry, _Namespace) else None, function)
            for entry in self.tools or ()
            for function in (entry.tools if isinstance(entry, _Namespace) else [entry])
        ]
        named = {_qualified(space, function.name): (space, function) for space, function in found}
        if not len(named) == len(found) <= MOST_TOOLS:
            message = f"tools must have different names, and be at most {MOST_TOOLS}"
            raise ApiError(400, message, param="tools")
        return named

    def question(self) -> Question:
        turns = [Turn("system", self.instructions)] if self.instructions else []
        for role, run in groupby((item.turn() for item in self.input), lambda turn: turn.role):
            same = list(run)  # an answer's reasoning, text and calls are separate items
            turns += [merged(same)] if role == "assistant" else same
        tools: list[Tool] = [
            replace(function.tool(), name=name) for name, (_, function) in self.functions().items()
        ]
        chat = Chat(
            turns,
            schema=self.text.format.required() if self.text and self.text.format else None,
            effort=self.reasoning.effort if self.reasoning else None,
            options=self.chat_template_kwargs or {},
            **offer(tools, *self._chosen(), self.parallel_tool_calls),
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        logprobs = self.top_logprobs or 0 if scored else None
        return self.ask(chat, max_tokens=self.max_output_tokens, logprobs=logprobs)

    def _chosen(self) -> tuple[str, list[str] | None]:
        if isinstance(choice := self.tool_choice, _Named):
            return "once", [_qualified(choice.namespace, choice.name)]
        if isinstance(choice, _Allowed):
            return choice.mode, [_qualified(tool.namespace, tool.name) for tool in choice.tools]
        return choice or "auto", None

    def writer(self, answer: Answer) -> Writer:
        settings: Json = {"tool_choice": "auto", "tools": [], "parallel_tool_calls": True}
        settings |= self.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        names = {name: (space, f.name) for name, (space, f) in self.functions().items()}
        return OutputWriter(answer, settings, names)
