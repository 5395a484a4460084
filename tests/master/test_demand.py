"""The plan's figures against what a stage really allocates."""

from math import prod

import pytest

from cake.checkpoint.catalog import open_checkpoint
from cake.cluster.costs import Slot
from cake.kernels.cpu.backend import Cpu
from cake.master.demand import demand_of
from cake.model.block import mixer_of
from tests.families import random_model, save_bare

CPU = Slot("node", "cpu", 0, "", 0)


def described(folder, family, **changes):
    save_bare(random_model(family, **changes), folder / "model")
    return open_checkpoint(str(folder / "model"), folder / "catalog", lambda *progress: None)[0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"head_dim": 80}),
        ("gemma3", {"head_dim": 64}),
        ("qwen3_5", {"linear_key_head_dim": 32, "linear_value_head_dim": 64}),
    ],
)
def test_kv_and_states_are_as_large_as_the_back_ends(tmp_path, family, changes, dtype):
    checkpoint, ops, tokens = described(tmp_path, family, **changes), Cpu(dtype), 4096
    spec, demand = checkpoint.spec, demand_of(checkpoint.spec, checkpoint.tensors, dtype)
    stores = demand.stores(tokens, CPU.rows)
    counts = {"full": tokens // 32, "window": stores.window_pages, "recurrent": stores.states}
    for layer, kind in enumerate(spec.kinds):
        make = ops.states if kind == "recurrent" else ops.caches
        (pool,) = make(mixer_of(spec, layer), 1, counts[kind])
        assert demand.need(range(layer, layer + 1), tokens, CPU).kv == pool.pages.nbytes > 0
    assert counts["window"] < counts["full"] / 5


def test_every_expert_takes_memory_and_only_the_active_ones_time(tmp_path):
    checkpoint = described(tmp_path, "mixtral")
    experts = checkpoint.spec.experts
    layer = demand_of(checkpoint.spec, checkpoint.tensors, "float32").layers[1]
    tensors = [tensor for name, tensor in checkpoint.tensors.items() if name.startswith("1.")]
    idle = (experts.count - experts.active) * 3 * experts.intermediate * checkpoint.spec.hidden
    assert layer.size == sum(tensor.size for tensor in tensors)
    weights = sum(prod(tensor.shape) for tensor in tensors if len(tensor.shape) > 1)
    assert sum(layer.weights.values()) == pytest.approx(weights - idle, rel=1e-3)
