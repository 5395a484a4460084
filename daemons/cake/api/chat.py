"""OpenAI's /v1/chat/completions."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from cake.api.answers import Answer
from cake.api.choices import Choice, Event, Part, Score
from cake.api.errors import ApiError
from cake.api.openai import ChoicesBody, ChoicesWriter, Format, TopLogprobs, token_scores
from cake.api.questions import Question
from cake.api.shapes import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Arguments,
    Effort,
    Function,
    Many,
    NoneIsEmpty,
    Shape,
    Text,
    Writer,
    offer,
)
from cake.text.chat import Call, Chat, Json, Turn


class _Called(Shape):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class _Call(Shape):
    id: str | None = None
    function: _Called


class _Message(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    refusal: Text = ""
    reasoning: Text = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[Many[_Call], NoneIsEmpty] = Field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None
    audio: None = None
    function_call: None = None

    def turn(self) -> Turn:
        role = "system" if self.role == "developer" else self.role
        made = self.tool_calls if role == "assistant" else []
        calls = tuple(Call(c.id or "", c.function.name, c.function.arguments) for c in made)
        call_id, name = self.tool_call_id or "", self.name or ""
        return Turn(role, self.content or self.refusal, self.reasoning, calls, call_id, name)


class _Tool(Shape):
    type: Literal["function"] = "function"
    function: Function


class _Allowed(Shape):
    mode: Literal["auto", "required"]
    tools: Many[_Tool]


class _AllowedChoice(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class ChatBody(ChoicesBody):
    lacked: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "best_of": (1,),
        "echo": (False,),
        **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
        **dict.fromkeys(("reasoning", "thinking", "think", "enable_thinking"), ()),
    }

    messages: Many[_Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    tools: Many[_Tool] | None = Field(None, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _Tool | _AllowedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: Format | None = None
    reasoning_effort: Effort | None = None

    def question(self) -> Question:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs", param="top_logprobs")
        tools = [tool.function.tool() for tool in self.tools or ()]
        chat = Chat(
            [message.turn() for message in self.messages],
            schema=self.response_format.required() if self.response_format else None,
            effort=self.reasoning_effort,
            options=self.chat_template_kwargs or {},
            **offer(tools, *self._chosen(), self.parallel_tool_calls),
        )
        return self.ask(
            chat,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stops=self.stop,
            n=self.n or 1,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
        )

    def _chosen(self) -> tuple[str, list[str] | None]:
        if isinstance(choice := self.tool_choice, _Tool):
            return "once", [choice.function.name]
        if isinstance(choice, _AllowedChoice):
            allowed = choice.allowed_tools
            return allowed.mode, [tool.function.name for tool in allowed.tools]
        return choice or "auto", None

    def writer(self, answer: Answer) -> Writer:
        return _Writer(answer, self, "chatcmpl", "chat.completion.chunk")


def _call(part: Part, arguments: str) -> Json:
    function = {"name": part.name, "arguments": arguments}
    return {"id": f"call_{part.id}", "type": "function", "function": function}


class _Writer(ChoicesWriter):
    def _choice(self, choice: Choice, scores: Sequence[Score], **members: Any) -> Json:
        scored = self.answer.question.logprobs is not None
        logprobs = {"content": token_scores(scores), "refusal": None} if scored else None
        return {"index": choice.index, "logprobs": logprobs, "finish_reason": None} | members

    def _whole_choice(self, choice: Choice) -> Json:
        calls = [_call(part, part.text) for part in choice.parts if part.kind == "call"]
        content = choice.text("text") or (None if calls else "")
        more = {"reasoning_content": choice.text("reasoning"), "tool_calls": calls}
        message = {"role": "assistant", "content": content} | {k: v for k, v in more.items() if v}
        return self._choice(choice, choice.scores, message=message, finish_reason=choice.finish)

    def whole(self) -> Json:
        choices = [*map(self._whole_choice, self.answer.choices)]
        return self.with_usage(choices) | {"object": "chat.completion"}

    def start(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [self.chunk(self._choice(choice, (), delta=delta)) for choice in self.answer.choices]

    def update(self, choice: Choice, events: list[Event]) -> list[Json]:
        chunks = [
            self._choice(choice, event.scores, delta=delta)
            for event in events
            if (delta := _delta(event))
        ]
        if choice.finish:
            chunks.append(self._choice(choice, (), delta={}, finish_reason=choice.finish))
        return [*map(self.chunk, chunks)]


def _delta(event: Event) -> Json | None:
    part = event.part
    if part.kind != "call":
        key = "content" if part.kind == "text" else "reasoning_content"
        return {key: event.text} if event.kind == "delta" else None
    if event.kind == "close":
        return None
    call = _call(part, "") if event.kind == "open" else {"function": {"arguments": event.text}}
    return {"tool_calls": [{"index": part.call_index} | call]}
