import numpy as np
import pytest

from cake.model.sampling import penalize, sample
from cake.wire.stages import Sampling

LOGITS = np.log(np.array([0.05, 0.5, 0.15, 0.3], np.float32)) + 7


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
    ],
)
def test_draws_follow_the_distribution(settings, weights):
    draws = [sample(LOGITS, Sampling(seed=n % 60, **settings), n // 60) for n in range(3600)]
    shares, expected = (
        np.bincount(draws, minlength=4) / len(draws),
        np.array(weights) / sum(weights),
    )
    np.testing.assert_allclose(shares, expected, atol=0.025)
    assert not shares[expected == 0].any()


def test_a_draw_depends_on_seed_and_position_but_not_on_rounding():
    logits = np.random.default_rng(0).standard_normal(5000).astype(np.float32)
    nudged = logits + np.random.default_rng(1).normal(0, 1e-5, 5000).astype(np.float32)

    def draws(values, seed):
        return [sample(values, Sampling(seed=seed), position) for position in range(50)]

    assert draws(logits, 2**64 - 1) == draws(nudged, 2**64 - 1) != draws(logits, 0)
    assert len(set(draws(logits, 0))) > 45


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_no_token(bad):
    assert sample(np.array([1, bad, 2], np.float32), Sampling(temperature=0), 0) is None


def test_penalties():
    settings = Sampling(repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)
    logits = penalize(np.array([4, -4, 4, 4], np.float32), settings, [0, 1, 0], [2, 2])
    assert logits.tolist() == [2, -8, 1, 4]
