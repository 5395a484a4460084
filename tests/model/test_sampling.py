import numpy as np
import pytest

from cake.model.sampling import describe, sample, score
from cake.wire.stages import Sampling

LOGITS = np.log(np.array([0.05, 0.5, 0.15, 0.3], np.float32)) + 7
WORD = (1 << 64) - 1


def choose(logits, position=0, seen=(), prompt=0, mask=b"", **settings):
    draw = describe(0, Sampling(**settings), position, np.array(seen, np.int32), prompt)
    return sample(np.array(logits, np.float32), draw._replace(mask=mask))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.05, 0.5, 0.15, 0.3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [0.05**2, 0.5**2, 0.15**2, 0.3**2]),
        ({"top_k": 3}, [0, 0.5, 0.15, 0.3]),
        ({"top_k": 99}, [0.05, 0.5, 0.15, 0.3]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.2}, [0, 0.5, 0.15, 0.3]),
        ({"bias": ((0, np.log(4)), (1, -100))}, [0.2, 0, 0.15, 0.3]),
        ({"mask": b"\x05"}, [0.05, 0, 0.15, 0]),
        ({"mask": b"\x0d", "top_k": 2}, [0, 0, 0.15, 0.3]),
        ({"mask": b"\x05", "temperature": 0}, [0, 0, 1, 0]),
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    draws = [choose(LOGITS, n // 60, seed=n % 60, **settings) for n in range(3600)]
    shares, expected = (
        np.bincount(draws, minlength=4) / len(draws),
        np.array(weights) / sum(weights),
    )
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


def plainly(logits, draw):
    """The rule with no short cuts."""
    scores = (logits.astype(np.float64) - logits.max()) / draw.temperature
    order = np.argsort(-scores)[: draw.top_k or None]
    chances = np.exp(scores[order])
    before = chances.cumsum() - chances
    order = order[(before < draw.top_p * chances.sum()) & (chances >= draw.min_p)]
    mixed = np.uint64(draw.key) + order.astype(np.uint64) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB
    uniform = (((mixed ^ mixed >> 31) >> 32) + 0.5) / 2**32
    return order[(scores[order] - np.log(-np.log(uniform))).argmax()]


def test_short_cuts_on_a_large_vocabulary_change_no_draw():
    rng, unlikely = np.random.default_rng(0), 0
    for case in range(200):
        logits = rng.normal(0, rng.choice([0.5, 2, 4]), 20_000).astype(np.float32)
        settings = Sampling(
            temperature=rng.choice([0.6, 1, 1.5]),
            top_k=int(rng.choice([0, 0, 0, 40, 3000])),
            top_p=rng.choice([1, 1, 0.9, 0.999]),
            min_p=rng.choice([0, 0, 0, 0.05]),
            seed=case,
        )
        draw = describe(0, settings, case, np.empty(0, np.int32), 0)
        token = sample(logits.copy(), draw)
        assert token == plainly(logits, draw), case
        unlikely += (logits.max() - logits[token]) / settings.temperature > 6
    assert unlikely >= 3


def test_a_draw_depends_on_seed_and_position_but_not_on_rounding():
    logits = np.random.default_rng(0).standard_normal(5000).astype(np.float32)
    nudged = logits + np.random.default_rng(1).normal(0, 1e-5, 5000).astype(np.float32)

    def draws(values, seed):
        return [choose(values, position, seed=seed) for position in range(50)]

    assert draws(logits, WORD) == draws(nudged, WORD) != draws(logits, 0)
    assert len(set(draws(logits, 0))) > 45


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("edits", [{}, {"bias": ((1, 1),)}])
def test_logits_that_are_not_numbers_give_no_token(bad, edits):
    assert choose([1, bad, 2], temperature=0, **edits) is None


def test_penalties_and_bias():
    penalties = {"repetition_penalty": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    settings = Sampling(temperature=0, bias=((3, 1), (0, -1)), **penalties)
    logits = np.array([4, -4, 4, 4, 4], np.float32)
    sample(logits, describe(0, settings, 5, np.array([0, 1, 0, 2, 2], np.int32), 3))
    assert logits.tolist() == [1, -8, 1, 5, 4]


@pytest.mark.parametrize("size", [4, 5000])
def test_scores_are_the_models_own(size):
    logits = np.random.default_rng(0).normal(0, 3, size).astype(np.float32)
    expected = logits - np.log(np.exp(logits.astype(np.float64)).sum())
    logprob, top = score(logits, 2, 20)
    assert logprob == pytest.approx(expected[2], abs=1e-5)
    assert [token for token, _ in top] == np.argsort(-logits)[:20].tolist()
    assert dict(top) == pytest.approx({token: expected[token] for token, _ in top}, abs=1e-5)
