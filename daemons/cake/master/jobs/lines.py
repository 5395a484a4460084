"""The lines of OpenAI's batch input and output files."""

import json
import secrets
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json, to_json

from cake.api.calls import PATHS, Result, check_size
from cake.api.errors import ApiError


class LineError(Exception):
    """A line is not a request. The message says why, and does not quote the prompt."""


class Line(NamedTuple):
    number: int  # in the file
    custom_id: str
    url: str
    body: bytes


class Output(NamedTuple):
    number: int  # of its line
    text: bytes
    failed: bool


class _Body(BaseModel):
    model: str = Field(min_length=1, max_length=4096)


class _Envelope(BaseModel):
    model_config = ConfigDict(strict=True)

    custom_id: str = Field(min_length=1, max_length=1024)
    method: Literal["POST"]
    url: str
    body: _Body


def parse_line(number: int, text: bytes) -> tuple[Line, str]:
    """Returns its model too. The rest of the body is the API's to judge, when it runs."""
    if text.startswith(b"["):
        raise LineError("it starts a JSON array; put each request by itself on a line of its own")
    try:
        check_size(text)
        text.decode()
        document = from_json(text, allow_inf_nan=False)
    except ApiError as error:
        raise LineError(str(error)) from None
    except UnicodeDecodeError:
        raise LineError("it is not UTF-8 text; save the file as UTF-8") from None
    except ValueError as error:
        raise LineError(f"it is not JSON by itself: {str(error).replace('line 1 ', '')}") from None
    if not isinstance(document, dict):
        raise LineError("it must be one JSON object, with custom_id, method, url and body")
    try:
        envelope = _Envelope.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = "must be an object" if problem["type"] == "model_type" else problem["msg"]
        raise LineError(f"{'.'.join(map(str, problem['loc']))}: {cause}") from None
    if envelope.url not in PATHS:
        raise LineError(f"url must be one of {', '.join(PATHS)}")
    line = Line(number, envelope.custom_id, envelope.url, to_json(document["body"]))
    return line, envelope.body.model


def output_line(line: Line, result: Result) -> Output:
    """OpenAI's `error` is only for a failure with no HTTP response, which ours always have."""
    output = {
        "id": f"batch_req_{secrets.token_hex(12)}",
        "custom_id": line.custom_id,
        "response": {"status_code": result.status, "request_id": result.id, "body": result.body},
        "error": None,
    }
    return Output(line.number, f"{json.dumps(output)}\n".encode(), result.status != 200)
