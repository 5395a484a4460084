"""Guessing a sequence's next tokens from where it said the same thing before."""

from collections import defaultdict

SURE = 8  # tokens of agreement from which a guess is trusted at full length

_SHORTEST = 3  # the least agreement that is worth a guess
_CAUTIOUS = 3  # tokens guessed from less than a sure agreement
_CANDIDATES = 16
_LONGEST = 32


class Lookup:
    def __init__(self) -> None:
        self._after: dict[tuple[int, int], list[int]] = defaultdict(list)  # where each pair ends
        self._indexed = 2
        self._needed = _SHORTEST

    def propose(
        self, tokens: list[int], draft: list[int], most: int, sure: bool = False
    ) -> list[int]:
        """Up to `most` tokens to follow `tokens` and then `draft`."""
        for end in range(self._indexed, len(tokens)):
            self._after[tokens[end - 2], tokens[end - 1]].append(end)
        self._indexed = max(self._indexed, len(tokens))
        tail = tokens[-_LONGEST:] + draft
        ends = self._after.get((tail[-2], tail[-1]), [])[-_CANDIDATES:] if len(tail) > 1 else []
        length, end = max(((_agreement(tokens, end, tail), end) for end in ends), default=(0, 0))
        if length < max(self._needed, SURE * sure):
            return []
        return tokens[end : end + (most if length >= SURE else min(most, _CAUTIOUS))]

    def learn(self, right: bool) -> None:
        """Wrong guesses raise the agreement that the next one needs, and right ones lower it."""
        self._needed = (
            max(self._needed - 1, _SHORTEST) if right else min(self._needed + 2, _LONGEST)
        )


def _agreement(tokens: list[int], end: int, tail: list[int]) -> int:
    length, most = 0, min(end, len(tail), _LONGEST)
    while length < most and tokens[end - 1 - length] == tail[-1 - length]:
        length += 1
    return length
