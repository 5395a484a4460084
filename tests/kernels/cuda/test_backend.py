"""A stage as it serves: checked kernels, replayed graphs, and what happens when a check fails."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cake.checkpoint.catalog import open_checkpoint
from cake.kernels.backend import Weight
from cake.kernels.cuda import attention, experts, graphs, matrices, probes, recurrence, rowwise
from cake.kernels.cuda import sampling as on_card
from cake.kernels.cuda.backend import Cuda
from cake.kernels.cuda.card import Card
from cake.kernels.cuda.guard import Guard
from cake.kernels.cuda.staged import Staged
from cake.kernels.reference import Reference
from cake.wire.stages import Span
from cake.worker.backends import chooser, notes
from tests.families import load_stages, random_model, save_bare

pytestmark = pytest.mark.triton

SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 16}


def checkpoint_of(folder, model, quantize=None):
    return open_checkpoint(str(save_bare(model, folder / "m")), folder, print, quantize)[0]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It uses every operation."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    sizes = {"linear_value_head_dim": 4, "moe_intermediate_size": 8, "num_experts": 3}
    model = random_model("qwen3_5_moe", **SMALL | layers | sizes)
    return checkpoint_of(tmp_path_factory.mktemp("hybrid"), model)


def llama_model():
    return random_model("llama", **SMALL, num_hidden_layers=1, intermediate_size=32)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoint_of(tmp_path_factory.mktemp("llama"), llama_model())


def logits(checkpoint, ops, steps=((1, 0), (3, 2), (0, 1), (1, 1))):
    """Each step gives two sequences so many more tokens. Five rows are padded to six."""
    (stage,), ends, found = load_stages(checkpoint, ops, (), rows=6), [0, 0], []
    for counts in steps:
        spans = [
            Span(ends[n], count, (n + 1,), window_pages=(n,), state_from=n, state=n)
            for n, count in enumerate(counts)
            if count
        ]
        tokens = (np.arange(sum(counts)) + sum(ends)) % 16
        found.append(stage.forward(tokens, spans, range(len(tokens))).copy())
        ends = [end + count for end, count in zip(ends, counts, strict=True)]
    return torch.tensor(np.concatenate(found))


def error(checkpoint, ops):
    expected = logits(checkpoint, Reference("cpu", "float32"))
    return probes.difference(logits(checkpoint, ops), expected)


def test_after_the_first_step_layers_run_only_as_graphs(card, hybrid, monkeypatch):
    ops, late = Cuda(card, "float32"), []

    def damp(*args):
        late.append(any(ops._graphs.values()))
        Staged.damp(ops, *args)

    monkeypatch.setattr(ops, "damp", damp)
    assert error(hybrid, ops) < 5e-5
    assert notes(ops) == []
    assert late and not any(late)


def test_a_quantised_model_in_bfloat16(card, tmp_path):
    ops = Cuda(card, "bfloat16")
    assert error(checkpoint_of(tmp_path, llama_model(), "q4_0"), ops) < 0.04
    assert [note for note in notes(ops) if "no bfloat16" not in note] == []


def test_where_no_kernel_builds_the_reference_serves(card, hybrid, monkeypatch):
    def no_compiler(*args, **options):
        raise RuntimeError("Failed to find C compiler. Please specify via CC.")

    monkeypatch.setattr(type(rowwise._norm), "run", no_compiler)
    monkeypatch.setattr(matrices.Matrix, "_suits_torch", lambda self: False)
    ops = Cuda(card, "float16")
    assert error(hybrid, ops) < 0.01
    assert chooser(ops) is None
    subjects = ["F32 products", "attention", "Gated DeltaNet", "experts", "norms", "activations"]
    for subject in [*subjects, "sampling"]:
        assert sum(f"for {subject}," in n and "find C compiler" in n for n in notes(ops)) == 1
    assert sum(note.startswith("CUDA graphs are off") for note in notes(ops)) == 1


def spoil(monkeypatch, owner, name, index, change):
    """Make an operation change the last row of one of its arguments."""
    right = getattr(owner, name)

    def wrong(*args, **options):
        right(*args, **options)
        change(args[index][-1])

    monkeypatch.setattr(owner, name, wrong)


@pytest.mark.parametrize(
    ("subject", "owner", "name", "index", "change"),
    [
        ("attention", attention, "attend", 4, lambda row: row.mul_(1.01)),
        ("F32 products", matrices.Matrix, "multiply", 2, lambda row: row[-1].fill_(torch.nan)),
        ("F32 products", matrices.Matrix, "take", 2, lambda row: row.neg_()),
        ("norms", rowwise, "norm", 3, lambda row: row.zero_()),
        ("activations", rowwise, "gate", 1, lambda row: row[0].fill_(torch.inf)),
    ],
)
def test_a_kernel_that_disagrees_is_replaced(
    card, llama, monkeypatch, subject, owner, name, index, change
):
    spoil(monkeypatch, owner, name, index, change)
    ops = Cuda(card, "float32")
    assert error(llama, ops) < 5e-5
    replaced, graphs_off = notes(ops)
    assert f"reference for {subject}," in replaced and "disagrees" in replaced
    assert "graphs are off" in graphs_off


def test_experts_and_recurrences_that_disagree_are_replaced(card, hybrid, monkeypatch):
    spoil(monkeypatch, experts.Experts, "mix", 3, lambda row: row.mul_(1.01))
    spoil(monkeypatch, recurrence, "recur", 4, lambda row: row.mul_(1.01))
    ops = Cuda(card, "float32")
    assert error(hybrid, ops) < 5e-5
    assert sorted(ops._guard.failures) == ["CUDA graphs", "Gated DeltaNet", "experts"]


def test_sampling_that_disagrees_goes_to_the_host(card, monkeypatch):
    assert chooser(Cuda(card, "float32"))
    monkeypatch.setattr(on_card, "_restrict", lambda *args: None)
    ops = Cuda(card, "float32")
    assert chooser(ops) is None
    assert "for sampling," in notes(ops)[0]


@pytest.mark.parametrize("fault", ["disagrees", "RuntimeError: operation not permitted"])
def test_a_bad_graph_is_not_used(card, llama, monkeypatch, fault):
    def record(work):
        if fault != "disagrees":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: None

    monkeypatch.setattr(type(card), "recorder", lambda self: record)
    ops = Cuda(card, "float32")
    assert error(llama, ops) < 5e-5
    (note,) = notes(ops)
    assert note.startswith("CUDA graphs are off") and fault in note


def test_running_out_of_memory_fails_the_stage(card):
    def trial():
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        Guard(card, "float32").passes("attention", (), trial)


def test_a_kernel_that_faults_ends_the_stage_and_is_not_tried_again(card, monkeypatch, tmp_path):
    def fault(*args):
        monkeypatch.setattr(Card, "wait", fault)  # from now on, as with CUDA
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    healthy = Card.wait
    with pytest.raises(RuntimeError, match="illegal memory access"):
        Guard(card, "float32").passes("attention", 1, fault)
    monkeypatch.setattr(Card, "wait", healthy)
    restarted = Guard(card, "float32")
    assert not restarted.passes("attention", 1, fault)
    assert "faulted on an earlier start" in restarted.failures["attention"]
    assert restarted.passes("attention", 2, lambda: 0)


@pytest.mark.parametrize("backend", [Cuda, Staged])
def test_without_bfloat16_an_overflow_reaches_the_logits(card, backend, tmp_path):
    model = llama_model()
    model.model.layers[0].post_attention_layernorm.weight *= 1000
    checkpoint, turing = checkpoint_of(tmp_path, model), replace(card, capability=75)
    ops, steps = backend(turing, "bfloat16"), [(2, 0)]
    assert logits(checkpoint, Reference("cpu", "float32"), steps).isfinite().all()
    assert logits(checkpoint, ops, steps).isnan().all()
    assert "using float16" in notes(ops)[0]


def test_buckets_waste_little_and_keep_short_steps_short():
    for rows in range(1, 5000):
        size = graphs.bucket(rows)
        assert rows <= size < min(1.5 * rows, rows + 128) and graphs.bucket(size) == size
        assert (rows <= attention.SHORT) == (size <= attention.SHORT)


def test_untrained_tokens_do_not_fail_the_check_in_float16(card):
    values = probes._noise(8, 16)
    values[-3:] *= 1e-21
    ops = Cuda(card, "float16")
    ops.matrix([Weight("F32", 8, 16, lambda first, end: values[first:end].view(np.uint8))])
    assert notes(ops) == []
