import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.cluster.placement import PlanError, Slot, choose_context, default_pool, proportional


def slots(*speeds):
    return [Slot(f"n{index}", "cpu", speed, 4000) for index, speed in enumerate(speeds)]


@given(st.integers(1, 128), st.lists(st.floats(0.01, 100), min_size=1, max_size=10))
def test_a_plan_covers_every_layer_once_and_uses_every_node_that_it_can(layers, speeds):
    plan = proportional(layers, slots(*speeds))
    assert [layer for stage in plan for layer in stage.layers] == list(range(layers))
    assert len(plan) == min(layers, len(speeds))


def test_layers_follow_speed():
    assert [len(stage.layers) for stage in proportional(30, slots(10, 30, 10))] == [6, 18, 6]


def test_context_and_pool():
    assert choose_context(131072, None, None) == 32768
    assert choose_context(8192, None, 1000) == 1000
    for asked in [(9000, None), (2000, 1000)]:
        with pytest.raises(PlanError, match=str(asked[0])):
            choose_context(8192, *asked)
    plan = proportional(2, slots(1, 1))
    assert [default_pool(plan, context, 10) for context in (5, 50, 500)] == [40, 100, 500]
