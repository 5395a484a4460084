"""Who is an administrator: whoever has the admin token, or has signed in with it or with a link.

A session is two secrets. One is a cookie, which scripts cannot read. The other is the CSRF token,
which only the page's own origin can. Every request needs both, since a browser also gives the
cookie to other ports of the same host. Only hashes keyed by the admin token are kept, so sessions
outlast a restart, and end when the token changes.
"""

import hmac
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from cake.api.errors import ApiError

SESSION_SECONDS, LINK_SECONDS = 7 * 24 * 3600, 600
_MOST = 100  # of sessions, and of unused links; the oldest makes way
_UNGUESSABLE, _GUESSES = 20, 10  # characters; a shorter token allows so many wrong ones a minute


class Session(NamedTuple):
    cookie: str
    csrf: str


class _Saved(BaseModel):
    format: Literal[1] = 1
    sessions: dict[str, tuple[str, float]] = {}  # by the cookie: the CSRF token, and its end


class Sessions:
    def __init__(
        self, token: str, saved: bytes, save: Callable[[bytes], None], now: Callable[[], float]
    ) -> None:
        """If `saved` cannot be read, everyone just signs in again."""
        self._token, self._save, self._now = token, save, now
        self._links: dict[str, float] = {}
        self._guesses = deque[float](maxlen=_GUESSES)
        self._sessions = {}
        with suppress(ValidationError):
            self._sessions = _Saved.model_validate_json(saved).sessions

    def _hash(self, secret: str) -> str:
        return hmac.digest(self._token.encode(), secret.encode(errors="replace"), "sha256").hex()

    def check_token(self, given: str) -> None:
        """A limit lets a stranger lock scripts out, so only a token that needs one has one."""
        if sum(0 <= self._now() - then < 60 for then in self._guesses) == _GUESSES:
            raise ApiError(429, "too many wrong admin tokens; wait a minute")
        if not hmac.compare_digest(self._hash(given), self._hash(self._token)):
            if len(self._token) < _UNGUESSABLE:
                self._guesses.append(self._now())
            raise ApiError(401, "that is not the admin token")

    def new_link(self) -> str:
        """The code in a link that works once."""
        code = secrets.token_urlsafe(24)
        self._links[self._hash(code)] = self._now() + LINK_SECONDS
        self._links = dict(list(self._links.items())[-_MOST:])
        return code

    def sign_in_with_link(self, code: str) -> Session:
        if self._links.pop(self._hash(code), 0) <= self._now():
            raise ApiError(401, "that link has been used or has expired; run `cakectl admin` again")
        return self._open()

    def sign_in_with_token(self, token: str) -> Session:
        self.check_token(token)
        return self._open()

    def _open(self) -> Session:
        session = Session(secrets.token_urlsafe(32), secrets.token_urlsafe(32))
        entry = self._hash(session.csrf), self._now() + SESSION_SECONDS
        self._sessions[self._hash(session.cookie)] = entry
        self._keep()
        return session

    def check(self, session: Session) -> None:
        csrf, end = self._sessions.get(self._hash(session.cookie), ("", 0))
        if end <= self._now():
            raise ApiError(401, "sign in, or send the admin token as `Authorization: Bearer`")
        if not hmac.compare_digest(csrf, self._hash(session.csrf)):
            raise ApiError(403, "the request lacks this session's CSRF token", code="csrf")

    def sign_out(self, session: Session) -> None:
        self._sessions.pop(self._hash(session.cookie), None)
        self._keep()

    def _keep(self) -> None:
        self._sessions = dict(list(self._sessions.items())[-_MOST:])
        self._save(_Saved(sessions=self._sessions).model_dump_json().encode())
