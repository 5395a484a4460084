"""Structured output: which tokens a grammar allows after an answer so far.

Grammars are in llguidance's Lark dialect, where `%json {...}` is a JSON Schema. Lexemes with
`stop=` or `max_tokens=` cannot be used, because guesses need to be taken back.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer


class GrammarError(Exception):
    """The message is for the request's sender."""


class Guide:
    """Follows one answer through a grammar."""

    def __init__(self, matcher: LLMatcher, stop_ids: Collection[int]) -> None:
        self._matcher, self._stop_ids = matcher, stop_ids

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._stop_ids)

    def masks(self, tokens: Sequence[int], guesses: Sequence[int], count: int) -> list[bytes]:
        """Take `tokens`, and give the last `count` of the masks before and after each guess.

        Nothing that follows a forbidden guess or a stop id is ever used, so it gets an empty mask.
        """
        matcher, skipped, tried = self._matcher, len(guesses) + 1 - count, 0
        matcher.consume_tokens(list(tokens))
        masks = [] if skipped else [matcher.compute_bitmask()]
        for guess in guesses:
            if guess in self._stop_ids or not matcher.try_consume_tokens([guess]):
                break
            if (tried := tried + 1) >= skipped:
                masks.append(matcher.compute_bitmask())
        if tried:
            matcher.rollback(tried)
        if matcher.is_error():  # what follows the cause is a dump of the grammar and the answer
            raise GrammarError(matcher.get_error().split("\n<state>")[0][:500])
        return masks + [b""] * (count - len(masks))


class Compiler:
    """Making one holds the GIL. Compiling does not, and may be done from several threads."""

    def __init__(self, tokenizer: Path, vocabulary: int, stop_ids: Collection[int]) -> None:
        source, self._stop_ids = tokenizer.read_text(encoding="utf-8"), stop_ids
        size = max(vocabulary, Tokenizer.from_str(source).get_vocab_size())
        self._tokenizer: LLTokenizer | str
        try:
            self._tokenizer = LLTokenizer(source, size, sorted(stop_ids) or None)
        except ValueError as error:
            self._tokenizer = f"this model's tokenizer cannot follow a grammar: {error}"

    def compile(self, lark: str) -> Guide:
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        guide = Guide(matcher, self._stop_ids)
        guide.masks((), (), 1)  # the dearest one, and it shows a grammar that allows nothing
        return guide
