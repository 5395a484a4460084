"""Everything that only a real card can run: its properties, pinned copies, and graph capture.

Copies to the card are queued from torch's pool of pinned memory, which reuses a buffer only after
its copy has run. So `download` is the one place where a step waits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cake.kernels.formats import Array

Work = Callable[[], None]
Record = Callable[[Work], Work]  # captures what is queued, without running it, for replays


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # such as 86
    processors: int
    device: torch.device  # the CPU, under Triton's interpreter

    @classmethod
    def find(cls) -> "Card":
        found = torch.cuda.get_device_properties(0)
        capability = 10 * found.major + found.minor
        return cls(found.name, capability, found.multi_processor_count, torch.device("cuda", 0))

    def precision(self, dtype: str) -> str:
        """Turing has no bfloat16. An overflow of float16 is infinite, and reaches the logits."""
        return "float16" if dtype == "bfloat16" and self.capability < 80 else dtype

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """For Triton, which does not use Turing's. Without them, tiles must be small."""
        return self.capability >= 80 and dtype != torch.float32

    @property
    def _real(self) -> bool:
        return self.device.type == "cuda"

    def upload(self, values: Array, out: Tensor | None = None) -> Tensor:
        host = torch.tensor(values)
        if out is None:
            out = torch.empty_like(host, device=self.device)
        return out.copy_(host.pin_memory() if self._real else host, non_blocking=True)

    def download(self, x: Tensor) -> Array:
        host = torch.empty(x.shape, dtype=x.dtype, pin_memory=self._real)
        host.copy_(x, non_blocking=True)
        self.wait()
        return host.numpy()

    def wait(self) -> None:
        """This raises if any kernel so far has faulted."""
        if self._real:
            torch.cuda.synchronize()

    def recorder(self) -> Record:
        """Its graphs share their scratch memory, so only one of them may run at a time."""
        return partial(_record, torch.cuda.graph_pool_handle())


def _record(pool: Any, work: Work) -> Work:
    graph = torch.cuda.CUDAGraph()
    # A capture that fails leaves its own stream current, which the outer context undoes.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
    ):
        work()
    return graph.replay
