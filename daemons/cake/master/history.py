"""Throughput and latency over the last minutes, from the growth of each model's totals."""

from collections import Counter, deque
from collections.abc import Hashable, Mapping

INTERVAL, SECONDS = 2, 300

Totals = Mapping[str, float]
Point = dict[str, float | None]


class History:
    def __init__(self, now: float) -> None:
        self.points: deque[Point] = deque(maxlen=SECONDS // INTERVAL)
        self._before: Mapping[Hashable, Totals] = {}
        self._at = now

    def add(self, now: float, totals: Mapping[Hashable, Totals]) -> None:
        """`totals` are by model. One that comes or goes does not look like a change in speed."""
        grown: Counter[str] = Counter()
        for model, current in totals.items():
            before = self._before.get(model, {})
            grown.update({name: value - before.get(name, 0) for name, value in current.items()})
        seconds, self._before, self._at = now - self._at, totals, now
        point: Point = {
            "generated": grown["generated_tokens"] / seconds,
            "prompt": (grown["prompt_tokens"] - grown["cached_tokens"]) / seconds,
        }
        for wait in ("first_token", "between_tokens"):
            count = grown[f"{wait}_count"]
            point[wait] = grown[f"{wait}_sum"] / count if count else None
        self.points.append(point)
