"""The product kernels, compiled for an Arm CPU whatever this machine is."""

import re

import pytest
from llvmlite import binding, ir

from cake.kernels.cpu import isa, simd
from cake.kernels.cpu.operands import emit_operand
from cake.kernels.cpu.panel import emit_rows
from cake.kernels.formats import LAYOUTS

TRIPLE = "aarch64-unknown-linux-gnu"


@pytest.fixture(autouse=True)
def arm(monkeypatch):
    for module in (isa, simd):
        monkeypatch.setattr(module, "cpu_features", lambda: {"neon", "fp-armv8", "dotprod"})
    isa.best_isa.cache_clear()
    yield
    isa.best_isa.cache_clear()


def instructions(kind, form):
    """Compiled as numba would on a host whose dot product LLVM has not noticed."""
    module = ir.Module()
    module.triple = TRIPLE
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [simd.I64] * 9), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_operand(builder, form, *function.args[:3])
    emit_rows(builder, kind, form, 2, function.args)
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(TRIPLE).create_target_machine("generic", "+neon")
    text = machine.emit_assembly(binding.parse_assembly(str(module)))
    return re.findall(r"^\t([a-z]\w*)", text, re.MULTILINE)


@pytest.mark.parametrize(
    "kind", ["Q8_0", "Q4_0", "Q5_1", "Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4", "INT4_128"]
)
def test_integer_products_use_the_dot_product(kind):
    found = instructions(kind, kind)
    assert found.count("sdot") >= 2 * 8 * 4  # rows, words in a run, registers in half a panel
    assert ("tbl" in found) >= bool(LAYOUTS[kind].table)
    assert "bl" not in found  # no call to a runtime library, which numba does not link


@pytest.mark.parametrize("kind", ["F16", "BF16", "FP8_128"])
def test_float_products_are_vectorised(kind):
    found = instructions(kind, "F32")
    assert found.count("fmla") >= 32
    assert "bl" not in found
