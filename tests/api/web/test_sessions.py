import pytest

from cake.api.errors import ApiError
from cake.api.web.sessions import LINK_SECONDS, SESSION_SECONDS, Session, Sessions


class Master:
    """A clock and a file, which outlast each `start`."""

    now, saved = 1000, b""

    def start(self, token="token"):
        return Sessions(
            token, self.saved, lambda new: setattr(self, "saved", new), lambda: self.now
        )


def refusal(call, *arguments):
    with pytest.raises(ApiError) as caught:
        call(*arguments)
    return caught.value.status


def test_a_session_needs_its_own_two_secrets():
    sessions = Master().start()
    mine, other = (sessions.sign_in_with_token("token") for _ in range(2))
    sessions.check(mine)
    assert refusal(sessions.check, Session(mine.cookie, other.csrf)) == 403
    assert refusal(sessions.check, Session(mine.cookie, "")) == 403
    assert refusal(sessions.check, Session("", mine.csrf)) == 401
    for wrong in ("", "toke", "tokén", "\ud800"):
        assert refusal(sessions.sign_in_with_token, wrong) == 401


def test_a_session_outlasts_a_restart_but_not_a_new_token_a_sign_out_or_its_time():
    master = Master()
    sessions = master.start()
    kept, ended = (sessions.sign_in_with_token("token") for _ in range(2))
    sessions.sign_out(ended)
    assert not any(secret.encode() in master.saved for secret in kept)
    master.start().check(kept)
    assert refusal(master.start().check, ended) == 401
    assert refusal(master.start("new token").check, kept) == 401
    master.now += SESSION_SECONDS
    assert refusal(master.start().check, kept) == 401
    master.saved = b'{"format": 1, "sess'
    assert refusal(master.start().check, kept) == 401


def test_only_a_short_token_limits_guesses():
    master, long = Master(), "a long token, of 30 characters"
    weak, strong = master.start(), master.start(long)
    assert [refusal(weak.check_token, "guess") for _ in range(12)] == [401] * 10 + [429] * 2
    assert refusal(weak.sign_in_with_token, "token") == 429
    weak.check(weak.sign_in_with_link(weak.new_link()))
    assert {refusal(strong.check_token, "guess") for _ in range(12)} == {401}
    strong.check_token(long)
    master.now += 60
    weak.check_token("token")


def test_a_link_works_once_and_in_time():
    sessions = (master := Master()).start()
    used, late = sessions.new_link(), sessions.new_link()
    sessions.check(sessions.sign_in_with_link(used))
    assert refusal(sessions.sign_in_with_link, used) == 401
    master.now += LINK_SECONDS
    assert refusal(sessions.sign_in_with_link, late) == 401
