"""CPU requests as people write them, in HyperQueue's grammar, and lists of CPUs as Linux does."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple, Self

GRAMMAR = (
    "a CPU request is 'all', or a positive count optionally followed by "
    "'compact' (the default), 'compact!' or 'scatter', such as '4' or '8 scatter'"
)
_COUNTED = re.compile(r"([0-9]{1,18})(?: (compact!?|scatter))?")


class CpuRequest(NamedTuple):
    number: int | None  # None for all
    policy: str

    @classmethod
    def parse(cls, text: str) -> Self:
        words = " ".join(text.split())
        if words == "all":
            return cls(None, "all")
        if not (match := _COUNTED.fullmatch(words)) or not int(match[1]):
            raise ValueError(GRAMMAR)
        return cls(int(match[1]), match[2] or "compact")

    def __str__(self) -> str:
        return f"{self.number} {self.policy}" if self.number else "all"


def checked_request(text: str) -> str:
    """In its one spelling. Raises ValueError, which shows the grammar."""
    return str(CpuRequest.parse(text))


def describe_request(text: str | None, pin: bool) -> str | None:
    """Such as "4 compact [pin]"."""
    return f"{text or 'shared'} [pin]" if pin else text


def describe_cpus(cpus: Iterable[int]) -> str | None:
    """Such as "0-3,8"."""
    runs = [
        [cpu for _, cpu in run]
        for _, run in groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    ]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) or None
