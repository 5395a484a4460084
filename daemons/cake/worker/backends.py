"""Which back end a device gets."""

import os

from cake.kernels.backend import Backend


def open_backend(target: str, dtype: str) -> tuple[Backend, str]:
    """`target` is "cpu" or a card's UUID. Returns the back end and its name."""
    if target == "cpu":
        from cake.kernels.cpu.backend import Cpu
        from cake.kernels.cpu.isa import best_isa

        return Cpu(dtype), f"numba, {best_isa().name}"
    from cake.kernels.reference import Reference

    os.environ["CUDA_VISIBLE_DEVICES"] = target  # read when CUDA starts, which it has not yet
    return Reference("cuda", dtype), "torch"
