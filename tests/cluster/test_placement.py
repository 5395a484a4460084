import random
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cake.cluster.costs import ATTENTION, Demand, Part, Slot
from cake.cluster.placement import Pin, PlanError, ShortfallError, Wish, make_plan, remaining
from cake.cluster.standing import Standing

MIB = 1 << 20
AUTO, PROPORTIONAL = Wish("auto", 32), Wish("proportional", 32)


def model(layers=32, sizes=None, context=8192):
    """With the defaults, about 3 GiB of weights and 1 GiB of KV for each context."""
    parts = tuple(Part(size * MIB, {"Q8_0": size * MIB}) for size in sizes or [100] * layers)
    head = Part(60 * MIB, {"Q8_0": 60 * MIB})
    return Demand(parts, head, 60 * MIB, True, context, 2048, 4096, 4, 8192, 100_000, 200_000)


def slot(name, speed=1.0, memory=64_000, pool=None, **changes):
    rates = dict.fromkeys(("Q8_0", ATTENTION), (40e9 * speed, 400e9 * speed))
    sizes = memory * MIB, pool or name, memory * MIB
    return replace(Slot(name, "cpu", *sizes, 0, speed, rates, 1e-3, 1e8), **changes)


def counts(plan):
    return {stage.slot.node: len(stage.layers) for stage in plan.stages}


NODES = st.lists(
    st.tuples(st.floats(0.1, 50), st.integers(0, 3000), st.integers(0, 5)), min_size=1, max_size=8
)


@given(
    st.lists(st.integers(20, 200), min_size=1, max_size=40),
    NODES,
    st.sampled_from([AUTO, PROPORTIONAL]),
)
def test_a_plan_covers_every_layer_once_and_fits_or_the_refusal_is_true(sizes, nodes, wish):
    demand = model(sizes=sizes)
    slots = [
        slot(
            f"n{i}", speed, memory, f"host{host}", pool_memory=(host + 1) * 900 * MIB, overhead=MIB
        )
        for i, (speed, memory, host) in enumerate(nodes)
    ]
    try:
        plan = make_plan(demand, wish, slots)
    except ShortfallError as error:
        if context := str(error).partition("--context ")[2].split()[:1]:
            make_plan(demand, replace(wish, context=int(context[0])), slots)
        with pytest.raises(ShortfallError):
            make_plan(demand, PROPORTIONAL if wish is AUTO else AUTO, slots)
        return
    assert [layer for stage in plan.stages for layer in stage.layers] == list(range(len(sizes)))
    assert plan.context <= plan.kv_tokens <= 8 * plan.context
    for stage in plan.stages:
        assert stage.need.weights >= sum(sizes[layer] for layer in stage.layers) * MIB
        assert stage.need.kv == len(stage.layers) * plan.kv_tokens * 4096
    assert all(left.memory >= 0 and left.pool_memory >= 0 for left in remaining(slots, plan.stages))


def test_proportional():
    nodes = [slot("master", 10, local=True), slot("fast", 30), slot("slow", 10)]
    plan = make_plan(model(), PROPORTIONAL, nodes)
    assert list(counts(plan).items()) == [("fast", 20), ("master", 6), ("slow", 6)]
    capped = [nodes[0], slot("fast", 30, memory=1400), nodes[2]]
    assert counts(make_plan(model(), PROPORTIONAL, capped)) == {
        "fast": 10,
        "master": 11,
        "slow": 11,
    }
    unknown = [replace(node, tflops=0) for node in nodes]
    assert counts(make_plan(model(), PROPORTIONAL, unknown)) == {"master": 16, "fast": 8, "slow": 8}


def test_auto_uses_equal_machines_and_a_slow_one_only_for_its_memory():
    equal = [slot(name, speed) for name, speed in zip("abcd", (1, 1.02, 0.99, 1), strict=True)]
    assert list(counts(make_plan(model(), AUTO, equal)).values()) == [8] * 4
    assert counts(make_plan(model(), AUTO, [slot("slow", 0.5), slot("fast")])) == {"fast": 32}
    tight = [slot("slow", 0.1), slot("fast", memory=4000)]
    assert counts(make_plan(model(), AUTO, tight)) == {"fast": 29, "slow": 3}
    distant = [slot("near"), slot("far", round_trip=0.3)]
    assert counts(make_plan(model(), AUTO, distant)) == {"near": 32}


def test_each_card_of_a_node_can_hold_a_stage():
    cards = [slot("rig", 50, 3000, f"GPU-{n}", device=f"cuda:{n}") for n in range(2)]
    assert [stage.slot.device for stage in make_plan(model(), AUTO, cards).stages] == [
        "cuda:0",
        "cuda:1",
    ]


def test_the_cpu_beside_a_card_takes_only_what_the_card_cannot_hold():
    def plan(memory, wish=AUTO, head=60):
        head = Part(60 * MIB, {"Q8_0": head * MIB})
        card = slot("rig", 50, memory, "GPU-0", device="cuda:0")
        made = make_plan(replace(model(context=32768), head=head), wish, [card, slot("rig")])
        return made.context, [(stage.slot.device, len(stage.layers)) for stage in made.stages]

    assert plan(9000) == plan(9000, PROPORTIONAL) == (32768, [("cuda:0", 32)])
    assert plan(5000) == (8192, [("cuda:0", 32)])
    assert plan(4500) == (8192, [("cuda:0", 30), ("cpu", 2)])
    assert plan(4500, head=500) == (8192, [("cpu", 3), ("cuda:0", 29)])


