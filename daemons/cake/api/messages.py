"""Anthropic's /v1/messages."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import to_json

from cake.api.answers import Answer
from cake.api.anthropic import MessageWriter, signed
from cake.api.errors import unsupported
from cake.api.openai import Format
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
    Stops,
    Text,
    Writer,
    offer,
)
from cake.text.chat import Call, Chat, Json, Tool, Turn

_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result", "tool_reference")


def _known(kind: Any) -> Any:
    if kind not in _BLOCKS:
        raise ValueError(f"this model takes only text, not a block of type {str(kind)[:50]!r}")
    return kind


def _blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class _Block(Shape):
    type: Annotated[str, BeforeValidator(_known)]
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Arguments = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Annotated[Many["_Block"], BeforeValidator(_blocks)] = Field(default_factory=list)
    is_error: bool | None = None
    status: str | None = None
    tool_name: str = ""


def _text(blocks: list[_Block]) -> str:
    return "\n".join(
        block.text if block.type == "text" else f"You can now call {block.tool_name}."
        for block in blocks
        if block.type in ("text", "tool_reference")
    )


class _Message(Shape):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Many[_Block], BeforeValidator(_blocks)]


def _turns(role: Literal["system", "user", "assistant"], blocks: list[_Block]) -> Iterator[Turn]:
    text = _text(blocks)
    if role == "assistant":
        reasoning = "\n".join(
            b.thinking or signed(b.signature) for b in blocks if b.type == "thinking"
        )
        calls = tuple(Call(b.id, b.name, b.input) for b in blocks if b.type == "tool_use")
        yield Turn(role, text, reasoning, calls)
        return
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        failed = result.is_error or result.status == "failed"
        content = ("Error: " if failed else "") + _text(result.content)
        yield Turn("tool", content, call_id=result.tool_use_id)
    if text or not results:
        yield Turn(role, text)


class _Tool(Function):
    type: Literal["custom"] | None = None
    defer_loading: bool | None = None  # until a tool's result refers to it
    input_examples: Many[Json] | None = None

    def tool(self) -> Tool:
        tool, examples = super().tool(), self.input_examples or ()
        lines = (f"\nExample input: {to_json(example).decode()}" for example in examples)
        return replace(tool, description=tool.description + "".join(lines))


class _ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Shape):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, ge=1)
    display: str | None = None


class _Output(Shape):
    effort: Effort | None = None
    format: Format | None = None


class _Edits(Shape):
    edits: Many[Json] = Field(default_factory=list)


class CountBody(Body):
    """All that /v1/messages/count_tokens needs."""

    lacked: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "n": (1,),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        **dict.fromkeys(("container", "thread", "compaction", "stop", "response_format"), ()),
    }

    messages: Many[_Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Text = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = Field(default_factory=list)
    tools: Many[_Tool] | None = Field(None, max_length=MOST_TOOLS)
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: Format | None = None
    context_management: _Edits | None = None

    def question(self) -> Question:
        edits = self.context_management.edits if self.context_management else []
        if not all(str(edit.get("type")).startswith("clear_thinking") for edit in edits):
            raise unsupported("context_management", "context_management beyond clear_thinking")
        return self.ask(self._chat(), max_tokens=self.max_tokens, stops=self.stop_sequences)

    def _chat(self) -> Chat:
        turns = [Turn("system", self.system)] if self.system else []
        for role, run in groupby(self.messages, lambda message: message.role):
            turns += _turns(role, [block for message in run for block in message.content])
        begun = turns[-1].role == "assistant" and not turns[-1].calls
        prefill = turns.pop().content if begun else ""
        choice, output = self.tool_choice or _ToolChoice(), self.output_config or _Output()
        mode = {"any": "required", "tool": "once"}.get(choice.type, choice.type)
        names = [choice.name] if choice.type == "tool" else None
        results = (block for message in self.messages for block in message.content)
        loaded = {choice.name, *(part.tool_name for result in results for part in result.content)}
        tools = [t.tool() for t in self.tools or () if not t.defer_loading or t.name in loaded]
        thinking = self.thinking if self.thinking and self.thinking.type != "disabled" else None
        wanted = output.format or self.output_format
        return Chat(
            turns,
            schema=wanted.required() if wanted else None,
            effort=output.effort or "medium" if thinking else "none",
            budget=thinking.budget_tokens if thinking else None,
            prefill=prefill,
            options=self.chat_template_kwargs or {},
            **offer(tools, mode, names, not choice.disable_parallel_tool_use),
        )

    def writer(self, answer: Answer) -> Writer:
        return MessageWriter(answer, not self.thinking or self.thinking.display != "omitted")


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=0)
