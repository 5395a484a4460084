"""Decides, once for each use of a kernel, whether it may serve on this card.

A kernel that cannot be built or that disagrees only loses its place to the reference. One that
faults leaves CUDA unusable, so the stage must die; a file then tells the next one not to try it.
"""

import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path

import torch
import triton

from cake.kernels.cuda.card import Card

# Of `probes.difference`. Rounding to bfloat16 alone comes to about 0.01.
TOLERANCE = {"float32": 2e-4, "float16": 6e-3, "bfloat16": 4e-2}


class Guard:
    def __init__(self, card: Card, dtype: str) -> None:
        self._card, self._tolerance = card, TOLERANCE[dtype]
        self._verdicts: dict[Hashable, bool] = {}
        self.failures: dict[str, str] = {}  # the first reason for each subject
        source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
        self._setting = repr((card.name, dtype, torch.__version__, triton.__version__, source))

    def passes(self, subject: str, shapes: Hashable, trial: Callable[[], float]) -> bool:
        """`trial` returns how far the kernel is from the reference."""
        key = subject, shapes
        if key not in self._verdicts:
            failure = self._failure(repr(key), trial)
            self._verdicts[key] = failure is None
            if failure:
                self.failures.setdefault(subject, failure)
        return self._verdicts[key]

    def _failure(self, key: str, trial: Callable[[], float]) -> str | None:
        name = hashlib.sha256((self._setting + key).encode()).hexdigest()
        fault = Path(triton.knobs.cache.dir, "cake-faults-v1", name)
        if fault.exists():
            return f"it faulted on an earlier start; delete {fault} to try it again"
        self._card.wait()  # so that an earlier fault is not blamed on this kernel
        try:
            difference = trial()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton, its compilers and the driver raise every type
            self._survive(fault)
            lines = str(error).strip().splitlines() or [""]
            return f"{type(error).__name__}: {lines[-1 if len(lines) > 9 else 0][:200]}"
        return None if difference <= self._tolerance else f"it disagrees by {difference:.2g}"

    def _survive(self, fault: Path) -> None:
        try:
            self._card.wait()
        except RuntimeError:
            fault.parent.mkdir(parents=True, exist_ok=True)
            fault.touch()
            raise
