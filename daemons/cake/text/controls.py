"""Keeps a client's text from becoming control tokens, whatever a template does with it.

Before rendering, a seal follows every character that could start a control token, so no cut, join
or quoting in the template can make one. After rendering, the control tokens that can be seen are
the template's own. The seals that still matter stay in, and the tokenizer drops them only after it
has looked for control tokens, so the rest is tokenised exactly as it would have been.
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from cake.text.chat import PromptError

_RARE = "\U0002a6d6"  # printable, so that it passes through repr() and tojson
_SEAL, _ITSELF = _RARE + "-", _RARE + "="
_NOTHING = "\ud800"  # which no text holds, and a search passes over faster than over (?!)


def escape(text: str) -> str:
    """For text in which control tokens do count."""
    return text.replace(_RARE, _ITSELF)


class Controls:
    def __init__(self, tokenizer: Tokenizer, markup: Collection[str]) -> None:
        """Control tokens are the special ones, and the added ones that occur in `markup`.

        This changes `tokenizer`, which from now on must be given escaped text.
        """
        added = {
            index: token
            for index, token in tokenizer.get_added_tokens_decoder().items()
            if len(token.content.strip()) > 1
            and (token.special or any(token.content in text for text in markup))
        }
        unknown = getattr(tokenizer.model, "unk_token", None)  # which any odd character can become
        self._ids = frozenset(index for index, token in added.items() if token.content != unknown)
        words = sorted(token.content for token in added.values())
        self._word = re.compile(f"({_any_of(words)})")
        self._first = _first_of(words)
        self._odd_first = _first_of([word for word in words if word[0] not in "<["])
        # Some templates write a schema's keys as tags.
        self._insides = {word[1:-1].removeprefix("/") for word in words if word[0] == "<"}
        _drop_seals_late(tokenizer, added.values())

    def seal(self, value: Any) -> Any:
        if isinstance(value, str):
            text = escape(value).replace("<", f"<{_SEAL}").replace("[", f"[{_SEAL}")
            return self._odd_first.sub(rf"\g<0>{_SEAL}", text)
        if isinstance(value, dict):
            return {self._seal_key(key): self.seal(item) for key, item in value.items()}
        return [self.seal(item) for item in value] if isinstance(value, list) else value

    def _seal_key(self, key: str) -> str:
        sealed: str = self.seal(key)
        return sealed + _SEAL if key.removeprefix("/") in self._insides else sealed

    def settle(self, rendered: str) -> tuple[str, int]:
        """The text for the tokenizer, and how many control tokens it should find there."""
        pieces = self._word.split(rendered)
        pieces[::2] = [
            self._first.sub(rf"\g<0>{_SEAL}", piece.replace(_SEAL, "")) for piece in pieces[::2]
        ]
        return "".join(pieces), len(pieces) // 2

    def check(self, ids: list[int], expected: int) -> None:
        if sum(token in self._ids for token in ids) > expected:
            raise PromptError("a message holds text that this tokenizer reads as a control token")


def _any_of(words: list[str]) -> str:
    """A pattern for the longest that fits. It is a tree, as there may be thousands of `words`."""
    branches = [f"{first}(?:{_any_of(rests)})" for first, rests in _by_first(words)]
    return "|".join([*branches, ""] if "" in words else branches or [_NOTHING])


def _first_of(words: list[str]) -> re.Pattern[str]:
    branches = [f"{first}(?={_any_of(rests)})" for first, rests in _by_first(words)]
    return re.compile("|".join(branches) or _NOTHING)


def _by_first(words: list[str]) -> list[tuple[str, list[str]]]:
    """`words` are sorted."""
    groups = groupby(filter(None, words), lambda word: word[0])
    return [(re.escape(first), [word[1:] for word in same]) for first, same in groups]


def _drop_seals_late(tokenizer: Tokenizer, controls: Collection[AddedToken]) -> None:
    """Tokens that are not `normalized` are found before the normalizer runs."""
    steps = [normalizers.Replace(_SEAL, ""), normalizers.Replace(_ITSELF, _RARE)]
    own = [tokenizer.normalizer] if tokenizer.normalizer else []
    tokenizer.normalizer = normalizers.Sequence([*steps, *own])
    kept = "content", "single_word", "lstrip", "rstrip", "special"
    late = [{name: getattr(t, name) for name in kept} for t in controls if t.normalized]
    tokenizer.add_tokens([AddedToken(**token, normalized=False) for token in late])
