"""The card chooses the very tokens that the host does."""

import numpy as np
import pytest

from cake.kernels.cuda.sampling import choose
from cake.kernels.draws import Draw
from cake.model.sampling import sample

pytestmark = pytest.mark.triton

WIDTH = 2500


def random_draw(rng, row):
    def maybe(value, otherwise):
        return value if rng.random() < 0.4 else otherwise

    ids = rng.choice(WIDTH, maybe(900, 0), replace=False)
    return Draw(
        row,
        int(rng.integers(1 << 64, dtype=np.uint64)),
        float(rng.choice([0, 1e-4, 0.6, 1, 2])),
        maybe(int(rng.choice([1, 3, 40, 10**6])), 0),
        maybe(float(rng.choice([1e-9, 0.3, 0.95])), 1.0),
        maybe(float(rng.choice([0.05, 1])), 0.0),
        ids,
        rng.uniform(0.5, 2, len(ids)).astype(np.float32),
        rng.normal(0, 2, len(ids)).astype(np.float32),
        maybe(rng.bytes(WIDTH // 8 + 9), b""),
    )


@pytest.mark.parametrize("together", [1, 100])
def test_random_draws(card, together):
    rng = np.random.default_rng(together)
    logits = rng.standard_normal((100, WIDTH), np.float32) * 2
    logits[::3] = logits[::3].round()  # ties
    draws, on_card = [random_draw(rng, row) for row in rng.permutation(100)], card.upload(logits)
    found = [
        token
        for first in range(0, 100, together)
        for token in choose(card, on_card, draws[first : first + together])
    ]
    assert found == [sample(logits[draw.row], draw) for draw in draws]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_give_no_token(card, temperature):
    logits = np.zeros((4, 50), np.float32)
    logits[0, 7], logits[1, 9], logits[2], logits[3, 5] = np.nan, np.inf, -np.inf, 99
    draws = [Draw(row, 1, temperature, 0, 0.9, 0) for row in range(4)]
    assert choose(card, card.upload(logits), draws) == [None, None, None, 5]
