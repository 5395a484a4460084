"""What OpenAI's three dialects share, and what its two older ones do."""

import time
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from cake.api.answers import Answer
from cake.api.choices import Score
from cake.api.errors import ApiError
from cake.api.serving import Model
from cake.api.shapes import Body, Schema, Shape, Stops, Writer
from cake.text.chat import Json

TopLogprobs = Annotated[int, Field(ge=0, le=20)]


def model_entry(model: Model) -> Json:
    return {"id": model.id, "object": "model", "created": model.created, "owned_by": "cake"}


def model_list(models: Sequence[Model]) -> Json:
    return {"object": "list", "data": [*map(model_entry, models)]}


def error_body(error: ApiError, request_id: str = "") -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def token_text(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def token_scores(scores: Sequence[Score]) -> list[Json]:
    def entry(token: bytes, logprob: float | None) -> Json:
        return {"token": token_text(token), "bytes": list(token), "logprob": logprob}

    return [
        entry(score.token, score.logprob) | {"top_logprobs": [entry(*top) for top in score.top]}
        for score in scores
    ]


class Format(Shape):
    """Chat nests the schema one level deeper than Responses does."""

    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    schema_: Schema | None = Field(None, alias="schema")
    json_schema: "Format | None" = None

    def required(self) -> Json | None:
        schema = (self.json_schema or self).schema_
        if self.type == "json_schema" and schema is None:
            raise ApiError(400, "the format json_schema needs a schema", param="response_format")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class StreamOptions(Shape):
    include_usage: bool | None = None


class ChoicesBody(Body):
    n: int | None = Field(None, ge=1, le=128)
    stop: Stops = Field(default_factory=list)
    stream_options: StreamOptions | None = None


class ChoicesWriter(Writer):
    def __init__(self, answer: Answer, body: ChoicesBody, prefix: str, kind: str) -> None:
        super().__init__(answer)
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._envelope: Json = {
            "id": f"{prefix}-{answer.id}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
            **({"usage": None} if self._with_usage else {}),
        }

    def chunk(self, choice: Json) -> Json:
        return self._envelope | {"choices": [choice]}

    def with_usage(self, choices: list[Json]) -> Json:
        answer = self.answer
        usage = {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.completion_tokens,
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }
        return self._envelope | {"choices": choices, "usage": usage}

    def end(self) -> Sequence[Json | str]:
        return [*([self.with_usage([])] if self._with_usage else []), "data: [DONE]"]

    def idle(self) -> Json | str:
        return ": working"

    def failed(self, error: ApiError) -> list[Json]:
        return [error_body(error)]
