"""Answers and errors in OpenAI's shapes."""

import json
import secrets
import time
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Send

from cake.api.answers import Answer
from cake.api.errors import ApiError
from cake.api.serving import Model
from cake.api.shapes import Body, ChatBody

Json = dict[str, Any]


def model_entry(model: Model) -> Json:
    return {"id": model.id, "object": "model", "created": model.created, "owned_by": "cake"}


def _error(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def error_response(error: ApiError) -> Response:
    headers = {"Retry-After": "2"} if error.status in (429, 503) else None
    return JSONResponse(_error(error), error.status, headers)


def _usage(answer: Answer) -> Json:
    prompt, completion = answer.prompt_tokens, answer.completion_tokens
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
    }


def _envelope(body: Body) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    identity = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
    return identity | {"created": int(time.time()), "model": body.model}


def _choices(content: Json, finish: str | None = None) -> Json:
    return {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish}]}


async def whole(body: Body, answer: Answer) -> Response:
    text = "".join([piece async for piece in answer])
    message = {"message": {"role": "assistant", "content": text}}
    choices = _choices(message if isinstance(body, ChatBody) else {"text": text}, answer.finish)
    return JSONResponse(_envelope(body) | choices | {"usage": _usage(answer)})


async def stream(body: Body, answer: Answer, send: Send) -> None:
    """Server-sent events. An answer that is cut off ends with an error, and never with [DONE]."""
    chat, envelope = isinstance(body, ChatBody), _envelope(body)
    with_usage = body.stream_options and body.stream_options.include_usage
    if with_usage:
        envelope["usage"] = None

    async def emit(data: Json | str, more: bool = True) -> None:
        event = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
        await send({"type": "http.response.body", "body": event.encode(), "more_body": more})

    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if chat:
        await emit(envelope | _choices({"delta": {"role": "assistant", "content": ""}}))
    try:
        async for text in answer:
            await emit(
                envelope | _choices({"delta": {"content": text}} if chat else {"text": text})
            )
    except ApiError as error:
        return await emit(_error(error), more=False)
    await emit(envelope | _choices({"delta": {}} if chat else {"text": ""}, answer.finish))
    if with_usage:
        await emit(envelope | {"choices": [], "usage": _usage(answer)})
    return await emit("[DONE]", more=False)
