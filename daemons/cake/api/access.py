"""Who may use the API."""

import re
from dataclasses import dataclass
from hmac import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from cake.api.errors import ApiError

# They hold no secret, or have their own sign-in.
_PAGES = re.compile(r"/|/favicon\.ico|/(static|admin)(/.*)?")


@dataclass(frozen=True)
class Access:
    """With a key, every route but /health and the pages needs it.

    On loopback the danger is a web page in the user's browser. So unless a request has the key, its
    Host and Origin must be this machine or one of `origins`.
    """

    key: str | None = None
    loopback: str | None = "127.0.0.1"  # the address that is listened on, if it is loopback
    origins: tuple[str, ...] = ()

    def refusal(self, path: str, headers: Headers) -> ApiError | None:
        if path == "/health" or self._has_key(headers):
            return None
        if self.key and not _PAGES.fullmatch(path):
            return ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        if self.loopback and not self._is_welcome(headers):
            return ApiError(
                403, "the Host and Origin must be this machine, or be named in --allow-origins"
            )
        return None

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        key = (self.key or "").encode()
        return bool(key) and any(compare_digest(text.encode("latin-1"), key) for text in given)

    def _is_welcome(self, headers: Headers) -> bool:
        own = {"localhost", "127.0.0.1", "::1", self.loopback}
        proxies = {_host(origin) for origin in self.origins}
        host = _host(f"//{headers.get('host', 'localhost')}")
        return (host in own or (bool(host) and host in proxies)) and all(
            origin in self.origins or _host(origin) in own for origin in headers.getlist("origin")
        )


def _host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
