"""Who may use the API."""

from hmac import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cake.api.errors import ApiError
from cake.api.openai import error_response


class Guard:
    """With a key, every route but /health needs it.

    With none the server is on loopback, where the danger is a web page in the user's browser. So a
    Host or Origin that is not this machine is refused.
    """

    def __init__(self, app: ASGIApp, key: str | None, host: str) -> None:
        self._app, self._key = app, key
        self._own = {"localhost", "127.0.0.1", "::1", host}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] != "/health"
        refusal = self._refusal(Headers(scope=scope)) if guarded else None
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._key:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer" and compare_digest(
                given.encode("latin-1"), self._key.encode()
            ):
                return None
            return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        urls = [f"//{headers.get('host', 'localhost')}", *headers.getlist("origin")]
        if all(self._is_own(url) for url in urls):
            return None
        return ApiError(403, "without CAKE_API_KEY, the Host and Origin must be this machine")

    def _is_own(self, url: str) -> bool:
        try:
            return urlsplit(url).hostname in self._own
        except ValueError:
            return False
