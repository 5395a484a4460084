"""A card for machines that have none: Triton's interpreter, made stricter, and a graph recorder.

TRITON_INTERPRET must be set before Triton is first imported, and then forbids compiling. These
patches do the same for one test, so the kernels can share a process with everything else.
"""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.language import core  # noqa: F401  (_patch_lang looks for it here)
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from cake.kernels.cuda.card import Card

aten = torch.ops.aten
ON_HOST = {aten._local_scalar_dense, aten.nonzero, aten.lift_fresh, aten.is_nonzero}


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Memory:
    """Refuses any access that is misaligned, or outside the tensors that the kernel was given."""

    def __init__(self):
        self.extents = []

    def check(self, pointers, mask):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low, high = int(used.min()), int(used.max()) + size
            assert any(first <= low and high <= end for first, end in self.extents), "out of bounds"
            assert not (used % size).any(), "misaligned"


@contextmanager
def interpreted():
    """Also, whatever a card leaves undefined is NaN here: new tensors and masked loads."""
    builder, memory = interpreter.interpreter_builder, Memory()
    load, store, dot = builder.create_masked_load, builder.create_masked_store, builder.create_dot

    def run(kernel, *args, grid, warmup, **options):
        tensors = [a for a in (*args, *options.values()) if isinstance(a, torch.Tensor)]
        memory.extents = [_extent(tensor) for tensor in tensors]
        with np.errstate(all="ignore"):
            _interpreted(kernel.fn).run(*args, grid=grid, warmup=warmup, **options)

    def call(function, *args, **options):
        return _interpreted(function.fn).rewrite()(*args, **options)

    def checked_load(pointers, mask, other, *rest):
        memory.check(pointers, mask)
        if other is None and pointers.get_element_ty() == tl.float32:
            undefined = np.full(pointers.data.shape, np.nan, np.float32)
            other = interpreter.TensorHandle(undefined, tl.float32)
        return load(pointers, mask, other, *rest)

    def checked_store(pointers, values, mask, *rest):
        memory.check(pointers, mask)
        return store(pointers, values, mask, *rest)

    def wide_dot(a, b, *rest):
        """The interpreter would multiply the bits of bfloat16 as integers."""
        return dot(builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)

    language = interpreter._patch_lang(run)  # once, since that takes longer than most kernels
    # Triton 3.6's own needs an old numpy.
    language.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
    torch._C._set_deterministic_algorithms(True)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
            patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
            patch.setattr(JITFunction, "run", run)
            patch.setattr(JITFunction, "__call__", call)
            patch.setattr(builder, "create_masked_load", checked_load)
            patch.setattr(builder, "create_masked_store", checked_store)
            patch.setattr(builder, "create_dot", wide_dot)
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)
        language.restore()


class Recording(TorchDispatchMode):
    """Keeps calls with the very tensors and numbers that they got, and computes nothing."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in ON_HOST:
            raise RuntimeError(f"{function} is not permitted when a stream is capturing")
        call = partial(function, *args, **(kwargs or {}))
        if function.is_view or "empty" in function.__name__:
            return call()
        if function._schema.is_mutable:
            self.calls.append(call)
            return (kwargs or {}).get("out", args[0])
        result = call()
        self.calls.append(partial(self._refill, result, call))
        return result

    @staticmethod
    def _refill(result, call):
        for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
            old.copy_(new)

    def replay(self):
        for call in self.calls:
            call()


@dataclass(frozen=True)
class SimulatedCard(Card):
    name: str = "simulated"
    capability: int = 90
    processors: int = 2
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def recorder(self):
        return self._record

    def _record(self, work):
        recording, run = Recording(), JITFunction.run

        def queue(*args, **options):
            recording.calls.append(partial(run, *args, **options))

        with pytest.MonkeyPatch.context() as patch, recording:
            patch.setattr(JITFunction, "run", queue)
            work()
        return recording.replay
