"""Which nodes a model should do without for a while, because its stages fail there."""

_FIRST_BAN, _LONGEST_BAN = 30, 3600  # seconds; each further failure doubles it


class Standing:
    def __init__(self) -> None:
        self._records: dict[str, tuple[int, float]] = {}  # failures, and when the ban ends

    def blame(self, node: str, now: float, lasting: bool) -> None:
        """One crash is tried again in place, which is quicker than moving the weights."""
        failures, until = self._records.get(node, (0, now))
        failures = failures + 1 if now < until + _LONGEST_BAN else 1
        ban = min(_FIRST_BAN * 2 ** min(failures - 1, 10), _LONGEST_BAN)
        self._records[node] = failures, now + (ban if lasting or failures > 1 else 0)

    def is_good(self, node: str, now: float) -> bool:
        return now >= self._records.get(node, (0, now))[1]
