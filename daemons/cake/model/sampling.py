"""Choosing a token from logits, and scoring it.

The choice is the best of logit / temperature plus Gumbel noise, which is an exact draw. The noise
depends only on (seed, position, token), so the batch, the split and a retry cannot change it.
Large vocabularies stay quick because bounds rule out most tokens before any sort or logarithm.
"""

import math
from typing import Protocol

import numpy as np

from cake.kernels.draws import GREEDY, NOISE_RANGE, Draw
from cake.kernels.formats import Array

_WORD = (1 << 64) - 1
_GOLDEN, _MIXERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
_FEW = 2048  # tokens, which are not worth thinning out
_LIKELY = -6.0  # the score down to which tokens get their noise first
_STRIDE = 32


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
    @property
    def bias(self) -> tuple[tuple[int, float], ...]: ...


def describe(row: int, settings: Settings, position: int, seen: Array, prompt: int) -> Draw:
    """The draw of the token at `position`. `seen` is `prompt` tokens, then the answer so far.

    Repetition counts the prompt too, as in transformers. OpenAI's two count only the answer.
    """
    key = _scramble((_scramble(settings.seed) + position * _GOLDEN) & _WORD)
    draw = Draw(row, key, settings.temperature, settings.top_k, settings.top_p, settings.min_p)
    if not (len(seen) or settings.bias):
        return draw
    biased = np.array([token for token, _ in settings.bias], np.int64)
    repeated = _distinct(seen)
    ids = _distinct(np.concatenate([repeated, biased])) if settings.bias else repeated
    scales = np.ones(len(ids), np.float32)
    scales[ids.searchsorted(repeated)] = settings.repetition_penalty
    counts = np.bincount(ids.searchsorted(seen[prompt:]), minlength=len(ids))
    shifts = -settings.presence_penalty * (counts > 0) - settings.frequency_penalty * counts
    shifts = shifts.astype(np.float32)
    shifts[ids.searchsorted(biased)] += np.array([bias for _, bias in settings.bias], np.float32)
    return draw._replace(ids=ids.astype(np.int64), scales=scales, shifts=shifts)


def sample(logits: Array, draw: Draw) -> int | None:
    """Overwrites the logits. None means that they are not numbers."""
    if len(draw.ids):
        old = logits[draw.ids]
        with np.errstate(over="ignore"):
            new = np.where(old > 0, old / draw.scales, old * draw.scales) + draw.shifts
        logits[draw.ids] = np.where(np.isfinite(old), np.nan_to_num(new), old)
    best = int(logits.argmax())  # which finds a NaN if there is one
    if draw.mask and not (draw.temperature < GREEDY and draw.mask[best // 8] >> best % 8 & 1):
        allowed = np.unpackbits(np.frombuffer(draw.mask, np.uint8), bitorder="little")
        np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)
        best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        return None
    if draw.temperature < GREEDY:
        return best
    with np.errstate(over="ignore"):
        logits -= logits[best]
        logits /= np.float32(draw.temperature)
    return _winner(logits, np.flatnonzero(logits >= _floor(logits, draw)), draw.key)


def score(logits: Array, token: int, count: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """The token's log-probability, and those of the `count` likeliest, best first."""
    best = float(logits.max())
    total = best + math.log(np.exp(logits - best).sum()) if math.isfinite(best) else math.nan
    top = _at_least(logits, count) if count else np.empty(0, np.int64)
    top = top[np.argsort(-logits[top], kind="stable")[:count]]
    likeliest = zip(top.tolist(), logits[top].tolist(), strict=True)
    return float(logits[token]) - total, tuple((id, logit - total) for id, logit in likeliest)


def _distinct(tokens: Array) -> Array:
    """Several times quicker than np.unique."""
    ranked = np.sort(tokens)
    result: Array = ranked[np.diff(ranked, prepend=-1) > 0]
    return result


def _at_least(values: Array, count: int) -> Array:
    """The places of the `count` highest and some more: all that reach as high in a sample."""
    some = values[::_STRIDE]
    if count > len(some):
        return np.arange(len(values))
    return np.flatnonzero(values >= np.partition(some, -count)[-count])


def _floor(scores: Array, draw: Draw) -> float:
    """The lowest score that passes top-k, then top-p, then min-p. The best score is zero."""
    floor = max(-NOISE_RANGE, math.log(draw.min_p)) if draw.min_p else -NOISE_RANGE
    if 0 < draw.top_k < len(scores):
        scores = np.partition(scores[_at_least(scores, draw.top_k)], -draw.top_k)[-draw.top_k :]
        floor = max(floor, scores[0])
    if draw.top_p < 1:
        total = float(np.exp(np.maximum(scores, -2 * NOISE_RANGE)).sum())  # denormals are slow
        # All that lie below this have less than the spare mass between them.
        least = math.log((1 - draw.top_p) * total / len(scores))
        ranked = np.sort(scores[scores >= min(least, 0)])[::-1]
        mass = np.exp(ranked).cumsum(dtype=np.float64)
        floor = max(floor, ranked[mass[:-1].searchsorted(draw.top_p * total)])
    return float(floor)


def _winner(scores: Array, tokens: Array, key: int) -> int:
    bits = _bits(key, tokens)
    if len(tokens) > _FEW:
        likely = scores[tokens] >= _LIKELY
        lead = (scores[tokens[likely]] + _noise(bits[likely])).max()
        # Any other needs this many to make up for its score.
        likely |= bits >= int(math.exp(-math.exp(_LIKELY - lead)) * (1 << 32)) - 1
        tokens, bits = tokens[likely], bits[likely]
    return int(tokens[(scores[tokens] + _noise(bits)).argmax()])


def _scramble(value: int) -> int:
    """SplitMix64's output function."""
    value = (value ^ value >> 30) * _MIXERS[0] & _WORD
    value = (value ^ value >> 27) * _MIXERS[1] & _WORD
    return value ^ value >> 31


def _bits(key: int, tokens: Array) -> Array:
    """The top 32 bits of `_scramble(key + token * _GOLDEN)`, worked out in place."""
    mixed = tokens.view(np.uint64) * _GOLDEN
    mixed += key
    for shift, mixer in zip((30, 27), _MIXERS, strict=True):
        mixed ^= mixed >> shift
        mixed *= mixer
    top = mixed.view("<u4")[1::2]
    result: Array = top ^ top >> 31
    return result


def _noise(bits: Array) -> Array:
    noise: Array = -np.log(-np.log((bits + 0.5) / (1 << 32)))
    return noise