def test_a_default_pool_leaves_room_for_a_draft_model():
    cards, draft = [slot("rig", 50, 10_000, device="cuda:0")], model(sizes=[100] * 16)
    for wish, fitting in ((AUTO, False), (replace(AUTO, draft=draft), True)):
        (left,) = remaining(cards, make_plan(model(), wish, cards).stages)
        assert (sum(draft.need(range(16), 8192, left)) <= left.memory) == fitting


def test_memory_that_workers_share_counts_once():
    assert len(make_plan(model(), AUTO, [slot(name, memory=2500) for name in "ab"]).stages) == 2
    with pytest.raises(ShortfallError, match="the nodes offer 2500 MiB"):
        make_plan(model(), AUTO, [slot(name, memory=2500, pool="host") for name in "ab"])


def test_room_for_the_weights_but_not_the_context():
    nodes, demand = [slot(name, memory=1745) for name in "ab"], model(context=131072)
    wish = replace(AUTO, context=32768, smaller={"--quantize q4_0": model(sizes=[1] * 32)})
    with pytest.raises(ShortfallError, match=r"short by 39\d\d MiB.* --context 1\d\d\d or more"):
        make_plan(demand, wish, nodes)
    assert make_plan(demand, AUTO, nodes).context == 1024


def test_context_and_pool():
    def chosen(memory, **asked):
        plan = make_plan(model(context=131072), replace(AUTO, **asked), [slot("a", memory=memory)])
        return plan.context, plan.kv_tokens

    assert chosen(200_000) == (32768, 8 * 32768)
    assert chosen(32_000) == (32768, 64_000)
    assert chosen(8000) == (32768, 32768)
    assert chosen(8000, kv_tokens=1000) == (1000, 1024)
    for asked in [{"context": 200_000}, {"context": 2000, "kv_tokens": 1000}]:
        with pytest.raises(PlanError, match=f"--context (of )?{asked['context']}"):
            chosen(8000, **asked)


def test_only_a_clearly_better_plan_is_worth_a_move():
    def plan(*speeds):
        return make_plan(model(), AUTO, [slot(str(i), speed) for i, speed in enumerate(speeds)])

    assert plan(1, 1).beats(plan(1))
    assert plan(2).beats(plan(1))
    assert not plan(1.1).beats(plan(1))
    assert not plan(*[1] * 8).beats(plan(*[1] * 7))


def test_fifty_nodes_and_128_layers():
    rng = random.Random(0)
    nodes = [slot(str(n), rng.uniform(1, 1.4), rng.randint(500, 4000)) for n in range(50)]
    start = time.process_time()
    plan = make_plan(model(128), AUTO, nodes)
    print(f"planned in {time.process_time() - start:.2f} s")
    assert sum(counts(plan).values()) == 128


def test_a_node_that_keeps_failing_is_left_out_for_longer_each_time():
    standing = Standing()
    standing.blame("a", 0, lasting=False)
    assert standing.is_good("a", 0)
    standing.blame("a", 10, lasting=False)
    standing.blame("b", 10, lasting=True)
    assert [standing.is_good(node, now) for node in "ab" for now in (39, 69, 70)] == [
        False,
        False,
        True,
        False,
        True,
        True,
    ]


def test_planning_does_not_grow_with_the_square_of_the_cluster(monkeypatch):
    """It runs on the master's event loop, where seconds of it would end every session."""
    calls, need = [], Demand.need
    monkeypatch.setattr(Demand, "need", lambda *given: calls.append(1) or need(*given))

    def work(count):
        calls.clear()
        make_plan(model(120), AUTO, [slot(f"n{number}") for number in range(count)])
        return len(calls)

    assert work(80) < 6 * work(20)


def test_a_refusal_under_pins_can_name_a_weight_type_that_was_never_timed():
    """As when a worker is lost, and the master first tries the split that it had."""
    demand, pins = model(), (Pin(range(16), frozenset("a")), Pin(range(16, 32), frozenset("b")))
    smaller = replace(demand, layers=(Part(50 * MIB, {"Q4_0": 100 * MIB}),) * 32)
    wish = replace(AUTO, pins=pins, smaller={"--quantize q4_0": smaller})
    with pytest.raises(ShortfallError, match="would fit with --quantize q4_0"):
        make_plan(demand, wish, [slot("a"), slot("b", memory=1300)])
    with pytest.raises(ShortfallError):
        make_plan(demand, wish, [slot("a")])


@pytest.mark.parametrize(
    ("kind", "size", "arithmetic", "rows"),
    [("BF16", 2, 400e9, 16), ("BF16", 2, 70e9, 4), ("Q8_0", 1, 400e9, 0)],
)
def test_drafts_are_longer_where_unquantised_weights_leave_time(kind, size, arithmetic, rows):
    demand = replace(model(), layers=(Part(size * 100 * MIB, {kind: 100 * MIB}),) * 32)
    rates = dict.fromkeys((kind, "Q8_0", ATTENTION), (20e9, arithmetic))
    assert make_plan(demand, AUTO, [slot("a", rates=rates)]).draft_rows == rows
