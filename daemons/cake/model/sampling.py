"""Choosing a token from logits.

The choice is the best of logit / temperature plus Gumbel noise, which is an exact draw. The noise
depends only on (seed, position, token), so the batch, the split and a retry cannot change it.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from cake.kernels.formats import Array

_WORD = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_NOISE_RANGE = 27  # the noise lies within (-3.2, 22.9), so a token further behind cannot win


class Settings(Protocol):
    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float: ...
    @property
    def repetition_penalty(self) -> float: ...
    @property
    def presence_penalty(self) -> float: ...
    @property
    def frequency_penalty(self) -> float: ...
    @property
    def seed(self) -> int: ...


def penalize(
    logits: Array, settings: Settings, prompt: Sequence[int], answer: Sequence[int]
) -> Array:
    """Repetition counts the prompt too, as in transformers. OpenAI's two count only the answer."""
    logits = logits.astype(np.float64)
    seen = np.array([*prompt, *answer], np.int64)
    values, penalty = logits[seen], settings.repetition_penalty
    logits[seen] = np.where(values > 0, values / penalty, values * penalty)
    tokens, counts = np.unique(np.array(answer, np.int64), return_counts=True)
    logits[tokens] -= settings.presence_penalty + settings.frequency_penalty * counts
    return logits


def sample(logits: Array, settings: Settings, position: int) -> int | None:
    """None means that the logits are not numbers."""
    best = int(logits.argmax())  # which finds a NaN if there is one
    if not np.isfinite(logits[best]):
        return None
    if settings.temperature < 1e-5:
        return best
    scores = (logits - logits[best]) / np.float32(settings.temperature)
    tokens = np.flatnonzero(scores >= _floor(scores, settings))
    return int(tokens[(scores[tokens] + _noise(settings.seed, position, tokens)).argmax()])


def _floor(scores: Array, settings: Settings) -> float:
    """The lowest score that passes top-k, then top-p, then min-p. The best score is zero."""
    floor = max(-_NOISE_RANGE, np.log(settings.min_p)) if settings.min_p else -_NOISE_RANGE
    if 0 < settings.top_k < len(scores):
        scores = np.partition(scores, -settings.top_k)[-settings.top_k :]
        floor = max(floor, scores[0])
    if settings.top_p < 1:
        ranked = np.sort(scores[scores > -_NOISE_RANGE])[::-1]
        mass = np.exp(ranked).cumsum(dtype=np.float64)
        floor = max(floor, ranked[np.searchsorted(mass, settings.top_p * mass[-1])])
    return float(floor)


def _scramble(counters: Array) -> Array:
    """SplitMix64's output function."""
    mixed = (counters ^ (counters >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    result: Array = mixed ^ (mixed >> 31)
    return result


def _noise(seed: int, position: int, tokens: Array) -> Array:
    key = _scramble(_scramble(np.array([seed], np.uint64)) + (position * _GOLDEN & _WORD))
    draws = (_scramble(key + tokens.astype(np.uint64) * _GOLDEN) >> 32).astype(np.int64)
    noise: Array = -np.log(-np.log((draws + 0.5) / (1 << 32)))
    return noise
