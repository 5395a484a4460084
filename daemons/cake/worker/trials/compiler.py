"""Triton, which can fail where torch works: it compiles for the card, and needs a C compiler."""

import torch
import triton
import triton.language as tl

from cake.worker.trials.basics import compare

_SIZE = 32


@triton.jit
def _square(x: tl.tensor, out: tl.tensor, size: tl.constexpr) -> None:
    places = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    tile = tl.load(x + places)
    tl.store(out + places, tl.dot(tile, tile))


def check(device: str) -> None:
    x = torch.randn(_SIZE, _SIZE, generator=torch.Generator().manual_seed(0)).half()
    out = torch.zeros(_SIZE, _SIZE, device=device)
    _square[(1,)](x.to(device), out, _SIZE)
    compare("Triton's matrix product", out, x.float() @ x.float())


if __name__ == "__main__":
    check("cuda")
