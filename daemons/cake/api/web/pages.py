"""The pages' files. They are the same for everyone, and hold nothing of the cluster."""

from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_STATIC = Path(__file__).with_name("static")

# Only our own files run or load, and only the sanitiser may turn a string into markup.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)


class _Headers:
    def __init__(self, app: ASGIApp, caching: str) -> None:
        self._app = app
        self._headers = {
            "Content-Security-Policy": "; ".join(_POLICY),
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
            "Cache-Control": caching,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        await self._app(scope, receive, send_with_headers)


def protected(caching: str) -> list[Middleware]:
    return [Middleware(_Headers, caching)]


def page_routes() -> list[BaseRoute]:
    """Browsers ask again for each file, so an upgrade never mixes old scripts with new."""
    middleware = protected("no-cache")

    def page(path: str, name: str) -> Route:
        async def send_page(request: Request) -> Response:
            return FileResponse(_STATIC / name)

        return Route(path, send_page, middleware=middleware)

    files = Mount("/static", StaticFiles(directory=_STATIC), middleware=middleware)
    return [page("/", "chat.html"), page("/admin", "admin.html"), files]
