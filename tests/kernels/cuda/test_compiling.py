"""Every kernel builds for every supported card, within its shared memory and its registers.

The launches are those of real models' shapes. By default some weight kinds and the head sizes are
dealt out among the cards; TEST_EVERY_VARIANT=1 builds them all for each.
"""

import importlib
import os
import pkgutil
import re
import subprocess
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from cake.kernels import cuda
from cake.kernels.backend import Activation, Delta, Heads, Mixture
from cake.kernels.cuda import probes, sampling
from cake.kernels.cuda.matrices import EVERY_TILING
from cake.kernels.cuda.tuned import Tuned
from cake.kernels.formats import LAYOUTS
from tests.kernels.cuda.simulation import SimulatedCard
from tests.weights import random_weight

pytestmark = pytest.mark.triton

EVERY_VARIANT = bool(os.environ.get("TEST_EVERY_VARIANT"))
# The most that one block may ask for, in KiB, from the CUDA programming guide.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 120: 99}
SPILL = 128  # bytes for each thread
# Between them they take every branch of the decoder.
UNLIKE = ["Q4_K", "Q6_K", "Q8_0", "MXFP4", "Q4_0", "FP8_128", "Q3_K", "INT4_128_F32"]
HEADS = [
    Heads(16, 2, 256, False, unturned=192, norm="head", epsilon=1e-6),
    Heads(64, 8, 64, False, window=128),
    Heads(32, 8, 128, True),
    Heads(8, 4, 256, False, window=1024, norm="head", epsilon=1e-6),
    Heads(28, 4, 128, False, norm="whole", epsilon=1e-6),
    Heads(32, 32, 96, False, unturned=96),
]
EXPERTS = [
    ("BF16", Activation()),
    ("MXFP4", Activation("clamped", 1.702, 7)),
    ("Q4_K", Activation("gelu")),
]


@pytest.fixture
def built(capability, monkeypatch):
    """Launches compile and do not run. This collects what they built."""
    kernels, run = {}, JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def build(kernel, *args, grid, warmup, **options):
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        kernels[compiled.hash] = compiled

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    if not EVERY_VARIANT:
        monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # which is quicker
    monkeypatch.setattr(JITFunction, "run", build)
    return kernels


def launch_products(ops, kind, tilings, outputs=16):
    weight, _ = random_weight(np.random.default_rng(0), kind, outputs, 4096)
    matrix = ops.matrix([weight])
    ops.embed(matrix, [0], ops.buffer(1, 4096))
    for rows in tilings:
        ops.linear(ops.buffer(rows, 4096, True), matrix, ops.buffer(rows, outputs))


def launch_experts(ops, kind, activation):
    weight, _ = random_weight(np.random.default_rng(0), kind, 8 * 256, 256)
    bias = np.zeros((8, 512), np.float32)
    experts = ops.experts(Mixture(8, 2, True, activation, *[weight] * 3, bias, bias[:, :256]))
    for rows in (1, 3, 65) if EVERY_VARIANT else (65,):
        ops.mix(ops.buffer(rows, 256, True), ops.buffer(rows, 8), experts, ops.buffer(rows, 256))


def dealt(choices, capability):
    index, cards = list(SHARED_MEMORY).index(capability), len(SHARED_MEMORY)
    return choices if EVERY_VARIANT else choices[index::cards] or [choices[index % len(choices)]]


def faults(kernel, card, dtype, folder):
    """It also prints what the kernel uses, which `pytest -s` shows."""
    (cubin := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin])
    registers, stack = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    name, shared, ptx = kernel.name, kernel.metadata.shared, kernel.asm["ptx"]
    constants = [value for value in kernel.src.constants.values() if value is not None]
    line = f"sm_{card.capability} {name}: {registers=} {stack=} {shared=} {dtype} {constants}"
    print(line)
    products = name in ("many_rows", "_attend") and card.has_tensor_cores(dtype)
    found = {
        "too much shared memory": shared > SHARED_MEMORY[card.capability] << 10,
        "spills registers": stack > SPILL,
        "flushes subnormals": "row" in name and re.search(r"(fma|mul)\S*ftz", ptx),
        "leaves the tensor cores idle": products and "mma" not in ptx,
    }
    return [f"{fault}: {line}" for fault, present in found.items() if present]


def every_kernel():
    """Kernels return nothing, unlike the functions that they call."""
    names = [module.name for module in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}.")]
    found = [item for name in names for item in vars(importlib.import_module(name)).values()]
    jitted = [item.fn for item in found if isinstance(item, JITFunction)]
    return {function.__name__ for function in jitted if function.__annotations__["return"] is None}


@pytest.mark.timeout(3600 if EVERY_VARIANT else 400)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"][: 3 if EVERY_VARIANT else 1])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_kernels_build(built, capability, dtype, tmp_path):
    ops = Tuned(SimulatedCard(capability=capability, processors=100), dtype)
    for index, kind in enumerate(dealt(list(LAYOUTS) if EVERY_VARIANT else UNLIKE, capability)):
        launch_products(ops, kind, EVERY_TILING if EVERY_VARIANT or not index else [1])
    if capability == 90:  # Triton turns an integer that is one into a constant
        launch_products(ops, "Q8_0", [1, 3], outputs=1)
    for kind, activation in dealt(EXPERTS, capability):
        launch_experts(ops, kind, activation)
    for heads in dealt(HEADS, capability):
        probes.attend(ops, ops, heads)
    probes.recur(ops, ops, Delta(16, 32, 128, 128, 4, False, 1e-6))
    probes.norm(ops, ops, 5120, True, False)
    probes.sample(ops, partial(sampling.choose, ops.card), lambda logits, draw: 0)

    assert {kernel.name for kernel in built.values()} == every_kernel()
    assert not [
        f for kernel in built.values() for f in faults(kernel, ops.card, ops.dtype, tmp_path)
    ]


def test_torch_takes_the_dense_product_as_it_is_called_on_a_card():
    x, weights = (torch.empty(8, 8, dtype=torch.bfloat16, device="meta") for _ in range(2))
    out = torch.empty(8, 8, device="meta")
    matrix = SimpleNamespace(_parts=[SimpleNamespace(data=weights[None])], _bias=None)
    for add in (False, True):
        cuda.matrices.Matrix._by_torch(matrix, x, out, add)
