"""An elementwise kernel, a matrix product and attention, compared with the CPU."""

from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from cake.service.builds.findings import WRONG

_OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "an elementwise kernel": lambda a, b, c: silu(a) * b + c,
    "a matrix product": lambda a, b, c: a[0, 0] @ b[0, 0].T,
    "attention": lambda a, b, c: scaled_dot_product_attention(a, b, c, is_causal=True),
}


def compare(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    """Half precision is good to about a thousandth of the largest value."""
    error = (found.cpu().float() - expected).abs().max() / expected.abs().max()
    if not error < 0.01:  # which a NaN is not either
        raise ArithmeticError(f"{name} {WRONG} by {error:.0%}")


def check(device: str) -> None:
    inputs = torch.randn(3, 1, 4, 128, 64, generator=torch.Generator().manual_seed(0)).half()
    for name, operation in _OPERATIONS.items():
        expected = operation(*inputs.float())
        for dtype in (torch.float16, torch.float32):  # which take different kernels
            compare(name, operation(*inputs.to(device, dtype)), expected)


if __name__ == "__main__":
    check("cuda")
