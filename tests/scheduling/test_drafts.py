import random
from types import SimpleNamespace

import pytest

from cake.scheduling.drafts import ROW_COST, Lookup, Pace, RowCost


def guesses(chance, cost, tokens=1000):
    """The lengths that a draft model is asked for, if each guess is right by that chance."""
    rng, pace, position = random.Random(0), Pace(), 0
    while position < tokens:
        yield (length := pace.length(position, 7, cost + ROW_COST))
        position += 1
        for _ in range(length):
            pace.learn(right := rng.random() < chance)
            if not right:
                break
            position += 1


def test_a_draft_models_length_follows_its_record_and_its_cost():
    def mean(*case):
        lengths = list(guesses(*case))
        return sum(lengths) / len(lengths)

    assert mean(0.95, 0.1) > 5 > mean(0.65, 0.1) > 2 > mean(0.65, 0.5)
    assert sum(guesses(0, 0.15)) * (0.15 + ROW_COST) < 0.01 * 1000


@pytest.mark.parametrize("share", [0.05, 0.2, 0.6])
def test_a_rows_cost_is_found_on_a_machine_whose_speed_jumps(share):
    rng, cost, speed = random.Random(1), RowCost(), 1
    for _ in range(300):
        speed = rng.uniform(1, 2) if rng.random() < 0.01 else speed
        rows = rng.choice([1, 1, 2])
        cost.learn(1, rows, (1 + share * (rows - 1)) * rng.gauss(1, 0.02) / speed)
    assert cost.share == pytest.approx(share, abs=0.03)


def test_steps_of_other_sequences_or_of_prompts_say_nothing_of_a_row():
    cost = RowCost()
    for step in [(1, 1, 1), (2, 2, 2), (1, 1, 1), (1, 8, 5), (1, 7, 1), (1, 1, 0), (1, 2, 1)]:
        cost.learn(*step)
    assert cost.share == ROW_COST


def gain(chance, cost):
    """Speed with drafts, on text whose next token is by that chance the one that last followed."""
    rng, text, followers = random.Random(2), [0], {}
    while len(text) < 3000:
        repeats = rng.random() < chance and text[-1] in followers
        followers[text[-1]] = followers[text[-1]] if repeats else rng.randrange(300)
        text.append(followers[text[-1]])
    lookup, position, time = Lookup(SimpleNamespace(share=cost)), 2, 0
    while position < len(text):
        draft = lookup.propose(text[:position], [], 7, sure=False)
        time += 1 + cost * len(draft)
        for guess, token in zip(draft, text[position:], strict=False):
            lookup.learn(guess == token)
            if guess != token:
                break
            position += 1
        position += 1
    return position / time


def test_long_shots_are_taken_only_while_they_pay():
    assert gain(0.2, 0.02) > 1.1
    assert min(gain(0.2, 0.5), gain(0, 0.02), gain(0, 0.07), gain(0, 0.5)) > 0.98
