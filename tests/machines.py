"""A made-up machine with NVIDIA cards, for probes to find."""

import json
import os
from pathlib import Path

from cake.service.files import write_atomically

STANDINS = Path(__file__).with_name("standins")

NO_DRIVER = "RuntimeError: Found no NVIDIA driver on your system. Please check that you have one"
TOO_OLD = "RuntimeError: The NVIDIA driver on your system is too old (found version 12080)."
INSUFFICIENT = "RuntimeError: CUDA driver version is insufficient for CUDA runtime version"
MISMATCH = (
    "RuntimeError: Error 803: system has unsupported display driver / cuda driver combination"
)
NO_CODE = "AcceleratorError: CUDA error: no kernel image is available for execution on the device"
BUSY = "AcceleratorError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
FULL = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 MiB."


class Machine:
    def __init__(self, folder):
        self.path = folder / "machine.json"
        search = os.pathsep.join(filter(None, [str(STANDINS), os.environ.get("PYTHONPATH")]))
        self.environment = {"STANDIN_MACHINE": str(self.path), "PYTHONPATH": search}
        self.become()

    def become(self, failures=None, cards=("RTX 4090",), **facts):
        """`failures` maps "[BUILD] [GPU-N] basics|compiler" to an error, "hang" or "wrong"."""
        machine = {"failures": failures or {}, "cards": cards, **facts}
        write_atomically(self.path, json.dumps(machine).encode())
        self.path.chmod(0o644)
