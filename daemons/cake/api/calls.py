"""One request, from its path and body to its result, whether or not it came by HTTP."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from starlette.types import Message

from cake.api import openai
from cake.api.answers import prepare
from cake.api.errors import ApiError
from cake.api.records import Observer, Record
from cake.api.serving import Models
from cake.api.shapes import ChatBody, CompletionBody

Json = dict[str, Any]
Emit = Callable[[Json], Awaitable[None]]
PATHS: dict[str, type[ChatBody | CompletionBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
}


class Result(NamedTuple):
    status: int
    body: Json
    id: str


async def call(
    models: Models,
    path: str,
    body: bytes | bytearray | str,
    *,
    background: bool = False,
    emit: Emit | None = None,
    observe: Observer | None = None,
) -> Result:
    async def send(message: Message) -> None:
        if emit and message.get("body", b"").startswith(b"data: {"):
            await emit(json.loads(message["body"][6:]))

    record = Record(path, background=background)
    try:
        if path not in PATHS:
            raise ApiError(404, f"the path must be one of {', '.join(PATHS)}")
        parsed = PATHS[path].parse(body.encode() if isinstance(body, str) else body)
        with (await prepare(models, parsed)).ask() as answer:
            record.model = parsed.model
            if emit and parsed.stream:
                await openai.stream(parsed, answer, send)
                result = {}
            else:
                parsed.stream = False
                result = json.loads(bytes((await openai.whole(parsed, answer)).body))
        record.status = 200
    except ApiError as error:
        record.status, result = error.status, json.loads(bytes(openai.error_response(error).body))
    finally:
        record.close(observe)
    return Result(record.status, result, record.id)
