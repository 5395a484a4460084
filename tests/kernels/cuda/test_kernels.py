"""Each kernel against the reference, through the same probes that a loading stage runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cake.kernels.backend import Activation, Delta, Heads, Mixture, Weight
from cake.kernels.cuda import probes
from cake.kernels.cuda.guard import TOLERANCE
from cake.kernels.cuda.matrices import Matrix
from cake.kernels.cuda.tuned import Tuned
from cake.kernels.formats import LAYOUTS
from cake.kernels.reference import Reference
from tests.weights import KINDS, random_bytes, random_weight

pytestmark = pytest.mark.triton

DTYPES = list(TOLERANCE)
CLAMPED = Activation("clamped", 1.702, 7)


def agrees(card, dtype, probe, *arguments):
    """With room to spare, so that a stage's check does not fail by chance."""
    ops, exact = Tuned(card, dtype), Reference(str(card.device), "float32")
    loaded = [argument(ops) if callable(argument) else argument for argument in arguments]
    assert probe(ops, exact, *loaded) < TOLERANCE[ops.precision] / 2


def weights_of(*shapes, size=1.0):
    rng = np.random.default_rng(0)

    def weight(kind, outputs, inputs):
        data = random_bytes(rng, kind, outputs, inputs, size)
        return Weight(kind, outputs, inputs, lambda first, end: data[first:end])

    return [weight(*shape) for shape in shapes]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_decodes_exactly_and_takes_no_more_memory(card, kind):
    block = LAYOUTS[kind].block if kind in LAYOUTS else 7
    weight, values = random_weight(np.random.default_rng(0), kind, 32, 3 * block)
    ops, ids = Tuned(card, "float32"), [31, 0, 17]
    matrix, out = ops.matrix([weight]), ops.buffer(3, weight.inputs)
    ops.embed(matrix, ids, out)
    # A card fuses the multiply and the subtract, which rounds once where the format rounds twice.
    np.testing.assert_allclose(ops.read(out), values[ids], rtol=2e-7, atol=1e-6)
    packed = 3 * LAYOUTS[kind].packed_bytes if kind in LAYOUTS else weight.read(0, 1).nbytes
    assert matrix._parts[0].data.nbytes < 32 * (packed + 4)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_multiplies(card, kind):
    rng, block = np.random.default_rng(1), LAYOUTS[kind].block if kind in LAYOUTS else 7
    weight, values = random_weight(rng, kind, 19, block * (2 if block > 64 else 5))
    for rows, dtype in [(1, "float32"), (1, "bfloat16"), (5, "float16")]:
        ops, x = Tuned(card, dtype), rng.standard_normal((rows, weight.inputs), np.float32)
        operand, out = ops.buffer(*x.shape, operand=True), ops.buffer(rows, 19)
        ops.write(x, operand)
        ops.linear(operand, ops.matrix([weight]), out)
        expected = torch.tensor(ops.read(operand) @ values.T)
        assert probes.difference(out.cpu(), expected) < TOLERANCE[ops.precision] / 4


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_fused_matrix_of_several_kinds_with_a_bias(card, dtype):
    weights = weights_of(("Q5_1", 9, 96), ("Q5_1", 13, 96), ("F16", 5, 96), ("Q8_0", 3, 96))
    bias = np.arange(30, dtype=np.float32)
    agrees(card, dtype, probes.linear, lambda ops: ops.matrix(weights, bias), weights, bias)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_dense_matrix_with_a_bias(card, dtype):
    weights, bias = weights_of(("F32", 70, 50), ("F32", 1, 50)), np.arange(71, dtype=np.float32)
    agrees(card, dtype, probes.linear, lambda ops: ops.matrix(weights, bias), weights, bias)


def test_long_inputs_are_split(card):
    weights, bias = weights_of(("Q4_K", 4, 4352)), np.arange(4, dtype=np.float32) * 30
    card = replace(card, processors=132)
    ops, x = Tuned(card, "float16"), probes._noise(3, 4352)
    matrix, exact = ops.matrix(weights, bias), Reference(str(card.device), "float32")
    assert matrix._splits(1) == 8
    for rows in (x, x[:1]):
        expected = probes._twice(exact, rows, exact.matrix(weights, bias), 4)
        assert probes.difference(probes._twice(ops, rows, matrix, 4), expected) < 2e-3


