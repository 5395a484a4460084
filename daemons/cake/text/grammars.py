"""Structured output: which tokens a grammar allows after an answer so far.

Grammars are in llguidance's Lark dialect, where `%json {...}` is a JSON Schema. Lexemes with
`stop=` or `max_tokens=` cannot be used, because drafts need to be taken back.
"""

import threading
from collections.abc import Collection, Sequence

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer


class GrammarError(Exception):
    """The message is for the request's sender."""


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # What follows the cause is a dump of the grammar and the parser's state.
        raise GrammarError(matcher.get_error().split("\n<state>")[0][:500])


class Guide:
    """Follows one answer through a grammar. Only one thread may use it at a time."""

    def __init__(self, matcher: LLMatcher, stop_ids: Collection[int]) -> None:
        self._matcher, self._stop_ids = matcher, stop_ids
        self.taken = 0  # how many of the answer's tokens it has been given

    def take(self, tokens: Sequence[int]) -> None:
        """The answer's next tokens, which are certain."""
        self._matcher.consume_tokens(list(tokens))
        self.taken += len(tokens)

    def masks(self, guesses: Sequence[int], count: int) -> list[bytes]:
        """The last `count` of the masks before and after each guess.

        Nothing that follows a forbidden guess or a stop id is ever used, so it gets an empty mask.
        """
        matcher, skipped, tried = self._matcher, len(guesses) + 1 - count, 0
        masks = [] if skipped else [matcher.compute_bitmask()]
        for guess in guesses:
            if guess in self._stop_ids or not matcher.try_consume_tokens([guess]):
                break
            if (tried := tried + 1) >= skipped:
                masks.append(matcher.compute_bitmask())
        if tried:
            matcher.rollback(tried)
        _check(matcher)
        return masks + [b""] * (count - len(masks))


class Grammar:
    def __init__(self, matcher: LLMatcher, stop_ids: Collection[int]) -> None:
        self._matcher, self._stop_ids = matcher, stop_ids

    def start(self) -> Guide:
        return Guide(self._matcher.deep_copy(), self._stop_ids)


class Grammars:
    """A model's compiler. It may take a second, without the GIL, so call it in a thread."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, stop_ids: Collection[int]) -> None:
        self._source, self._vocabulary, self._stop_ids = tokenizer, vocabulary, stop_ids
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, lark: str) -> Grammar:
        matcher = LLMatcher(self._tokens(), LLMatcher.grammar_from_lark(lark), log_level=0)
        matcher.compute_bitmask()  # the dearest one, and it shows a grammar that allows nothing
        _check(matcher)
        return Grammar(matcher, self._stop_ids)

    def _tokens(self) -> LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                size = max(self._vocabulary, self._source.get_vocab_size())
                try:
                    self._tokenizer = LLTokenizer(
                        self._source.to_str(), size, sorted(self._stop_ids) or None
                    )
                except ValueError as error:
                    message = f"this model's tokenizer cannot follow a grammar: {error}"
                    raise GrammarError(message) from None
            return self._tokenizer
