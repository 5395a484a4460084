"""Each tuned kernel against the reference, and the reference against the gguf package."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from cake.kernels.backend import PAGE, Activation, Delta, DeltaWeights, Heads, Mixture, Weight
from cake.kernels.cpu.backend import Cpu
from cake.kernels.cpu.isa import best_isa
from cake.kernels.cpu.jit import cpu_features
from cake.kernels.cpu.operands import preparer
from cake.kernels.formats import LAYOUTS
from tests.weights import KINDS, decoded, random_weight

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
ACTIVATIONS = Activation("silu"), Activation("gelu"), Activation("clamped", 1.702, 7)


def reference():
    from cake.kernels.reference import Reference  # torch, which most of test_lesser_cpus can skip

    return Reference("cpu", "float32")


def filled(backend, values):
    buffer = backend.buffer(*values.shape)
    backend.write(values.astype(np.float32), buffer)
    return buffer


def assert_close(actual, expected, tolerance):
    error = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert error.max() < tolerance


def inputs_for(rng, kind):
    return int(
        rng.integers(1, 5) * LAYOUTS[kind].block if kind in LAYOUTS else rng.integers(9, 200)
    )


def needing_no_rounding(rng, rows, inputs):
    """8-bit numbers that fill the range in every block, so that even fast products are exact."""
    x = rng.integers(-127, 128, (rows, inputs))
    x[:, 5::32] = rng.choice([-127, 127], x[:, 5::32].shape)
    return x * 2.0 ** rng.integers(-8, -4, (rows, 4)).repeat(256, axis=1)[:, :inputs]


def linear(backend, weights, x, start, add, bias=None):
    out = filled(backend, start)
    backend.linear(filled(backend, x), backend.matrix(weights, bias), out, add)
    return backend.read(out)


@pytest.mark.parametrize("kind", KINDS)
def test_packing_loses_nothing(kind):
    rng = np.random.default_rng(1)
    weight, values = random_weight(rng, kind, 77, inputs_for(rng, kind))
    ids = [76, 0, 31, 32, 0, 50]
    for backend in (Cpu("float32"), reference()):
        out = backend.buffer(len(ids), weight.inputs)
        backend.embed(backend.matrix([weight]), ids, out)
        np.testing.assert_array_equal(backend.read(out), values[ids])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KINDS)
def test_linear_on_ragged_shapes(kind, dtype):
    rng = np.random.default_rng(2)
    for rows in [*range(1, 11), 17, 70]:
        outputs, inputs, add = int(rng.integers(50, 150)), inputs_for(rng, kind), rows % 2 == 0
        weight, values = random_weight(rng, kind, outputs, inputs)
        x, start = needing_no_rounding(rng, rows, inputs), rng.standard_normal((rows, outputs))
        for backend in [Cpu(dtype)] + ([reference()] if dtype == "float32" else []):
            assert_close(linear(backend, [weight], x, start, add), x @ values.T + add * start, 1e-5)


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_K", "Q6_K", "INT4_128"])
def test_activations_are_rounded_to_the_nearest(kind):
    rng = np.random.default_rng(2)
    (weight, values), x = random_weight(rng, kind, 256, 2048), rng.standard_normal((9, 2048))
    assert_close(linear(Cpu("bfloat16"), [weight], x, x[:, :256], False), x @ values.T, 0.011)


def test_linear_stacks_matrices_of_mixed_kinds_read_in_several_chunks():
    rng = np.random.default_rng(3)
    shapes = [("Q4_K", 2080), ("Q4_K", 40), ("Q4_K", 32), ("Q6_K", 33), ("BF16", 5)]
    weights, values = zip(*(random_weight(rng, *shape, 1024) for shape in shapes), strict=True)
    x = rng.standard_normal((3, 1024))
    bias = rng.standard_normal(sum(map(len, values)), np.float32) * 30
    expected = x @ np.concatenate(values).T + bias
    for backend in (Cpu("float32"), reference()):
        assert_close(linear(backend, weights, x, expected * 0, False, bias), expected, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_linear_keeps_zeros_and_passes_on_a_nan(kind):
    weight, _ = random_weight(np.random.default_rng(4), kind, 32, 256)
    x = np.zeros((2, 256))
    x[1, 100] = np.nan
    out = linear(Cpu("bfloat16"), [weight], x, np.ones((2, 32)), False)
    assert not out[0].any()
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "Q5_0", "Q6_K"])
def test_the_largest_values_do_not_saturate(kind):
    data = np.full((32, 256 // LAYOUTS[kind].block * LAYOUTS[kind].record.itemsize), 255, np.uint8)
    data[16:] = 128
    data.reshape(-1).view(LAYOUTS[kind].record)["scales"] = 1
    x, weight = np.ones((2, 256)) * [[1], [-1]], Weight(kind, 32, 256, lambda *rows: data)
    out = linear(Cpu("bfloat16"), [weight], x, np.ones((2, 32)), False)
    assert_close(out, x @ decoded(kind, data).T, 1e-5)


def test_rounding_to_half_precision():
    values = np.resize(np.float32([0, -1, 1e-7, 6e-5, 0.1, -1234.567, 65504, 1e6]), 32)
    out = np.empty(32, np.float16)
    preparer("F16").ctypes(values.ctypes.data, out.ctypes.data, 32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(out, values.astype(np.float16))


def both(operation, dtype="float32"):
    """What the CPU back end and the reference make of `operation(backend)`."""
    return [np.array(operation(backend)) for backend in (Cpu(dtype), reference())]


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 77), (20, 576)])
def test_rowwise_operations(rows, width):
    rng = np.random.default_rng(5)
    x, gain = rng.standard_normal((rows, 2 * width)) * 8, rng.standard_normal((1, 2 * width))

    def operation(ops):
        wide = [filled(ops, x[::-1]) for _ in range(4)]
        ops.norm(filled(ops, x), filled(ops, gain), 1e-5, wide[0])
        ops.norm(filled(ops, x), filled(ops, gain), 1e-5, wide[1], add=True)
        ops.damp(wide[2], filled(ops, x))
        ops.damp(wide[3], filled(ops, x[:, :1]))
        gated = [ops.buffer(rows, width) for _ in ACTIVATIONS]
        for out, activation in zip(gated, ACTIVATIONS, strict=True):
            ops.gate(filled(ops, x), out, activation)
        return np.hstack([ops.read(out) for out in wide + gated])

    np.testing.assert_allclose(*both(operation), rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("heads", "sinks"),
    [
        (Heads(9, 3, 64, False), False),
        (Heads(2, 2, 80, True, unturned=20, scale=0.2, norm="whole", epsilon=0.1), False),
        (Heads(7, 1, 6, True, window=5), True),
        (Heads(4, 2, 32, False, unturned=32, window=290, norm="head", epsilon=0.1), True),
    ],
    ids=str,
)
def test_attention_over_scattered_pages_in_ragged_steps(heads, sinks, dtype):
    def operation(ops):
        rng = np.random.default_rng(6)
        tables, starts, results = rng.permutation(60).reshape(3, 20) + 1, np.zeros(3, int), []
        cache = ops.caches(heads, 2, 61)[1]
        if isinstance(ops, Cpu):
            cache.pages[:] = 0xFF  # what an earlier sequence left behind: NaN in every type
        gains = filled(ops, rng.uniform(0.5, 1.5, (1, (heads.queries + heads.keys) * heads.size)))
        extra = filled(ops, rng.standard_normal((1, heads.queries)) * 2)
        for counts in [(1, 33, 250), (1, 1, 40), (30, 1, 1), (1, 300, 270), (1, 1, 1), (0, 0, 1)]:
            spans = []
            for start, count, table in zip(starts, counts, tables, strict=True):
                table[: heads.first_seen(start) // PAGE] = 0
                pages = table[: -(-(start + count) // PAGE)].tolist()
                field = "window_pages" if heads.window else "pages"
                spans += [SimpleNamespace(start=start, count=count, **{field: pages})] * bool(count)
            qkv = rng.standard_normal((sum(counts), (heads.queries + 2 * heads.keys) * heads.size))
            angles = rng.uniform(0, 7, (sum(counts), heads.pairs)).astype(np.float32)
            batch = ops.batch(heads, spans, np.stack([np.cos(angles), np.sin(angles)], axis=1))
            out = ops.buffer(len(qkv), heads.queries * heads.size)
            given = gains if heads.norm else None, extra if sinks else None
            ops.attend(filled(ops, qkv), cache, batch, out, *given)
            results.append(ops.read(out))
            starts += counts
        return np.vstack(results)

    assert_close(*both(operation, dtype), TOLERANCE[dtype])


def random_mixture(rng, kinds, count, active, hidden, inner, activation, biased):
    shapes = [(count * inner, hidden)] * 2 + [(count * hidden, inner)]
    weights = [random_weight(rng, kind, *s)[0] for kind, s in zip(kinds, shapes, strict=True)]
    biases = [rng.standard_normal((count, n), np.float32) * 9 for n in (2 * inner, hidden)]
    return Mixture(count, active, biased, activation, *weights, *(biases if biased else ()))


def mixed(ops, experts, x, scores):
    out = filled(ops, x)
    ops.mix(filled(ops, x), filled(ops, scores), experts, out)
    return ops.read(out)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "shape",
    [
        (("Q4_K", "Q8_0", "Q6_K"), 6, 2, 512, 256, ACTIVATIONS[0], False),
        (("MXFP4",) * 3, 4, 4, 96, 160, ACTIVATIONS[2], True),
        (("BF16", "BF16", "F32"), 70, 9, 45, 50, ACTIVATIONS[1], True),
    ],
    ids=lambda shape: shape[0][0],
)
def test_experts(shape, dtype):
    def operation(ops):
        rng = np.random.default_rng(7)
        experts = ops.experts(random_mixture(rng, *shape))
        x, scores = rng.standard_normal((50, shape[3])) / 8, rng.standard_normal((50, shape[1]))
        cuts = slice(1), slice(1, 4), slice(50)
        return np.vstack([mixed(ops, experts, x[rows], scores[rows]) for rows in cuts])

    actual, expected = both(operation, dtype)
    assert_close(actual, expected, 2 * TOLERANCE[dtype])
    np.testing.assert_array_equal(actual[:4], actual[4:8])  # alone, and among other rows


def test_a_row_with_nan_scores_spoils_only_itself():
    rng, ops = np.random.default_rng(8), Cpu("float32")
    experts = ops.experts(random_mixture(rng, ("F32",) * 3, 5, 2, 32, 32, ACTIVATIONS[0], False))
    x, scores = rng.standard_normal((2, 32)), rng.standard_normal((2, 5))
    expected = mixed(ops, experts, x, scores)[1]
    x[0], scores[0] = np.nan, np.nan
    actual = mixed(ops, experts, x, scores)
    assert np.isnan(actual[0]).all()
    np.testing.assert_array_equal(actual[1], expected)


@pytest.mark.parametrize(
    "delta",
    [
        Delta(2, 2, 128, 128, 4, False, 1e-6),
        Delta(2, 6, 10, 37, 4, False, 0.1),
        Delta(3, 6, 16, 8, 2, True, 1e-6),
    ],
    ids=str,
)
def test_delta_net_with_snapshots_in_ragged_steps(delta):
    steps = [  # each span's start, count, state_from and state
        [(0, 1, 3, 0), (0, 70, 1, 1)],
        [(1, 1, 0, 0), (70, 2, 1, 2), (70, 33, 1, 3)],
        [(2, 5, 0, 0), (72, 1, 2, 2), (103, 1, 3, 3), (70, 1, 1, 1)],
        [(0, 2, 2, 2)],
        [(2, 32, 2, 2)],
    ]

    def operation(ops):
        rng, results = np.random.default_rng(9), []
        states, heads = ops.states(delta, 2, 4)[1], (1, delta.values)
        if isinstance(ops, Cpu):
            states.pages[:] = 0xFF
        numbers = (
            rng.standard_normal((delta.taps, delta.channels)),
            -np.geomspace(0.01, 16, delta.values)[None],
            rng.standard_normal(heads),
            rng.uniform(0.5, 1.5, (1, delta.value_size)),
        )
        weights = DeltaWeights(*(filled(ops, part) for part in numbers))
        for step in steps:
            spans = [
                SimpleNamespace(start=a, count=b, state_from=c, state=d) for a, b, c, d in step
            ]
            x = rng.standard_normal((sum(span.count for span in spans), delta.width))
            out = ops.buffer(len(x), delta.values * delta.value_size)
            ops.recur(filled(ops, x), weights, states, ops.sequences(delta, spans), out)
            results.append(ops.read(out))
        return np.vstack(results)

    assert_close(*both(operation), 1e-4)


def test_the_requested_instruction_set_is_used():
    if "CAKE_TEST_ISA" not in os.environ:
        pytest.skip("runs inside test_lesser_cpus")
    assert best_isa().name == os.environ["CAKE_TEST_ISA"]


# Every kind once, but for those that differ from another only in the length of a block.
EVERY_PRODUCT = "largest or shapes and bfloat16 and not (_64 or FP8_128 or 128_F32 or INT4_32-)"


@pytest.mark.parametrize(
    ("isa", "features", "chosen"),
    [
        ("AVX-VNNI", "avx2 fma f16c avxvnni", "shapes and bfloat16 and (Q4_K or IQ4_NL)"),
        ("AVX2", "avx2 fma f16c", f"{EVERY_PRODUCT} or attention and float16 or delta_net"),
        ("portable", "sse2", f"{EVERY_PRODUCT} or half_precision"),
    ],
    ids=["vnni256", "avx2", "sse2"],
)
def test_lesser_cpus(isa, features, chosen):
    if not set(features.split()) <= cpu_features():
        pytest.skip(f"this CPU cannot execute {isa}")
    environment = os.environ | {
        "CAKE_TEST_ISA": isa,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in features.split()),
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        __file__,
        "-k",
        f"{chosen} or requested",
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
