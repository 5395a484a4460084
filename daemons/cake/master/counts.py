"""What a model's engine and stages count, for `status` and the metrics."""

from bisect import bisect_left
from dataclasses import dataclass

TOTALS = (
    "requests",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "drafted_tokens",
    "accepted_tokens",
    "steps",
    "preemptions",
    "replans",
)
_RECENT = 0.1  # the weight of the newest figure in a moving average


def moved(average: float | None, value: float) -> float:
    return value if average is None else average + _RECENT * (value - average)


class Histogram:
    """`counts` has a bucket up to each bound, and one more beyond the last."""

    bounds = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

    def __init__(self) -> None:
        self.counts, self.sum = [0] * (len(self.bounds) + 1), 0.0

    def add(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += times
        self.sum += seconds * times


@dataclass
class StageCounts:
    """Since the pipeline opened. The link is the one that leaves the stage."""

    steps: int = 0
    busy_seconds: float = 0
    bytes_sent: int = 0
    step_seconds: float | None = None
    link_seconds: float | None = None

    def add(self, computing: float, link: float, sent: int) -> None:
        self.steps += 1
        self.busy_seconds += computing
        self.bytes_sent += sent
        self.step_seconds = moved(self.step_seconds, computing)
        self.link_seconds = moved(self.link_seconds, link)
