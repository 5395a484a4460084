"""Guessing a sequence's next tokens, and how many guesses are worth their time."""

from collections import defaultdict
from typing import Protocol

SURE = 8  # tokens of agreement from which a guess is trusted at full length
ROW_COST = 0.07  # what one more row usually adds to a short step

_SHORTEST = 3  # the least agreement that is worth a guess, whatever a row costs
_CAUTIOUS = 3  # tokens guessed from less than a sure agreement
_CANDIDATES = 16
_LONGEST = 32
_MEMORY = 0.95  # what a record counts for after one more guess or timing
_LEAST_ROW_COST = 0.02  # timings cannot tell less than this from nothing
_FIRST_REST, _LONGEST_REST = 8, 256  # tokens


class Guesser(Protocol):
    def prepare(self, tokens: list[int], most: int) -> bool:
        """A step could soon check `most` guesses. False asks it to wait for them."""

    def propose(self, tokens: list[int], draft: list[int], most: int, sure: bool) -> list[int]:
        """Up to `most` tokens to follow `tokens` and then `draft`.

        `sure` means that they would take a step of their own.
        """

    def learn(self, right: bool) -> None:
        """The oldest guess of the draft has been checked."""


class RowCost:
    """What a guess adds to a step: next to nothing where memory binds, and much with experts.

    A machine's speed drifts, so only neighbouring steps are compared.
    """

    def __init__(self) -> None:
        self._sum, self._count, self._last = 2 * ROW_COST, 2.0, (0, 0, 0.0)

    @property
    def share(self) -> float:
        return max(self._sum / self._count, _LEAST_ROW_COST)

    def learn(self, sequences: int, rows: int, seconds: float) -> None:
        (others, before, then), self._last = self._last, (sequences, rows, seconds)
        alike = others == sequences and min(seconds, then) > 0
        if alike and 0 < abs(rows - before) <= max(rows, before) - sequences <= _CAUTIOUS:
            share = (seconds - then) / min(seconds, then) / (rows - before)
            self._sum = self._sum * _MEMORY + min(max(share, -1), 1)
            self._count = self._count * _MEMORY + 1


class Pace:
    """How many guesses to ask of a source. One that does not pay is tried ever more rarely."""

    def __init__(self, right: float = 1.3, tried: float = 2) -> None:
        """It begins as if it had that record."""
        self._right, self._tried = right, tried
        self._rest, self._resume = _FIRST_REST, 0
        self._late, self._silent = _FIRST_REST, 0

    @property
    def chance(self) -> float:
        """That a guess is right, if those before it were."""
        return self._right / self._tried

    def learn(self, right: bool) -> None:
        self._right, self._tried = self._right * _MEMORY + right, self._tried * _MEMORY + 1

    def give_up(self, position: int) -> None:
        """Guesses that come too late cost more than wrong ones, so ask for none for a while."""
        self._late = min(2 * self._late, _LONGEST_REST)
        self._silent = position + self._late

    def length(self, position: int, most: int, cost: float) -> int:
        """`cost` is the time to make and check a guess, as a share of the time of a step."""

        def speed(count: int) -> float:
            tokens = sum(self.chance**n for n in range(count + 1))
            return tokens / (1 + count * cost)

        if position < self._silent:
            return 0
        if best := max(range(most + 1), key=speed):
            self._rest, self._resume = _FIRST_REST, position + _FIRST_REST
        elif most and position >= self._resume:
            self._rest = min(2 * self._rest, _LONGEST_REST)
            self._resume, best = position + self._rest, 1
        return best


class Lookup:
    """Guesses from where the sequence said the same thing before.

    Failing that, it takes long shots from the last token or two, for as long as they pay.
    """

    def __init__(self, cost: RowCost) -> None:
        self._after: dict[tuple[int, int], list[int]] = defaultdict(list)  # where each pair ends
        self._latest: dict[int, int] = {}  # where each token last ended
        self._indexed = 2
        self._needed = _SHORTEST
        self._cost, self._pace, self._long_shot = cost, Pace(2, 8), False

    def prepare(self, tokens: list[int], most: int) -> bool:
        return True

    def propose(self, tokens: list[int], draft: list[int], most: int, sure: bool) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._after[tokens[end - 2], tokens[end - 1]].append(end)
            self._latest[tokens[end - 1]] = end
        self._indexed = max(self._indexed, len(tokens))
        tail = tokens[-_LONGEST:] + draft
        ends = self._after.get((tail[-2], tail[-1]), [])[-_CANDIDATES:] if len(tail) > 1 else []
        length, end = max(((_agreement(tokens, end, tail), end) for end in ends), default=(0, 0))
        trusted = length >= max(self._needed, SURE * sure)
        if not draft:
            self._long_shot = not trusted
        if trusted:
            return tokens[end : end + (most if length >= SURE else min(most, _CAUTIOUS))]
        if sure or not (end := end or self._latest.get(tail[-1], 0)):
            return []
        count = self._pace.length(len(tokens), min(most, _CAUTIOUS), self._cost.share)
        return tokens[end : end + count]

    def learn(self, right: bool) -> None:
        """Wrong guesses raise the agreement that the next one needs, and right ones lower it."""
        if self._long_shot:
            self._pace.learn(right)
        if right:
            self._needed = max(self._needed - 1, _SHORTEST)
        elif not self._long_shot:
            self._needed = min(self._needed + 2, _LONGEST)


def _agreement(tokens: list[int], end: int, tail: list[int]) -> int:
    length, most = 0, min(end, len(tail), _LONGEST)
    while length < most and tokens[end - 1 - length] == tail[-1 - length]:
        length += 1
    return length
