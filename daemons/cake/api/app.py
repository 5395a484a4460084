"""The routes."""

from collections.abc import Sequence
from types import ModuleType

import trio
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cake.api.access import Access
from cake.api.calls import MAX_BODY, PATHS, check_size, crashed, dialect, respond
from cake.api.errors import ApiError
from cake.api.questions import find_model
from cake.api.records import Observer, Record
from cake.api.serving import Models
from cake.text.chat import Json

_ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's and Anthropic's
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
)


def _json(body: Json, status: int = 200) -> Response:
    headers = {"Retry-After": "2"} if status in (429, 503) else None
    return Response(to_json(body, inf_nan_mode="null"), status, headers, "application/json")


def _dialect(scope: Scope) -> ModuleType:
    return dialect(scope["path"], "anthropic-version" in Headers(scope=scope))


def _refusal(scope: Scope, error: ApiError) -> Response:
    record: Record = scope["record"]
    record.status = error.status
    return _json(_dialect(scope).error_body(error, record.id), error.status)


def _event(item: Json | str) -> bytes:
    """In ASCII, as some clients break lines at U+2028."""
    if isinstance(item, str):
        return f"{item}\n\n".encode()
    name = f"event: {item['type']}\n".encode() if "type" in item else b""
    return b"%bdata: %b\n\n" % (name, to_json(item, ensure_ascii=True, inf_nan_mode="null"))


class _Answers:
    """Streamed or not, the work stops as soon as the client hangs up."""

    def __init__(self, models: Models) -> None:
        self._models = models

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        data = bytearray()
        try:
            async for piece in Request(scope, receive).stream():
                data += piece
                if len(data) > MAX_BODY:  # counting values at every piece would be quadratic
                    check_size(data)
        except ClientDisconnect:
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_cancel_on_disconnect, receive, nursery.cancel_scope)
            if response := await self._answer(data, scope["record"], send):
                await response(scope, receive, send)
            nursery.cancel_scope.cancel()

    async def _answer(self, data: bytearray, record: Record, send: Send) -> Response | None:
        streaming = False

        async def stream(items: Sequence[Json | str]) -> None:
            nonlocal streaming
            if not streaming:
                streaming, start = True, {"status": 200, "headers": _STREAM_HEADERS}
                await send({"type": "http.response.start"} | start)
            body = b"".join(map(_event, items))
            await send({"type": "http.response.body", "body": body, "more_body": True})

        result = await respond(self._models, data, record, stream)
        if not streaming:
            return _json(result.body, result.status)
        await send({"type": "http.response.body"})
        return None


async def _cancel_on_disconnect(receive: Receive, scope: trio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, ApiError):
        error = crashed(error, request.scope["record"])
    return _refusal(request.scope, error)


def _routes(models: Models) -> list[BaseRoute]:
    async def health(request: Request) -> Response:
        if models.problem():  # which is not for callers without the key
            return _json({"status": "unavailable"}, 503)
        return _json({"status": "ok"})

    async def list_models(request: Request) -> Response:
        return _json(_dialect(request.scope).model_list(models.models()))

    async def get_model(request: Request) -> Response:
        model = find_model(models, request.path_params["id"])
        return _json(_dialect(request.scope).model_entry(model))

    return [
        *(Route(path, _Answers(models), methods=["POST"]) for path in PATHS),
        Route("/health", health),
        Route("/v1/models", list_models),
        Route("/v1/models/{id:path}", get_model),
    ]


def make_app(
    models: Models, access: Access, extra: Sequence[BaseRoute] = (), observe: Observer | None = None
) -> ASGIApp:
    """Every response carries a request id. Those under /v1 are logged and observed."""
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), _on_error)
    routed = Starlette(routes=[*_routes(models), *extra], exception_handlers=handlers)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = access.refusal(scope["path"], Headers(scope=scope))
        await (_refusal(scope, refusal) if refusal else routed)(scope, receive, send)

    exposed = (*_ID_HEADERS, "retry-after")
    shared = CORSMiddleware(
        guarded,
        access.origins,
        ("GET", "POST"),
        ("*",),
        allow_private_network=True,
        expose_headers=exposed,
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        path: str = scope["path"]
        other = "/v1/models" if path.startswith("/v1/models") else "other"
        scope["record"] = record = Record(path if path in PATHS else other)
        named = [(name.encode(), record.id.encode()) for name in _ID_HEADERS]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *named]
                if scope["method"] != "POST":  # a POST has its status only once it has ended
                    record.status = message["status"]
            await send(message)

        is_api = path.startswith("/v1/")
        try:
            await (shared if is_api and access.origins else guarded)(scope, receive, send_with_id)
        except Exception:
            if record.status != 500:  # else it is logged, and Starlette raises it again
                raise
        finally:
            if is_api and (record.route, record.status) != ("/v1/models", 200):  # pages poll it
                record.close(observe)

    return app
