from cake.master.history import INTERVAL, SECONDS, History


def test_points_are_rates_and_means_that_an_unload_does_not_disturb():
    history = History(0)
    old = {"generated_tokens": 10, "prompt_tokens": 100, "cached_tokens": 64}
    history.add(2, {"old": old | {"first_token_sum": 3, "first_token_count": 2}})
    history.add(6, {"new": {"generated_tokens": 4}})
    assert list(history.points) == [
        {"generated": 5, "prompt": 18, "first_token": 1.5, "between_tokens": None},
        {"generated": 1, "prompt": 0, "first_token": None, "between_tokens": None},
    ]
    for now in range(7, 1000):
        history.add(now, {})
    assert len(history.points) == SECONDS // INTERVAL
