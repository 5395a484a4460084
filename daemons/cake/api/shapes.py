"""What the dialects' request bodies share.

A parameter that would change the answer is honoured or refused.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)
from pydantic_core import from_json, to_json

from cake.api.answers import Answer
from cake.api.choices import Choice, Event
from cake.api.errors import ApiError, unsupported
from cake.api.questions import Question
from cake.text.chat import Chat, Json, Tool

MOST_MESSAGES, MOST_TOOLS, MAX_SCHEMA = 20_000, 1024, 256 << 10

# Other servers' parameters that cake lacks, each with the values that ask for nothing.
_LACKED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("top_a", "mirostat", "min_tokens", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("stop_token_ids", "bad_words", "documents", "lora"), ([],)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "grammar", "json_schema", "chat_template"), ()),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "prompt_logprobs"), ()),
    "continue_final_message": (False,),
    "top_n_sigma": (-1, 0),
}


class Shape(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)


def _listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _small(schema: Json) -> Json:
    if len(to_json(schema)) > MAX_SCHEMA:
        raise ValueError(f"the schema is over the limit of {MAX_SCHEMA >> 10} KiB")
    return schema


def _flatten(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    return "\n".join(map(_text_of, content))


def _text_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind not in ("text", "input_text", "output_text", "reasoning_text", "refusal"):
        raise ValueError(f"this model takes only text, not a part of type {str(kind)[:50]!r}")
    if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
        raise ValueError("a text part needs `text`")
    return text


def _arguments(value: Any) -> Any:
    """A client sends back even a call that was cut off, and must be able to go on from it."""
    if not isinstance(value, str):
        return value or {}
    with suppress(ValueError):
        if isinstance(parsed := from_json(value or "{}", allow_inf_nan=False), dict):
            return parsed
    return {"malformed": value}


T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]  # or each wrong item would cost an error
NoneIsEmpty = BeforeValidator(_listed)
Text = Annotated[str, BeforeValidator(_flatten)]
Arguments = Annotated[Json, BeforeValidator(_arguments)]
Schema = Annotated[Json, AfterValidator(_small)]
ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,256}$")]
Stops = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64), NoneIsEmpty]
Effort = Annotated[str, Field(pattern="^(none|minimal|low|medium|high|xhigh|max)$")]


class Function(Shape):
    name: ToolName
    description: str | None = None
    parameters: Schema | None = Field(
        None, validation_alias=AliasChoices("parameters", "input_schema")
    )
    strict: bool | None = None

    def tool(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return Tool(self.name, self.description or "", parameters, bool(self.strict))


def offer(
    tools: Sequence[Tool], mode: str, names: Collection[str] | None, parallel: bool | None
) -> Json:
    """Chat's fields for a choice of tools. `mode` is none, auto, required, or once."""
    offered = {tool.name: tool for tool in tools}
    if len(offered) < len(tools):
        raise ApiError(400, "two tools have the same name", param="tools")
    if missing := [name for name in names or () if name not in offered]:
        message = f"tool_choice names {missing[0][:100]!r}, which is not in tools"
        raise ApiError(400, message, param="tool_choice")
    allowed = set(() if mode == "none" else offered if names is None else names)
    usable = [tool for tool in tools if tool.name in allowed]
    if (forced := mode in ("required", "once")) and not usable:
        raise ApiError(400, "tool_choice asks for a call, but there are no tools", param="tools")
    several = parallel is not False and mode != "once"
    return {"tools": usable, "must_call": forced, "parallel": several}


class Writer(ABC):
    """Translates one answer. A stream's items are events, or lines that only HTTP carries."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def start(self) -> list[Json]: ...

    @abstractmethod
    def update(self, choice: Choice, events: list[Event]) -> list[Json]: ...

    @abstractmethod
    def end(self) -> Sequence[Json | str]: ...

    @abstractmethod
    def idle(self) -> Json | str:
        """Something that keeps the connection alive, and says nothing."""

    @abstractmethod
    def failed(self, error: ApiError) -> list[Json]:
        """In place of `end`, so that an answer which is cut off never looks complete."""


class Sampling(Shape):
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)


class Body(Sampling):
    lacked: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # of the dialect's own parameters

    model: str
    stream: bool | None = None
    seed: int | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=4096, fail_fast=True
    )
    chat_template_kwargs: Json | None = None

    @abstractmethod
    def question(self) -> Question: ...

    @abstractmethod
    def writer(self, answer: Answer) -> Writer: ...

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        try:
            body = cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise _explained(error) from None
        lacked = _LACKED | dict(cls.lacked)
        for name, value in (body.model_extra or {}).items():
            if value is not None and value not in lacked.get(name, (value,)):
                shown = json.dumps(value)
                raise unsupported(name, f"{name}: {shown}" if len(shown) < 30 else name)
        return body

    def ask(self, source: Chat | Sequence[str | list[int]], **rest: Any) -> Question:
        sampling = {n: v for n in Sampling.model_fields if (v := getattr(self, n)) is not None}
        common: Json = {"ignore_eos": bool(self.ignore_eos), "logit_bias": self.logit_bias or {}}
        return Question(self.model, source, sampling, self.seed, **common, **rest)


def _explained(error: ValidationError) -> ApiError:
    """Of a union's complaints, the one that got furthest is about the form that was meant."""
    problems = error.errors(include_input=False, include_url=False)[:10]
    first = problems[0]["loc"][:1]
    problem = max((p for p in problems if p["loc"][:1] == first), key=lambda p: len(p["loc"]))
    places = (str(place)[:100] for place in problem["loc"])
    param = ".".join(p for p in places if "[" not in p and not p.lstrip("_")[:1].isupper()) or None
    reason = problem["msg"].removeprefix("Value error, ")[:500]
    return ApiError(400, f"{param or 'the body'}: {reason}", param=param)