def test_one_row_keeps_its_digits_over_the_range_of_activations(card):
    weight, values = random_weight(np.random.default_rng(0), "Q4_0", 16, 64)
    matrix, x = Matrix(card, torch.float32, [weight]), probes._noise(1, 64)
    for size in (1e-12, 1e9):
        out = torch.empty(1, 16, device=card.device)
        matrix.multiply(card.upload(x * size), out, add=False)
        assert probes.difference(out.cpu(), torch.tensor(x * size @ values.T)) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_and_activations(card, dtype):
    for width, operand, add in [(48, True, False), (1500, False, True)]:
        agrees(card, dtype, probes.norm, width, operand, add)
    for activation in (Activation(), Activation("gelu"), CLAMPED):
        agrees(card, dtype, probes.gate, 700, True, activation)


@pytest.mark.parametrize(
    ("dtype", "heads"),
    [
        ("float32", Heads(2, 1, 12, False, window=9, scale=0.4)),
        ("bfloat16", Heads(6, 2, 80, True, unturned=32, norm="head", epsilon=0.1)),
        ("float16", Heads(2, 2, 16, False, unturned=6, norm="whole", epsilon=0.1)),
        ("float16", Heads(20, 1, 16, False, unturned=16, window=40)),
    ],
)
def test_attention(card, dtype, heads):
    agrees(card, dtype, probes.attend, heads)


@pytest.mark.parametrize("window", [0, 70])
def test_attention_split_over_long_contexts_and_among_many_sequences(card, window):
    heads, rng = Heads(2, 1, 16, False, window=window), np.random.default_rng(0)
    long = [int(page) for page in rng.permutation(10) + 70]
    behind = [10**6] * 7 + long[7:]  # entries wholly behind the window may be anything
    steps = [
        [probes.Span(0, 300, long, long), probes.Span(64, 2, [*long[:2], 80], [*long[:2], 80])],
        [probes.Span(300, 2, long, behind)],
        [probes.Span(0, 1, [page], [page]) for page in range(66)],
    ]

    def run(ops):
        (cache,), outs = ops.caches(heads, 1, 81), []
        for spans in steps:
            rows = sum(span.count for span in spans)
            batch = ops.batch(heads, spans, probes._noise(rows, 16).reshape(rows, 2, 8) / 2)
            outs.append(ops.buffer(rows, 32))
            ops.attend(probes._put(ops, probes._noise(rows, 64)), cache, batch, outs[-1])
        return torch.cat(outs)

    found = run(Tuned(card, "float16"))
    assert probes.difference(found, run(Reference(str(card.device), "float32"))) < 0.01


@pytest.mark.parametrize(
    ("dtype", "kinds", "count", "active", "normalize", "activation"),
    [
        ("float32", ("F32", "F32", "BF16"), 5, 2, False, Activation()),
        ("bfloat16", ("MXFP4", "MXFP4", "MXFP4"), 4, 3, True, CLAMPED),
        ("float16", ("Q4_0", "Q8_0", "F16"), 3, 1, True, Activation("gelu")),
    ],
)
def test_experts(card, dtype, kinds, count, active, normalize, activation):
    inner = 32 if kinds[2] == "MXFP4" else 10
    shapes = [(kinds[0], count * inner, 32), (kinds[1], count * inner, 32)]
    weights = weights_of(*shapes, (kinds[2], count * 32, inner), size=0.25)
    biases = [probes._noise(count, 2 * inner), probes._noise(count, 32)] if normalize else []
    mixture = Mixture(count, active, normalize, activation, *weights, *biases)
    agrees(card, dtype, probes.mix, lambda ops: lambda: ops.experts(mixture), mixture)


def test_rows_that_are_not_numbers_harm_no_other_row(card):
    weights = weights_of(("F32", 3 * 8, 16), ("F32", 3 * 8, 16), ("F32", 3 * 16, 8))
    mixture, scores = Mixture(3, 2, True, Activation(), *weights), probes._noise(4, 3)
    scores[1:] = np.array([[np.nan], [np.inf], [-np.inf]])

    def run(ops, rows):
        out, x = ops.buffer(rows, 16).zero_(), probes._put(ops, probes._noise(4, 16)[:rows])
        ops.mix(x, probes._put(ops, scores[:rows]), ops.experts(mixture), out)
        return out

    found = run(Tuned(card, "float32"), 4)
    assert probes.difference(found[:1], run(Reference(str(card.device), "float32"), 1)) < 1e-5
    assert found[1:3].isnan().all()


@pytest.mark.parametrize(
    ("dtype", "delta"),
    [("float32", Delta(2, 4, 12, 10, 4, False, 1e-3)), ("bfloat16", Delta(2, 4, 8, 8, 2, True, 1))],
)
def test_gated_delta_net(card, dtype, delta):
    agrees(card, dtype, probes.recur, delta)
