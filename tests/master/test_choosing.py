"""The real planner and scheduler, on up to 100 made-up nodes that come and go."""

import random

import pytest
import trio

from cake.checkpoint.catalog import open_checkpoint
from cake.cluster.costs import ATTENTION
from cake.cluster.placement import ShortfallError
from cake.master.choosing import Chooser
from cake.master.node import Node
from cake.master.nodes import Nodes
from cake.master.planner import Planner
from cake.master.state import Wanted, layout_of
from cake.net.address import Address
from cake.scheduling.drafts import Lookup, RowCost
from cake.scheduling.pages import Pages
from cake.scheduling.scheduler import Scheduler
from cake.scheduling.sequence import Sequence
from cake.wire.messages import Device, Report
from tests.families import random_model, save_bare
from tests.scheduling.pipeline import SIZE, Pipeline, alone

NODES, LAYERS, REQUESTS = 100, 120, 10_000


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    save_bare(random_model("smollm3", num_hidden_layers=LAYERS), folder / "model")
    return open_checkpoint(str(folder / "model"), folder / "catalog", lambda *progress: None)[0]


def made_up_node(number, speed, mebibytes):
    memory = mebibytes << 20
    keys = [f"{kind} bfloat16" for kind in ("F32", ATTENTION)]
    rates = dict.fromkeys(keys, (1e6 * speed, 1e7 * speed))
    device = Device("cpu", "chip", "numba", speed, memory, f"host{number}", memory, 0, 0, rates)
    node = Node(f"n{number}", {})
    node.report = Report(node.name, "up", None, "", None, (device,), (), 0, sockets=((0, 1),))
    node.address, node.session, node.stable_at = Address(f"10.0.0.{number}", 1), "up", 0
    return node


def upset(nodes, chooser, plan, rng):
    """Some nodes go, some come back, and a stage keeps failing on one."""
    for node in nodes.all:
        node.session = "up" if rng.random() < 0.9 else None
    failing = rng.choice(plan.stages).slot.node
    chooser.standing.blame(failing, trio.current_time(), lasting=True)
    return {node.key for node in nodes.up()} - {failing}


def new_sequence(rng):
    prompt = rng.choices([1, 2, 3], k=rng.randint(1, 9))
    guesser, background = Lookup(RowCost()) if rng.random() < 0.1 else None, rng.random() < 0.3
    return Sequence(prompt, len(prompt) + rng.randint(1, 4), frozenset({0}), guesser, background)


def serve(plan, sequences, rng, until):
    """Keeps some hundreds open, on a pool that cannot hold them all, and leaves them mid-step."""
    scheduler = Scheduler(Pages(400, SIZE), len(plan.stages), plan.usual_rows, plan.rows)
    pipeline = Pipeline(scheduler, audited=False)
    unfinished = [sequence for sequence in sequences if not sequence.finish]
    for sequence in unfinished:
        scheduler.add(sequence)
    while len(sequences) < until:
        unfinished = [sequence for sequence in unfinished if not sequence.finish]
        for _ in range(min(300 - len(unfinished), until - len(sequences))):
            scheduler.add(sequence := new_sequence(rng))
            unfinished.append(sequence)
            sequences[sequence] = alone(sequence.tokens, sequence.limit)
        if rng.random() < 0.1:
            scheduler.finish(rng.choice(unfinished), "aborted")
        assert pipeline.fill() or pipeline.results
        for _ in range(10):
            pipeline.receive()
    pipeline.audit()
    return pipeline


async def test_every_request_is_right_through_every_plan(checkpoint):
    rng, sequences, nodes = random.Random(0), {}, Nodes("master", None, {}, None)
    nodes.all += [made_up_node(n, rng.uniform(1, 1.4), rng.randint(1, 2)) for n in range(NODES)]
    chooser, usable, layout = Chooser(nodes, tuple, tuple), {node.key for node in nodes.all}, []
    for wave, strategy in enumerate(["auto", "proportional"] * 3, 1):
        planner = Planner(Wanted(id="m", source="m", strategy=strategy), checkpoint, nodes, tuple)
        plan = chooser.plan(planner, layout, wary=True)
        assert [layer for stage in plan.stages for layer in stage.layers] == [*range(LAYERS)]
        assert all(sum(stage.need) <= stage.slot.memory for stage in plan.stages)
        assert (plan.nodes <= usable, len(plan.nodes) > 20) == (True, True)
        layout = layout_of(plan)
        pipeline = serve(plan, sequences, rng, until=REQUESTS * wave // 6)
        usable = upset(nodes, chooser, plan, rng)
    pipeline.drain()
    pipeline.audit()
    assert (len(sequences), pipeline.scheduler.pages.full.free) == (REQUESTS, 400)
    for sequence, tokens in sequences.items():
        aborted = sequence.finish == "aborted"
        assert sequence.tokens == (tokens[: len(sequence.tokens)] if aborted else tokens)


async def test_a_model_gives_back_the_memory_that_another_had(checkpoint, autojump_clock):
    nodes, plans, owed = Nodes("master", None, {}, None), {}, []
    nodes.all += [made_up_node(number, 1, 10) for number in range(11)]

    def model(name, strategy):
        def taken():
            return [stage for id, plan in plans.items() if id != name for stage in plan.stages]

        wanted = Wanted(id=name, source=name, strategy=strategy, context=512, kv_tokens=1024)
        chooser = Chooser(nodes, taken, lambda: owed if name == "spreading" else [])
        return chooser, Planner(wanted, checkpoint, nodes, taken)

    (spreading, its_planner), (_, planner) = (
        model("spreading", "proportional"),
        model("other", "auto"),
    )
    before = layout_of(planner.plan(nodes.all[:5]))
    plans["spreading"] = spreading.plan(its_planner, [], wary=True)
    assert its_planner.crowds(plans["spreading"], before)
    with pytest.raises(ShortfallError):
        planner.plan(nodes.all[:5])

    owed += before
    assert not its_planner.crowds(spreading.plan(its_planner, [], wary=True), owed)
    with trio.fail_after(5):
        plans["spreading"] = await spreading.better(its_planner, plans["spreading"])
    assert layout_of(planner.plan(nodes.all[:5])) == before
    spreading.considered = None
    with trio.move_on_after(5) as waiting:
        await spreading.better(its_planner, plans["spreading"])
    assert waiting.cancelled_caught
