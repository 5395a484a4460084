"""Each tuned kernel against the reference, and the reference against the gguf package."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from cake.kernels.backend import PAGE, Heads
from cake.kernels.cpu.backend import Cpu
from cake.kernels.cpu.isa import best_isa
from cake.kernels.cpu.jit import cpu_features
from cake.kernels.formats import LAYOUTS
from cake.kernels.reference import Reference
from tests.weights import KINDS, random_weight

TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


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


def linear(backend, weights, x, start, add):
    out = filled(backend, start)
    backend.linear(filled(backend, x), backend.matrix(weights), out, add)
    return backend.read(out)


@pytest.mark.parametrize("kind", KINDS)
def test_packing_loses_nothing(kind):
    rng = np.random.default_rng(1)
    weight, values = random_weight(rng, kind, 77, inputs_for(rng, kind))
    ids = [76, 0, 31, 32, 0, 50]
    for backend in (Cpu("float32"), Reference("cpu", "float32")):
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
        x, start = rng.standard_normal((rows, inputs)), rng.standard_normal((rows, outputs))
        expected = linear(Reference("cpu", "float32"), [weight], x, start, add)
        assert_close(expected, x @ values.T + add * start, 1e-5)
        assert_close(linear(Cpu(dtype), [weight], x, start, add), expected, TOLERANCE[dtype])


def test_linear_stacks_matrices_of_mixed_kinds_read_in_several_chunks():
    rng = np.random.default_rng(3)
    shapes = [("Q4_K", 2080), ("Q4_K", 40), ("Q4_K", 32), ("Q6_K", 33), ("BF16", 5)]
    weights, values = zip(*(random_weight(rng, *shape, 1024) for shape in shapes), strict=True)
    x = rng.standard_normal((3, 1024))
    expected = x @ np.concatenate(values).T
    for backend in (Cpu("float32"), Reference("cpu", "float32")):
        assert_close(linear(backend, weights, x, expected * 0, False), expected, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_linear_keeps_zeros_and_passes_on_a_nan(kind):
    weight, _ = random_weight(np.random.default_rng(4), kind, 32, 256)
    x = np.zeros((2, 256))
    x[1, 100] = np.nan
    out = linear(Cpu("bfloat16"), [weight], x, np.ones((2, 32)), False)
    assert not out[0].any()
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 77), (20, 576)])
def test_norm_and_gate(rows, width):
    rng = np.random.default_rng(5)
    x, gain = rng.standard_normal((rows, 2 * width)) * 30, rng.standard_normal((1, 2 * width))
    results = []
    for backend in (Cpu("float32"), Reference("cpu", "float32")):
        normed, gated = backend.buffer(rows, 2 * width), backend.buffer(rows, width)
        backend.norm(filled(backend, x), filled(backend, gain), 1e-5, normed)
        backend.gate(filled(backend, x), gated)
        results.append(np.hstack([backend.read(normed), backend.read(gated)]))
    np.testing.assert_allclose(*results, rtol=2e-5, atol=1e-12)


def attend(backend, heads, cache, spans, qkv, turns):
    out = backend.buffer(len(qkv), heads.queries * heads.size)
    backend.attend(filled(backend, qkv), cache, backend.batch(heads, spans, turns), out)
    return backend.read(out)


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    "heads", [Heads(9, 3, 64, False), Heads(2, 2, 80, True), Heads(7, 1, 6, True)], ids=str
)
def test_attention_over_scattered_pages_in_ragged_steps(heads, dtype):
    rng = np.random.default_rng(6)
    tables = rng.permutation(60).reshape(3, 20).tolist()
    backends = Cpu(dtype), Reference("cpu", "float32")
    caches = [backend.caches(heads, 2, 60)[1] for backend in backends]
    caches[0].pages[:] = 0xFF  # what an earlier sequence left behind: NaN in every type
    starts = np.zeros(3, int)
    for counts in [(1, 33, 250), (1, 1, 40), (30, 1, 1), (1, 300, 270), (1, 1, 1)]:
        spans = [
            SimpleNamespace(start=start, count=count, pages=table[: -(-(start + count) // PAGE)])
            for start, count, table in zip(starts, counts, tables, strict=True)
        ]
        qkv = rng.standard_normal((sum(counts), (heads.queries + 2 * heads.keys) * heads.size))
        angles = rng.uniform(0, 7, (sum(counts), heads.size // 2)).astype(np.float32)
        turns = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        actual, expected = (
            attend(backend, heads, cache, spans, qkv, turns)
            for backend, cache in zip(backends, caches, strict=True)
        )
        assert_close(actual, expected, TOLERANCE[dtype])
        starts += counts


def test_the_requested_instruction_set_is_used():
    if "CAKE_TEST_ISA" not in os.environ:
        pytest.skip("runs inside test_lesser_cpus")
    assert best_isa().name == os.environ["CAKE_TEST_ISA"]


@pytest.mark.parametrize(
    ("isa", "features"),
    [("AVX-VNNI", "avx2 fma f16c avxvnni"), ("AVX2", "avx2 fma f16c"), ("portable", "sse2")],
)
def test_lesser_cpus(isa, features):
    if not set(features.split()) <= cpu_features():
        pytest.skip(f"this CPU cannot execute {isa}")
    environment = os.environ | {
        "CAKE_TEST_ISA": isa,
        "NUMBA_CPU_NAME": "x86-64",
        "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in features.split()),
    }
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not lesser"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
