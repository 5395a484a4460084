"""OpenAI's request bodies. A parameter that would change the answer is honoured or refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from cake.api.errors import ApiError

# Parameters that cake lacks, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "chat_template_kwargs": ({},),
}


class _Shape(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class StreamOptions(_Shape):
    include_usage: bool | None = None


class SamplingBody(_Shape):
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=1 << 31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)


def _listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


class Body(SamplingBody):
    model: str
    seed: int | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop: Annotated[
        list[Annotated[str, Field(max_length=1000)]], BeforeValidator(_listed), Field(max_length=64)
    ] = []
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            problem = error.errors()[0]
            param = ".".join(map(str, problem["loc"])) or None
            reason = problem["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {reason}", param=param) from None
        for name, value in (body.model_extra or {}).items():
            harmless = _UNSUPPORTED.get(name, (value,))
            if value is not None and not any(
                type(v) is type(value) and v == value for v in harmless
            ):
                raise ApiError(
                    400, f"{name} is not supported", param=name, code="unsupported_parameter"
                )
        return body


def _flatten(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if (
            not isinstance(part, dict)
            or part.get("type") != "text"
            or not isinstance(part.get("text"), str)
        ):
            raise ValueError("this model takes only parts of type 'text'")
    return "\n".join(part["text"] for part in content)


class Message(_Shape):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_flatten)] = ""

    def for_template(self) -> dict[str, str]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content,
        }


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)


def _one_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str) or (
        isinstance(prompt, list) and all(type(i) is int for i in prompt)
    ):
        return prompt
    raise ValueError("give one prompt, as a string or a list of token ids")


class CompletionBody(Body):
    prompt: Annotated[str | list[int], BeforeValidator(_one_prompt)]
    max_tokens: int | None = Field(16, ge=1)
