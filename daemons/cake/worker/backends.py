"""Which back end a device gets."""

import os

from cake.kernels.backend import Backend
from cake.kernels.draws import Choose
from cake.model.sampling import sample


def open_backend(target: str, dtype: str) -> tuple[Backend, str]:
    """Returns the back end and its name.

    `target` is "cpu", or a card's UUID, with " torch" after it if Triton does not work there.
    """
    if target == "cpu":
        from cake.kernels.cpu.backend import Cpu
        from cake.kernels.cpu.isa import best_isa

        return Cpu(dtype), f"numba, {best_isa().name}"
    uuid, _, plain = target.partition(" ")
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid  # read when CUDA starts, which it has not yet
    from cake.kernels.cuda.card import Card

    if plain:
        from cake.kernels.cuda.staged import Staged

        return Staged(Card.find(), dtype), "torch"
    from cake.kernels.cuda.backend import Cuda

    return Cuda(Card.find(), dtype), "triton"


def chooser(ops: Backend) -> Choose | None:
    """Sampling on the device, unless the host is to do it."""
    return ops.chooser(sample) if hasattr(ops, "chooser") else None


def notes(ops: Backend) -> list[str]:
    """What an operator should know, such as which kernels failed their check."""
    return list(getattr(ops, "notes", ()))
