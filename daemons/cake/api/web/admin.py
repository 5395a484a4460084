"""The admin API. Every route but signing in needs the admin token or a session."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, Protocol, TypeVar

import structlog
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from cake.api.errors import ApiError
from cake.api.web.pages import protected
from cake.api.web.sessions import SESSION_SECONDS, Session, Sessions

MAX_BODY = 64 << 10

Json = dict[str, Any]
Endpoint = Callable[[Request], Awaitable[Response]]
Name = Annotated[str, Field(min_length=1)]


class Operations(Protocol):
    """What an administrator can see and do. `who` is for the log."""

    def overview(self) -> Json: ...

    def choose_build(self, node: str, build: str, who: str) -> str:
        """Returns what happens next, in words. Raises ApiError if it cannot be done."""

    def begin(self, command: str, arguments: Json, who: str) -> int:
        """Start a command of the control socket's, and return its number in the overview."""


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class _SignIn(_Shape):
    token: str = ""
    link: str | None = None


class _Build(_Shape):
    build: Name


class _Unload(_Shape):
    model_config = ConfigDict(str_strip_whitespace=False)
    id: Name


class _Load(_Shape):
    id: Name
    source: Name
    context: int | None = Field(None, ge=2, le=1 << 26)
    quantize: Literal["q8_0", "q4_0"] | None = None
    strategy: Literal["auto", "proportional"] | None = None


Shape = TypeVar("Shape", bound=_Shape)


async def _read(request: Request, shape: type[Shape]) -> Shape:
    try:
        return shape.model_validate_json((await request.body()).removeprefix(b"\xef\xbb\xbf"))
    except ClientDisconnect:
        raise ApiError(400, "the body was cut off") from None
    except ValidationError as error:
        problem = error.errors()[0]
        field = str(problem["loc"][0]) if problem["loc"] else None
        raise ApiError(400, f"{field or 'the body'}: {problem['msg']}", param=field) from None


def _cookie_name(request: Request) -> str:
    """Masters on one host would otherwise sign each other out."""
    return f"cake-admin-{request.scope['server'][1]}"


def _session(request: Request) -> Session:
    cookie = request.cookies.get(_cookie_name(request), "")
    return Session(cookie, request.headers.get("x-csrf-token", ""))


def _who(request: Request) -> str:
    way = "the cluster page" if "x-csrf-token" in request.headers else "the admin API"
    return f"{way}, from {request.client.host}" if request.client else way


class AdminApi:
    def __init__(self, operations: Operations, sessions: Sessions) -> None:
        self._operations, self._sessions = operations, sessions

    def routes(self) -> BaseRoute:
        guarded = [
            ("DELETE", "/session", self._sign_out),
            ("GET", "/overview", self._overview),
            ("PUT", "/nodes/{name:path}/build", self._choose_build),
            ("POST", "/plan", self._command("plan", _Load)),
            ("POST", "/load", self._command("load", _Load)),
            ("POST", "/unload", self._command("unload", _Unload)),
        ]
        routes = [Route(path, self._guard(end), methods=[verb]) for verb, path, end in guarded]
        routes.append(Route("/session", self._sign_in, methods=["POST"]))
        middleware = protected("no-store")
        return Mount("/admin/api", routes=routes, middleware=middleware, max_body_size=MAX_BODY)

    def _guard(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() == "bearer":
                self._sessions.check_token(given.encode("latin-1").decode(errors="replace"))
            else:
                self._sessions.check(_session(request))
            return await endpoint(request)

        return guarded

    async def _sign_in(self, request: Request) -> Response:
        given = await _read(request, _SignIn)
        if given.link is None:
            session = self._sessions.sign_in_with_token(given.token)
        else:
            session = self._sessions.sign_in_with_link(given.link)
        structlog.get_logger().info("signed in", who=_who(request))
        response = JSONResponse({"csrf": session.csrf})
        response.set_cookie(
            _cookie_name(request),
            session.cookie,
            max_age=SESSION_SECONDS,
            path="/admin",
            secure=request.url.scheme == "https",
            httponly=True,
            samesite="strict",
        )
        return response

    async def _sign_out(self, request: Request) -> Response:
        self._sessions.sign_out(_session(request))
        response = JSONResponse({})
        response.delete_cookie(_cookie_name(request), path="/admin")
        return response

    async def _overview(self, request: Request) -> Response:
        return JSONResponse(self._operations.overview())

    async def _choose_build(self, request: Request) -> Response:
        node, build = request.path_params["name"], (await _read(request, _Build)).build
        message = self._operations.choose_build(node, build, _who(request))
        return JSONResponse({"node": node, "build": build, "message": message})

    def _command(self, name: str, shape: type[_Shape]) -> Endpoint:
        async def begin(request: Request) -> Response:
            arguments = (await _read(request, shape)).model_dump(exclude_none=True)
            number = self._operations.begin(name, arguments, _who(request))
            return JSONResponse({"action": number}, 202)

        return begin
