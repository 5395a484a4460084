"""The routes."""

from collections.abc import Sequence

import trio
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from cake.api import openai
from cake.api.access import Access
from cake.api.answers import find_model, prepare
from cake.api.errors import ApiError
from cake.api.records import Observer
from cake.api.serving import Models
from cake.api.shapes import ChatBody, CompletionBody

MAX_BODY = 16 << 20


class _Completions:
    """Streamed or not, the work stops as soon as the client hangs up."""

    def __init__(self, models: Models, shape: type[ChatBody | CompletionBody]) -> None:
        self._models, self._shape = models, shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            data = await _read_body(Request(scope, receive))
        except ClientDisconnect:
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_cancel_on_disconnect, receive, nursery.cancel_scope)
            try:
                response = await self._answer(self._shape.parse(data), send)
            except ApiError as error:
                response = openai.error_response(error)
            if response:
                await response(scope, receive, send)
            nursery.cancel_scope.cancel()

    async def _answer(self, body: ChatBody | CompletionBody, send: Send) -> Response | None:
        with (await prepare(self._models, body)).ask() as answer:
            if not body.stream:
                return await openai.whole(body, answer)
            await openai.stream(body, answer, send)
            return None


async def _read_body(request: Request) -> bytearray:
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > MAX_BODY:
            raise ApiError(413, f"the body is over the limit of {MAX_BODY >> 20} MiB")
    return data


async def _cancel_on_disconnect(receive: Receive, scope: trio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "the server failed; see its log")
    return openai.error_response(error)


def make_app(
    models: Models, access: Access, extra: Sequence[BaseRoute] = (), observe: Observer | None = None
) -> ASGIApp:
    async def health(request: Request) -> Response:
        if models.problem():  # which is not for callers without the key
            return JSONResponse({"status": "unavailable"}, 503)
        return JSONResponse({"status": "ok"})

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [*map(openai.model_entry, models.models())]})

    async def get_model(request: Request) -> Response:
        return JSONResponse(openai.model_entry(find_model(models, request.path_params["id"])))

    routes = [
        Route("/health", health),
        Route("/v1/models", list_models),
        Route("/v1/models/{id:path}", get_model),
        Route("/v1/chat/completions", _Completions(models, ChatBody), methods=["POST"]),
        Route("/v1/completions", _Completions(models, CompletionBody), methods=["POST"]),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _on_error)
    app = Starlette(routes=[*routes, *extra], exception_handlers=handlers)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = access.refusal(scope["path"], Headers(scope=scope))
        await (openai.error_response(refusal) if refusal else app)(scope, receive, send)

    return guarded
