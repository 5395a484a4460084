"""Which back end a device gets."""

import os

from cake.kernels.backend import Backend
from cake.kernels.draws import Choose


def open_backend(target: str, dtype: str) -> tuple[Backend, str]:
    """`target` is "cpu" or a card's UUID. Returns the back end and its name."""
    ops: Backend
    if target == "cpu":
        from cake.kernels.cpu.backend import Cpu

        ops = Cpu(dtype)
    else:
        from cake.kernels.reference import Reference

        os.environ["CUDA_VISIBLE_DEVICES"] = target  # read when CUDA starts, which it has not yet
        ops = Reference("cuda", dtype)
    return ops, describe(ops)


def describe(ops: Backend) -> str:
    """The back end's name."""
    if hasattr(ops, "device"):
        return "torch"
    from cake.kernels.cpu.isa import best_isa

    return f"numba, {best_isa().name}"


def chooser(ops: Backend) -> Choose | None:
    """Sampling on the device, where the logits are not already on the host."""
    return getattr(ops, "choose", None)


def notes(ops: Backend) -> list[str]:
    """What an operator should know, such as which kernels failed their check."""
    return list(getattr(ops, "notes", ()))
